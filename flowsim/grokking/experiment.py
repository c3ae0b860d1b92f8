"""The transformer experiment, and its entry point `grok`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowsim.grokking import tasks
from flowsim.grokking.run import GrokRun
from flowsim.grokking.settings import GrokSettings
from flowsim.grokking.weights import HIDDEN_MATRICES, draw_initial_weights, get_weight_shapes
from flowsim.runs.experiment import Experiment, Job
from flowsim.runs.launching import PathLike, launch_runs
from flowsim.runs.options import expose_settings
from flowsim.support.arrays import require_device
from flowsim.support.machine import MemoryByDevice, assign_memory, require_memory


class GrokExperiment(Experiment):
    """Initialisation, training and resource estimates of the transformer."""

    RECORD = GrokRun

    @staticmethod
    def start(settings: GrokSettings) -> GrokRun:
        table = tasks.build_answer_table(settings)
        group = tasks.find_symmetry_group(settings)[0]
        arrays = {
            "answers": table,
            "train_pairs": tasks.select_train_pairs(table, settings),
            "class": np.array(group.class_names),
            "matrix": np.array(HIDDEN_MATRICES),
        }
        if settings.group is not None:
            arrays["characters"] = group.characters
        return GrokRun(settings, arrays | draw_initial_weights(settings))

    @staticmethod
    def job(records: Sequence[GrokRun]) -> Job:
        from flowsim.grokking.job import GrokJob  # only training needs torch

        return GrokJob(records)

    @staticmethod
    def memory(settings: GrokSettings, runs: int = 1) -> MemoryByDevice:
        # A probe holds all activations twice, and 64 neurons' transforms in float64. Weights come
        # with gradients, updates, two running means, and copies for the checkpoint.
        bytes_per_pair = 8 * settings.neurons + 32 * min(64, settings.neurons) + 100
        weight_count = sum(map(math.prod, get_weight_shapes(settings).values()))
        working_bytes = bytes_per_pair * settings.elements**2 + 32 * weight_count
        return assign_memory(runs * 32 * weight_count, settings.device, runs * working_bytes)

    @staticmethod
    def check(settings: GrokSettings, runs: int = 1) -> None:
        require_device(settings.device)
        description = f"{settings.task_name} with embedding {settings.embedding}"
        for device, required_bytes in GrokExperiment.memory(settings, runs).items():
            require_memory(
                required_bytes, description, "choose a smaller task, embedding or mlp_width", device
            )

    @staticmethod
    def cost(settings: GrokSettings) -> float:
        steps = min(settings.evaluation_budget, settings.last_step)
        return steps * settings.batch * settings.embedding * settings.neurons

    @staticmethod
    def is_predictable(settings: GrokSettings) -> bool:
        return settings.until != "grokked"

    @staticmethod
    def file_bytes(settings: GrokSettings) -> float:
        """Estimate the file size: weights, optimizer moments, and two values per probed neuron."""
        probe_count = min(settings.evaluation_budget, settings.last_step) / settings.probe_every + 2
        weight_count = sum(map(math.prod, get_weight_shapes(settings).values()))
        return (
            12 * weight_count + 8 * probe_count * settings.neurons + 9 * settings.elements**2 + 5e4
        )


@expose_settings(GrokSettings)
def grok(
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> GrokRun:
    """Train one transformer. `settings` are the fields of `GrokSettings`.

    The run is checkpointed to the file `out`, which must be new unless `overwrite` is set.
    `progress` shows a progress bar.
    """
    grok_settings = GrokSettings.from_dict(settings)
    GrokExperiment.check(grok_settings)
    paths = [] if out is None else [out]
    return launch_runs(GrokExperiment, [grok_settings], paths, overwrite, progress)[0]
