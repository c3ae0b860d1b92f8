"""Compare `flowsim.predict`, given only the settings, with direct runs.

The model's constants were fitted on seeds 0 to 2 of S3, D4, D6, A4, C2xC2, C5, C7, C11, F20, F21
and S4, and on wider runs of S3. The allowance for a skipped class comes from Dic3 at small τ. None
of the default runs below was used for either.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import flowsim
from flowsim.studies.results import read_runs

HELD_OUT_GROUPS = ["Q8", "D5", "Dic3", "C6", "C8", "C3xC3", "C2^3", "C4xC2"]
STUDY = {
    "tau": [0.01, 0.1, 1.0],
    "width": 4096,
    "case": [
        {"group": [*HELD_OUT_GROUPS, "S3", "D4", "A4"]},
        {"group": ["Q8", "D5", "C6", "S3"], "width": 32768, "tau": 0.1},
    ],
}
DELTAS = (0.05, 0.1, 0.2)
MAX_EXCESS = 0.02  # a multiplicity further outside its predicted interval gives exit code 1
AGGREGATIONS = {
    "inside": "mean",
    "error": "max",
    "outside": "max",
    "interval": "max",
    "k_ratio": ["min", "max"],
}


def compare_prediction(run: flowsim.Run, delta: float) -> dict[str, Any]:
    """Return the table row that compares `run` with its prediction, at the threshold `delta`."""
    assert run.status == "limit", run.message
    prediction = flowsim.predict(run.group, run.settings.width, delta, tau=run.settings.tau)
    measured = run.multiplicity(delta)[-1]
    excess = np.maximum(prediction.low - measured, measured - prediction.high).clip(0)
    return {
        "group": run.group.name,
        "tau": run.settings.tau,
        "inside": (excess == 0).mean(),
        "error": abs(measured - prediction.multiplicity).max(),
        "outside": excess.max(),
        "interval": (prediction.high - prediction.low).max(),
        "k_ratio": run.growing.sum() / prediction.growing.sum(),
    }


def main() -> int:
    """Run the study, print its comparison with the model, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="stores the runs, which a second call reuses")
    parser.add_argument("first_seed", type=int, nargs="?", default=200)
    parser.add_argument("count", type=int, nargs="?", default=1, help="seeds per case")
    arguments = parser.parse_args()
    seeds = list(range(arguments.first_seed, arguments.first_seed + arguments.count))
    print(flowsim.sweep(STUDY | {"seeds": seeds}, arguments.directory).describe())
    table = pd.DataFrame(
        compare_prediction(run, delta)
        for run in read_runs(arguments.directory)
        if run.settings.seed in seeds
        for delta in DELTAS
    )
    for key in ("group", "tau", lambda _: "all"):
        print(table.groupby(key, sort=False).agg(AGGREGATIONS).round(3), end="\n\n")
    return int(table.outside.max() > MAX_EXCESS)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters
    sys.exit(main())
