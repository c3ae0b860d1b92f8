"""Repeat runs with a much higher cap on −ln L, and check their stated share ranges against that.

Each seed draws its own group, width and τ. The exit code is 1 if any share is out of its range.
"""

import argparse
import sys
from typing import Any, NamedTuple

import numpy as np

import flowsim
from flowsim import Run

GROUPS = ["C4", "C2xC2", "C5", "C6", "C7", "C8", "S3", "S3", "D4", "Q8", "D5", "A4"]
WIDTHS = [24, 32, 48, 64, 96, 128, 256]
TAUS = [0.01, 0.02, 0.02, 0.03, 0.05, 0.1, 0.1, 0.3]
SMALL_TAU = 0.03  # up to which runs are counted separately
REFERENCE_SETTINGS = {
    "tolerance": 2e-8,
    "max_evaluations": 3_000_000,
}  # every cap is 7 times higher
NOTABLE_FROZEN_RATIO = 0.6  # above which a run is printed


class Comparison(NamedTuple):
    """One run against its reference. A ratio is an error over its stated bound, at its largest."""

    tau: float
    frozen_ratio: float
    settled_ratio: float
    frozen_errors: np.ndarray  # (frozen neurons,)
    frozen_bounds: np.ndarray  # (frozen neurons,): their `share_error`
    margin_error: float  # relative, of `limit_margin`


def draw_settings(seed: int) -> dict[str, Any]:
    """Return the settings of the run with `seed`."""
    choose = np.random.RandomState(seed).choice
    return {
        "group": str(choose(GROUPS)),
        "width": choose(WIDTHS),
        "tau": choose(TAUS),
        "seed": seed,
    }


def compare_runs(run: Run, reference: Run) -> Comparison:
    """Compare the limit of `run` with that of the more accurate `reference`."""
    differences = reference.limit_shares - run.limit_shares
    errors = abs(differences).max(axis=1)
    range_extents = np.where(
        differences > 0, run.share_high - run.limit_shares, run.limit_shares - run.share_low
    )
    growing_ratios = (abs(differences) / (range_extents + 1e-300)).max(axis=1)
    ratios = np.where(run.growing, growing_ratios, errors / run.share_error)
    ratios *= reference.settled | ~reference.growing  # elsewhere the reference has no limit
    is_frozen = ~run.growing
    return Comparison(
        tau=run.settings.tau,
        frozen_ratio=ratios[is_frozen].max(initial=0),
        settled_ratio=ratios[run.settled].max(initial=0),
        frozen_errors=errors[is_frozen],
        frozen_bounds=run.share_error[is_frozen],
        margin_error=abs(run.limit_margin / reference.limit_margin - 1),
    )


def check_seed(seed: int) -> Comparison | None:
    """Compare the run with `seed` with its reference, or return None if either has no limit."""
    settings = draw_settings(seed)
    runs = []
    for overrides in ({}, REFERENCE_SETTINGS):
        run = flowsim.simulate(**settings, **overrides, progress=False)
        runs.append(run)
        if run.status != "limit":
            print(f"{runs[0].caption()}: skipped, since {run.message}", flush=True)
            return None
    comparison = compare_runs(*runs)
    if comparison.frozen_ratio > NOTABLE_FROZEN_RATIO or comparison.settled_ratio > 1:
        print(
            f"{runs[0].caption()}: error / stated bound is {comparison.frozen_ratio:.2f} for "
            f"frozen neurons and {comparison.settled_ratio:.2f} for settled ones",
            flush=True,
        )
    return comparison


def print_summary(comparisons: list[Comparison]) -> None:
    """Print the statistics of `comparisons`."""
    taus, frozen_ratios, settled_ratios, errors, bounds, margin_errors = map(
        np.hstack, zip(*comparisons, strict=True)
    )
    print(f"{len(taus)} runs, {(taus <= SMALL_TAU).sum()} of them from τ ≤ {SMALL_TAU}")
    for name, ratios in (("frozen", frozen_ratios), ("settled", settled_ratios)):
        print(
            f"{name}: out of range in {(ratios > 1).sum()} runs; "
            f"largest error / stated bound {ratios.max():.2f}"
        )
    for name, values in (("error", errors), ("share_error", bounds)):
        median, percentile_99, maximum = np.quantile(values, [0.5, 0.99, 1])
        print(
            f"{name}, {len(values):,} frozen neurons: "
            f"median {median:.1e}, 99% {percentile_99:.1e}, largest {maximum:.1e}"
        )
    if len(margin_errors := margin_errors[np.isfinite(margin_errors)]):
        print(
            f"limit_margin, {len(margin_errors)} runs: median relative error "
            f"{np.median(margin_errors):.0e}, over 1e-3 in {(margin_errors > 1e-3).sum()}, "
            f"largest {margin_errors.max():.0e}"
        )


def main() -> int:
    """Check the seeds on the command line, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first_seed", type=int, nargs="?", default=31_000)
    parser.add_argument("count", type=int, nargs="?", default=300, help="number of seeds")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    comparisons = list(filter(None, map(check_seed, seeds)))
    if not comparisons:
        sys.exit("no run reached its limit, so nothing was checked")
    print_summary(comparisons)
    return int(any(max(c.frozen_ratio, c.settled_ratio) > 1 for c in comparisons))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters
    sys.exit(main())
