"""Run the studies in data/grokking, and rebuild their tables and the figures of docs/grokking.md.

python scripts/grokking_study.py DIRECTORY [STUDY ...] [--workers N]

DIRECTORY stores the runs, and a second call skips them.
"""

import argparse
import shutil
import sys
from pathlib import Path

import flowsim
from flowsim.plots import grokking as plots
from flowsim.plots import style
from flowsim.studies.results import read_runs

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "data" / "grokking"
FIGURES = ROOT / "docs" / "figures"
STUDIES = ("defaults", "tuning", "study", "nanda")


def publish_results(name: str, study_directory: Path) -> None:
    """Report on the study `name` in `study_directory`, and copy the results to data/ and docs/."""
    print(flowsim.report(study_directory))
    shutil.copyfile(study_directory / "runs.csv", DATA / f"{name}.csv")
    figure_path = FIGURES / f"grokking_{name}.png"
    if name in ("tuning", "study"):
        shutil.copyfile(study_directory / "summary.md", DATA / f"{name}.md")
        if name == "study":
            shutil.copyfile(study_directory / "grokking_points.png", figure_path)
        return
    first, *others = (run for run in read_runs(study_directory) if run.settings.seed == 0)
    print(first.describe())
    figure, (top, bottom) = style.figure(2, 1, figsize=(7.5, 6.5))
    plots.draw_accuracy(top, first)
    if others:
        plots.draw_accuracy(bottom, others[0])
    else:
        plots.draw_commitment(bottom, first).set_title("", loc="left")
    style.save(figure, figure_path, overwrite=True)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("studies", nargs="*", help=f"some of {', '.join(STUDIES)} (default: all)")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for name in arguments.studies or STUDIES:
        print(flowsim.sweep(DATA / f"{name}.toml", arguments.directory / name, arguments.workers))
        publish_results(name, arguments.directory / name)
