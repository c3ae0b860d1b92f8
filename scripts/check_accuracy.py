"""Measure the errors of default runs from many starts, against a tolerance 100 times tighter."""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import flowsim
from flowsim import Run


class Case(NamedTuple):
    group: str
    width: int
    tau: float
    seed_count: int


REFERENCE_TOLERANCE = 1e-8
TARGET_SHARE_ERROR = 5e-3
TYPICAL_CASES = [
    Case("S3", 64, 1.0, 6),
    Case("S3", 256, 0.1, 6),
    Case("D4", 48, 0.3, 4),
    Case("Q8", 64, 0.1, 4),
]
# Narrow networks and extreme values of τ amplify errors, and so does an occasional seed.
SENSITIVE_CASES = [
    Case("S3", 12, 1.0, 100),
    Case("S3", 16, 0.1, 100),
    Case("Q8", 16, 0.3, 60),
    Case("C5", 8, 0.5, 60),
    Case("C3", 32, 0.03, 100),
    Case("D4", 32, 0.01, 12),
    Case("S3", 32, 0.003, 12),
    Case("S3", 32, 0.001, 6),
    Case("S3", 32, 3.0, 20),
    Case("C7", 20, 2.0, 20),
]


def simulate_pairs(
    cases: list[Case], until: float | str, first_seed: int, seed_count: int | None
) -> Iterator[tuple[Run, Run]]:
    """Yield each default run of `cases` to `until`, with its reference run.

    Each case has `seed_count` seeds from `first_seed`, or its own number if that is None.
    """
    for case in cases:
        seeds = range(first_seed, first_seed + (seed_count or case.seed_count))
        settings = {"width": case.width, "tau": case.tau, "seeds": seeds, "until": until}
        references = flowsim.ensemble(case.group, tolerance=REFERENCE_TOLERANCE, **settings)
        yield from zip(flowsim.ensemble(case.group, **settings), references, strict=True)


def compute_neuron_error(run: Run, reference: Run) -> float:
    """Return the largest relative error of a neuron's final weights in `run`, to `reference`."""
    errors = np.linalg.norm(run.final_weights - reference.final_weights, axis=(0, 2))
    return (errors / reference.norms[-1]).max()


def report_weight_errors(first_seed: int, seed_count: int | None) -> None:
    """Print the errors of the weights, for `seed_count` seeds of each case from `first_seed`."""
    for until in (1e12, 1e100):
        pairs = simulate_pairs(TYPICAL_CASES, until, first_seed, seed_count)
        max_error = max(compute_neuron_error(*pair) for pair in pairs)
        print(f"t = {until:g}: largest relative error of a neuron {max_error:.1e}", flush=True)
    pairs = simulate_pairs(SENSITIVE_CASES, 1e12, first_seed, seed_count)
    errors = [compute_neuron_error(*pair) for pair in pairs]
    print(
        f"{len(errors)} sensitive starts: median {np.median(errors):.1e}, largest {max(errors):.1e}"
    )


def report_relu_errors(seed: int) -> None:
    """Print the distance of a ReLU flow from gradient descent with small steps, for `seed`."""
    settings = {"activation": "relu", "width": 5, "tau": 0.5, "seed": seed}
    descent = flowsim.simulate("C3", dynamics="gd", learning_rate=1e-3, until=30_000, **settings)
    for tolerance in (1e-4, 1e-6, 1e-8):
        run = flowsim.simulate("C3", until=30, tolerance=tolerance, **settings)
        error = compute_neuron_error(run, descent)
        print(f"ReLU at tolerance {tolerance:g}, against gradient descent: {error:.1e}", flush=True)


def report_share_errors(first_seed: int, seed_count: int | None) -> None:
    """Print the errors of the shares, for `seed_count` seeds of each case from `first_seed`."""
    for until in ("10^434.3", "10^43429", "limit"):  # ln t = 1e3, 1e5, ∞
        errors_by_run = []
        bounds_by_run = []
        for run, reference in simulate_pairs(TYPICAL_CASES, until, first_seed, seed_count):
            neurons = ~(run.growing | reference.growing) if until == "limit" else slice(None)
            errors_by_run.append(abs(run.shares[-1] - reference.shares[-1]).max(axis=1)[neurons])
            bounds_by_run.append(run.share_error[neurons])
        errors = np.concatenate(errors_by_run)
        bounds = np.concatenate(bounds_by_run)
        print(
            f"t = {until}: largest share error {errors.max():.1e} among {len(errors)} neurons, "
            f"99th percentile {np.quantile(errors, 0.99):.1e}; "
            f"{(errors > TARGET_SHARE_ERROR).sum()} above {TARGET_SHARE_ERROR}, "
            f"{(errors > bounds).sum()} above their share_error",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", help="seeds per case (default: 4 to 100)")
    arguments = parser.parse_args()
    report_weight_errors(arguments.first_seed, arguments.count)
    report_relu_errors(arguments.first_seed)
    report_share_errors(arguments.first_seed, arguments.count)
