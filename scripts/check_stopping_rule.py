"""Continue runs that ended as `limit` to t = 10^(10^100), and check their bounds at every frame.

The exit code is 1 if any share leaves its range.
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np

import flowsim
from flowsim import Run
from flowsim.network.experiment import NetworkExperiment
from flowsim.runs.execution import run_job
from flowsim.runs.resuming import prepare_resume


class Case(NamedTuple):
    group: str
    width: int
    tau: float
    seed_count: int
    train_fraction: float = 1


class Continuation(NamedTuple):
    """How a run changed after it had ended as `limit`."""

    is_out_of_range: bool  # whether any share left its range
    violation_count: int  # values of δ at which a multiplicity left its bounds
    frozen_change: float  # the largest of a frozen neuron's share
    growing_change: float


CASES = [
    *(Case(group, 256, 0.1, 100) for group in ("C4", "C5", "S3", "D4")),
    *(Case(group, 256, 0.1, 40) for group in ("C7", "Q8", "D5")),
    *(Case(group, 256, 0.1, 12) for group in ("Dic3", "A4", "D6")),
    Case("S4", 256, 0.1, 4),
    Case("C2", 8, 0.3, 40),
    Case("C2xC2", 24, 1.0, 80),
    Case("C6", 32, 0.02, 60),
    Case("S3", 16, 0.03, 80),
    Case("S3", 48, 2.0, 60),
    Case("S3", 32, 0.3, 80, train_fraction=0.8),
    Case("D4", 64, 0.3, 60),
]
DELTAS = np.linspace(0.01, 0.49, 49)
CONTINUATION_SETTINGS = {"until": "10^1e100", "tolerance": 3e-7}


def compare_continuation(run: Run, continued: Run) -> Continuation:
    """Compare the later frames of `continued` with the bounds that `run` stated."""
    assert continued.status == "horizon", continued.message
    is_later = continued.log_time >= run.log_time[-1]
    shares = continued.shares[is_later]
    share_low, share_high = run.share_range()
    changes = abs(shares - run.shares[-1]).max(axis=(0, 2))
    violation_count = 0
    for delta in DELTAS:
        low, high = run.multiplicity_bounds(delta)
        multiplicities = continued.multiplicity(delta)[is_later]
        violation_count += ((multiplicities < low) | (multiplicities > high)).any()
    return Continuation(
        is_out_of_range=((shares < share_low) | (shares > share_high)).any(),
        violation_count=violation_count,
        frozen_change=changes[~run.growing].max(initial=0),
        growing_change=changes[run.growing].max(initial=0),
    )


def check_case(case: Case, seeds: range) -> list[Continuation]:
    """Run `case` with `seeds`, continue the runs that reach a limit, and print a summary."""
    runs = flowsim.ensemble(
        case.group, width=case.width, tau=case.tau, train_fraction=case.train_fraction, seeds=seeds
    )
    runs = [run for run in runs if run.status == "limit"]
    label = f"{case.group}, width {case.width}, τ = {case.tau}: {len(runs)} of {len(seeds)} `limit`"
    if not runs:
        print(label, flush=True)
        return []
    # `flowsim.resume` does this for one run. A batch is faster.
    continued_runs = run_job(
        NetworkExperiment,
        [prepare_resume(NetworkExperiment, run, CONTINUATION_SETTINGS) for run in runs],
    )
    results = [compare_continuation(*pair) for pair in zip(runs, continued_runs, strict=True)]
    widths = np.array([np.ptp(run.multiplicity_bounds(settled=True), axis=0) for run in runs])
    unsettled = np.array([np.ptp(run.multiplicity_bounds(settled=False), axis=0) for run in runs])
    print(
        f"{label}, and the limit phase converged in {sum(run.limit_margin > 0 for run in runs)}. "
        f"Median width of the bounds {np.median(widths):.4f}; of the widest "
        f"{np.median(widths.max(axis=1)):.4f}, and with settled=False "
        f"{np.median(unsettled.max(axis=1)):.4f}. "
        f"Out of range: {sum(result.is_out_of_range for result in results)}",
        flush=True,
    )
    return results


def main() -> int:
    """Check every case with the seeds on the command line, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first_seed", type=int, nargs="?", default=40_000)
    parser.add_argument("count", type=int, nargs="?", help="seeds per case (default: 4 to 100)")
    arguments = parser.parse_args()
    results = []
    for case in CASES:
        end_seed = arguments.first_seed + (arguments.count or case.seed_count)
        results += check_case(case, range(arguments.first_seed, end_seed))
    is_out_of_range, violation_counts, frozen_changes, growing_changes = zip(*results, strict=True)
    print(f"{len(results)} runs: a share left its range in {sum(is_out_of_range)}")
    print(
        f"at {len(DELTAS)} values of δ, a multiplicity left its bounds "
        f"{sum(violation_counts)} times"
    )
    print(
        f"largest change of a share: frozen {max(frozen_changes):.1e}, "
        f"growing {max(growing_changes):.1e}"
    )
    return int(any(is_out_of_range))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters
    sys.exit(main())
