"""One training step of flowsim's transformer, against the same function in plain PyTorch."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.plain_transformer import PlainTrainer
from benchmarks.timing import Row, build_speedup_row, time_call
from flowsim.grokking import GrokSettings
from flowsim.grokking.experiment import GrokExperiment
from flowsim.grokking.training import Trainer, use_torch_settings


def compare_training_step(step_count: int = 40) -> Iterator[Row]:
    """Yield the median time of `step_count` AdamW steps on one thread, interleaved in fives."""
    settings = GrokSettings(modulus=97, embedding=128, batch_size=512, learning_rate=1e-3)
    run = GrokExperiment.start(settings)
    with use_torch_settings(1):
        trainer = Trainer(run)
        baseline = PlainTrainer(run)
        times = [
            [[time_call(side.train)[0] for _ in range(5)] for side in (trainer, baseline)]
            for _ in range(step_count // 5)
        ]
        with torch.no_grad():
            difference = trainer.model(baseline.pairs)[0] - baseline.model(baseline.pairs)
    seconds, baseline_seconds = np.median(times, axis=(0, 2)).tolist()
    yield build_speedup_row(
        "Transformer step, embedding 128, batch 512",
        seconds,
        "full-sequence PyTorch model",
        baseline_seconds,
        f"logits within {difference.abs().max():.0e} after {trainer.step} steps",
    )
