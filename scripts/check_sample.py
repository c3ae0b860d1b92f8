"""Compare runs of weighted neurons with direct runs, and with samples four times as large.

python scripts/check_sample.py DIRECTORY

DIRECTORY keeps the runs, so a second call repeats nothing. The constants of the sampler and of its
bounds were calibrated on seeds 1 to 8 of S3, A4, F20 and F21, which are not used here.
"""

import sys
from collections import defaultdict

import numpy as np

import flowsim
from flowsim.measures.sampling import compute_min_sample_size
from flowsim.studies.results import read_runs

SMALL_GROUPS = ("S3", "Q8", "D5", "A4")
LARGE_GROUPS = ("F20", "S4")
DIRECT_WIDTH = 32768
DELTAS = (0.05, 0.1, 0.2)


def build_cases(group_name, width):
    """Return the cases of the least sample for `group_name` at `width`, and of its reference."""
    size = compute_min_sample_size(flowsim.group(group_name).order)
    is_large = group_name in LARGE_GROUPS
    sample = {"sample": size, "seeds": [500, 501] if is_large else list(range(506, 512))}
    reference = {"seeds": [500] if is_large else [500, 501, 502]}
    if width > DIRECT_WIDTH:
        reference["sample"] = 4 * size
    return [{"group": group_name, "width": width} | case for case in (sample, reference)]


CASES = [
    *(build_cases(name, DIRECT_WIDTH) for name in SMALL_GROUPS + LARGE_GROUPS),
    *(build_cases(name, 10**6) for name in SMALL_GROUPS + LARGE_GROUPS),
    *(build_cases(name, 10**12) for name in ("S3", "C5")),
]
# The frozen neurons have stopped by this time. The looser tolerance makes direct runs affordable.
STUDY = {"tolerance": 1e-4, "until": "10^1e14", "case": [case for pair in CASES for case in pair]}


def compare_runs(runs, references):
    """Print ν of the largest class; return whether each bound of `runs` contains the reference."""
    is_covered = []
    for delta in DELTAS:
        expected = np.mean([run.multiplicity(delta)[-1] for run in references], axis=0)
        low, high = np.stack([run.multiplicity_bounds(delta) for run in runs], axis=1)
        is_covered += ((low <= expected) & (expected <= high)).ravel().tolist()
        index = expected.argmax()
        model = flowsim.predict(runs[0].group, runs[0].settings.width, delta)
        values = [run.multiplicity(delta)[-1, index] for run in runs]
        print(
            f"  δ = {delta}: reference {expected[index]:.4f}, sample {np.mean(values):.4f} "
            f"± {np.std(values, ddof=1):.4f}, sampling_error "
            f"{np.mean([run.sampling_error(delta)[index] for run in runs]):.4f}, sampling_bias "
            f"{np.mean([run.sampling_bias(delta)[index] for run in runs]):.4f}, predict "
            f"{model.multiplicity[index]:.4f} [{model.low[index]:.4f}, {model.high[index]:.4f}]"
        )
    return is_covered


def main(directory):
    print(flowsim.sweep(STUDY, directory, workers=1).describe())
    cells = defaultdict(list)
    for run in read_runs(directory):
        cells[run.group.name, run.settings.width, run.settings.sample].append(run)
    is_covered = []
    for case, reference in CASES:
        key = case["group"], case["width"]
        print(f"{key}: sample {case['sample']} against {reference.get('sample', 'direct runs')}")
        is_covered += compare_runs(
            cells[*key, case["sample"]], cells[*key, reference.get("sample")]
        )
    print(f"The bounds contain the reference in {sum(is_covered)} of {len(is_covered)} cases.")
    return int(np.mean(is_covered) < 0.98)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1]))
