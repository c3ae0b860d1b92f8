"""Continue `stationary` runs, and check that their shares stay within `share_error`."""

import argparse
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import flowsim
from flowsim.network.experiment import NetworkExperiment
from flowsim.runs.execution import run_job
from flowsim.runs.resuming import prepare_resume


class Case(NamedTuple):
    group: str
    width: int
    tau: float
    weight_decay: float
    seed_count: int
    other_settings: dict[str, Any]


CASES = [
    Case("S3", 16, 0.3, 2e-3, 60, {}),
    Case("D4", 12, 0.5, 5e-3, 40, {"train_fraction": 0.8}),
    Case("C7", 8, 0.02, 1e-2, 40, {}),
    Case("S3", 8, 0.1, 0.1, 10, {"activation": "relu"}),
    Case("S3", 12, 1e-6, 0.025, 10, {"activation": "relu"}),
    Case("C5", 8, 0.1, 0.02, 20, {"activation": "softplus"}),
    Case("S3", 12, 1.5, 3e-3, 20, {"activation": "softplus"}),
    Case("S3", 8, 0.4, 1e-2, 60, {"dynamics": "gd", "learning_rate": 0.5}),
    Case("C5", 2, 5**-0.5, 1e-2, 100, {"dynamics": "adam"}),
    Case("C5", 8, 5**-0.5, 1e-2, 100, {"dynamics": "adam"}),
    Case("S3", 4, 6**-0.5, 1e-2, 40, {"dynamics": "adam"}),
]
OPTIMIZER_END = 60_000  # the update to which an optimizer is continued
FLOW_END_FACTOR = 30  # a flow is continued to this multiple of its case's latest end time


def check_case(case: Case, seeds: range) -> str:
    """Run `case` with `seeds`, continue its stationary runs, and describe their share changes."""
    runs = flowsim.ensemble(
        case.group,
        width=case.width,
        tau=case.tau,
        weight_decay=case.weight_decay,
        seeds=seeds,
        **case.other_settings,
    )
    runs = [run for run in runs if run.status == "stationary"]
    if not runs:
        return f"0 of {len(seeds)} stationary"
    until = OPTIMIZER_END
    if "dynamics" not in case.other_settings:
        until = FLOW_END_FACTOR * max(np.expm1(run.log_time[-1]) for run in runs)
    # Without this patch the flows would terminate again at once.
    with patch("flowsim.flow.ode_phase.check_flow_convergence", lambda batch, *_: batch):
        continued_runs = run_job(
            NetworkExperiment,
            [prepare_resume(NetworkExperiment, run, {"until": until}) for run in runs],
            progress=False,
        )
    violation_count = 0
    max_change = 0.0
    for run, continued in zip(runs, continued_runs, strict=True):
        later_shares = continued.shares[continued.log_time >= run.log_time[-1]]
        changes = abs(later_shares - run.shares[-1]).max(axis=(0, 2))
        violation_count += (changes > run.share_error).any()
        max_change = changes.max(initial=max_change)
    return (
        f"{len(runs)} of {len(seeds)} stationary, {violation_count} beyond their share_error, "
        f"largest change of a share {max_change:.1e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=10_000)
    parser.add_argument("count", type=int, nargs="?", help="seeds per case (default: 10 to 100)")
    arguments = parser.parse_args()
    for case in CASES:
        end_seed = arguments.first_seed + (arguments.count or case.seed_count)
        result = check_case(case, range(arguments.first_seed, end_seed))
        print(f"{case.group}, width {case.width}, {case.other_settings}: {result}", flush=True)
