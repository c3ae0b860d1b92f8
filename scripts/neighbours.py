"""Run the studies in data/neighbours, and rebuild their tables there.

python scripts/neighbours.py DIRECTORY [PROBLEM ...] [--workers N]

DIRECTORY stores the runs, and a second call skips them. O57 takes hours, and runs only if named.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd

import flowsim

sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters

DATA = Path(__file__).resolve().parents[1] / "data" / "neighbours"
TABLES = {
    "O5": ["key_sets"],
    "O52": ["sparsity"],
    "O55": ["activity", "key_sets"],
    "O56": ["key_sets"],
    "O57": ["key_sets"],
    "O58": ["key_orbits"],
    "O59": ["outcomes", "pairs"],
    "O61": ["multiplicities", "key_sets", "spectral_counts", "pairs"],
    "O92": ["outcomes"],
}
# The problems whose answer depends on the key threshold ε.
EPSILONS = {"O56": [0.001, 0.005], "O58": [0.001, 0.005, 0.05]}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory", type=Path)
parser.add_argument("problems", nargs="*", help=", ".join(TABLES))
parser.add_argument("--workers", type=int)
arguments = parser.parse_args()
if unknown := set(arguments.problems) - set(TABLES):
    parser.error(f"there is no study of {min(unknown)}; choose from {', '.join(TABLES)}")

for problem in arguments.problems or [name for name in TABLES if name != "O57"]:
    data_directory = DATA / problem
    study_directory = arguments.directory / problem
    print(
        flowsim.sweep(
            data_directory / "study.toml", study_directory, workers=arguments.workers
        ).describe()
    )
    frames_by_table = defaultdict(list)
    for epsilon in EPSILONS.get(problem, [0.005]):
        print(flowsim.report(study_directory, epsilon=epsilon, figures=False))
        for table in ("statuses", *TABLES[problem]):
            frames_by_table[table].append(pd.read_csv(study_directory / f"{table}.csv"))
    for table, frames in frames_by_table.items():
        rows = pd.concat(frames).drop_duplicates()
        rows.to_csv(data_directory / f"{table}.csv", index=False, float_format="%.4g")
