"""Other models against torchdiffeq, and Adam against a loop over torch's."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

import flowsim
from benchmarks import with_torch
from benchmarks.baselines import REFERENCE_TOLERANCE, compare_with_torchdiffeq
from benchmarks.timing import Row, build_speedup_row, compute_neuron_error, describe_size, time_call

_MODELS: dict[str, tuple[float, dict[str, Any]]] = {  # label → end time and settings
    "squared error": (100, {"loss": "squared"}),
    "bilinear": (1e6, {"architecture": "bilinear"}),
    "softplus, β = 4": (1e4, {"activation": "softplus", "beta": 4}),
    "user activation (tanh)": (1e4, {"activation": torch.tanh}),
    "user architecture (bilinear)": (1e6, {"architecture": with_torch.compute_bilinear_logits}),
    "user loss (smoothed labels)": (100, {"loss": with_torch.compute_smoothed_loss}),
}
_SIZES = [("D4", 64), ("D9", 256)]
_PILOT_SEED_COUNT = 100


def compare_models() -> Iterator[Row]:
    """Yield a row for each model on a small and on a larger group."""
    for (label, (until, model)), (name, width) in product(_MODELS.items(), _SIZES):
        solve = partial(flowsim.simulate, name, width=width, tau=0.2, until=until, **model)
        run = solve()
        reference = solve(tolerance=REFERENCE_TOLERANCE).final_weights[None]
        error = compute_neuron_error(run.weights[-1:], reference)
        work = f"{describe_size(name, width)}, {label}, to t = {until:.0e}".replace("+0", "")
        yield compare_with_torchdiffeq(
            work, solve, error, run.group.table, run.weights[:1], reference, until, **model
        )


def compare_adam_pilot(update_count: int = 1000) -> Iterator[Row]:
    """Yield the time per seed of `update_count` updates at the Adam pilot's 24 settings.

    flowsim runs each setting as an ensemble, and the torch loop runs its first seed.
    """
    total_seconds = 0.0
    total_baseline_seconds = 0.0
    error = 0.0
    for name, activation, width, decay in product(
        ("C5", "S3"), ("quadratic", "relu"), (2, 8), (0, 1e-4, 1e-2)
    ):
        group = flowsim.group(name)
        solve = partial(
            flowsim.ensemble,
            group,
            seeds=_PILOT_SEED_COUNT,
            tau=group.order**-0.5,
            dynamics="adam",
            until=update_count,
            width=width,
            activation=activation,
            weight_decay=decay,
        )
        seconds, runs = time_call(solve)
        arguments = (group.table, runs[0].initial_weights, activation, decay, update_count)
        baseline_seconds, weights = time_call(partial(with_torch.train_adam, *arguments))
        total_seconds += seconds
        total_baseline_seconds += baseline_seconds
        if activation == "quadratic":
            error = max(error, abs(weights - runs[0].final_weights).max())
    yield build_speedup_row(
        f"Adam pilot, {update_count:,} updates of 24 settings, "
        f"for each of {_PILOT_SEED_COUNT} seeds",
        total_seconds / _PILOT_SEED_COUNT,
        "a loop over torch's Adam",
        total_baseline_seconds,
        f"quadratic weights agree to {error:.0e}",
    )
