"""Training steps and measurements of one transformer."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowsim.grokking import tasks
from flowsim.grokking.model import Transformer
from flowsim.grokking.probes import compute_activation_shares, compute_effective_rank
from flowsim.grokking.run import GrokRun
from flowsim.grokking.settings import GrokSettings
from flowsim.grokking.weights import HIDDEN_MATRICES, WEIGHTS
from flowsim.solvers.optimizers import Adam, Muon, Optimizer
from flowsim.support.errors import UnknownStateKeyError

BETAS = (0.9, 0.98)
CHUNK_SIZE = 1024  # pairs in one forward pass, so that the activations stay in the cache


@contextmanager
def use_torch_settings(threads: int) -> Iterator[None]:
    """Enable gradients and use `threads` threads; restore the caller's settings on exit."""
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(previous_threads)


def create_optimizer(name: str, settings: GrokSettings) -> Optimizer:
    """Create the optimizer of the weight `name`. Muon, if in `settings`, takes hidden matrices."""
    assert settings.learning_rate is not None
    if settings.optimizer == "muon" and name in HIDDEN_MATRICES:
        rank_cap = None if settings.rank_cap == "full" else int(settings.rank_cap)
        return Muon(settings.learning_rate, settings.weight_decay, rank_cap)
    return Adam(settings.learning_rate, BETAS, weight_decay=settings.weight_decay)


class Trainer:
    """A copy of a run's weights, optimizer state and data on its device."""

    def __init__(self, run: GrokRun) -> None:
        self.settings = settings = run.settings
        self.step = run.last_step
        self.weights = {
            name: self._to_tensor(run.arrays[name]).requires_grad_()
            for name in WEIGHTS
            if name in run.arrays
        }
        self.model = Transformer(self.weights, settings.heads, settings.architecture != "nanda")
        self._optimizers = {name: create_optimizer(name, settings) for name in self.weights}
        self._states = {
            name: {
                key: self._to_tensor(run.state[f"{name}.{key}"]) if self.step else initial
                for key, initial in optimizer.create_state(self.weights[name].detach()).items()
            }
            for name, optimizer in self._optimizers.items()
        }
        known_keys = {f"{name}.{key}" for name, state in self._states.items() for key in state}
        if unknown_keys := run.state.keys() - known_keys:
            raise UnknownStateKeyError(min(unknown_keys))
        table = run.arrays["answers"]
        train = run.arrays["train_pairs"]
        # Rows of (a, b, answer).
        self._examples = {
            split: self._to_tensor(np.column_stack([np.argwhere(mask), table[mask]]))
            for split, mask in {"train": train, "validation": ~train & (table >= 0)}.items()
        }
        self._group, self._tokens = tasks.find_symmetry_group(settings)
        self._latest_step: dict[str, tuple[Tensor, Tensor]] = {}  # gradient and update

    def train(self) -> None:
        """Take one step of the optimizer."""
        self.step += 1
        batch = self._examples["train"][
            self._to_tensor(tasks.select_batch_indices(self.settings, self.step))
        ]
        for chunk in batch.split(CHUNK_SIZE):
            (_compute_total_loss(self.model(chunk[:, :2])[0], chunk[:, 2]) / len(batch)).backward()
        warmup_factor = min(1, self.step / max(1, self.settings.warmup))
        for name, weights in self.weights.items():
            gradient = weights.grad
            weights.grad = None
            assert gradient is not None
            update = self._optimizers[name].update(
                weights.detach(), gradient, self._states[name], self.step, warmup_factor
            )
            self._latest_step[name] = gradient, update

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """Compute the loss and accuracy on all training pairs and on all validation pairs."""
        row: dict[str, float] = {}
        for name, examples in self._examples.items():
            loss = correct_count = 0.0
            for chunk in examples.split(CHUNK_SIZE):
                logits = self.model(chunk[:, :2])[0]
                loss += float(_compute_total_loss(logits, chunk[:, 2]))
                correct_count += int((logits.argmax(1) == chunk[:, 2]).sum())
            row |= {
                f"{name}_loss": loss / len(examples),
                f"{name}_accuracy": correct_count / len(examples),
            }
        return row

    @torch.no_grad()
    def probe(self) -> dict[str, np.ndarray]:
        """Measure each neuron's leading class and share, and the ranks in the latest step."""
        tokens = self._to_tensor(self._tokens)
        pairs = torch.cartesian_prod(tokens, tokens)
        activations = torch.cat([self.model(chunk)[1] for chunk in pairs.split(CHUNK_SIZE)])
        shares = compute_activation_shares(
            activations.view(len(tokens), len(tokens), -1), self._group
        )
        share, leading = shares.max(1)
        ranks = np.full((len(HIDDEN_MATRICES), 2), np.nan)
        if self._latest_step:
            ranks[:] = [
                [compute_effective_rank(matrix) for matrix in self._latest_step[name]]
                for name in HIDDEN_MATRICES
            ]
        return {
            "neuron_class": _to_numpy(leading).astype(np.int16),
            "neuron_share": _to_numpy(share),
            "gradient_rank": ranks[:, 0],
            "update_rank": ranks[:, 1],
        }

    def copy_state(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return host copies of the weights and of the optimizers' state."""
        weights = {name: _to_numpy(values) for name, values in self.weights.items()}
        return weights, {
            f"{name}.{key}": _to_numpy(values)
            for name, state in self._states.items()
            for key, values in state.items()
        }

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.settings.device)


def _compute_total_loss(logits: Tensor, answers: Tensor) -> Tensor:
    # In float32 a loss below 1e-7 rounds to zero, and the gradient that is left causes spikes.
    return functional.cross_entropy(logits.double(), answers, reduction="sum")


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy().copy()
