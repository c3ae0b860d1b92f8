"""Run the study in data/conjecture, and rebuild its tables there and its figures in docs/figures.

python scripts/conjecture.py DIRECTORY

DIRECTORY stores the runs, so the study can be interrupted, and a second call repeats no run.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas

import flowsim
from flowsim.plots import style
from flowsim.reports.conjecture.plot_primitives import transform_width

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "data" / "conjecture"
FIGURES = ROOT / "docs" / "figures"
TABLES = ["overview", "verdicts", "statuses", "multiplicities", "uncommitted", "growing"]
HIGHLIGHTED_GROUPS = ["S3", "D4", "Q8", "A4", "F21"]
TICKS = {128: "128", 2048: "2,048", 1e6: "$10^6$", 1e12: "$10^{12}$", np.inf: "∞"}


def write_main_figure(table: pandas.DataFrame) -> None:
    """Plot the committed fraction against the width, from `table` (uncommitted.csv)."""
    query = (
        "delta == 0.05 and tau == 0.1 and architecture == 'additive' and loss == 'cross_entropy'"
    )
    figure, ax = style.figure(figsize=(7, 3.8))
    colours = dict(
        zip(HIGHLIGHTED_GROUPS, style.get_class_colours(len(HIGHLIGHTED_GROUPS)), strict=True)
    )
    for name, rows in table.query(query).sort_values("width").groupby("group"):
        x = transform_width(rows.width)
        y = 1 - rows["mean"]
        if name not in colours:
            ax.plot(x, y, color=style.GREY, linewidth=0.7, zorder=1)
            continue
        limit = flowsim.predict(name).multiplicity.sum()
        ax.plot(x, y, "o-", color=colours[name], markersize=3.5, label=name)
        ax.plot([x[-1], 0], [y.iloc[-1], limit], ":D", color=colours[name], mfc="w", markevery=[1])
    ax.plot([], [], color=style.GREY, linewidth=0.7, label="the other groups")
    ax.plot([], [], ":D", color=style.GREY, mfc="w", label="limit by the wide model")
    ax.axhline(1, color=style.FOREGROUND, linestyle="--", linewidth=0.9, label="conjectured limit")
    ax.set_xticks(transform_width(list(TICKS)), list(TICKS.values()))
    ax.set(xlabel=r"width $m$, on the scale $1/\sqrt{\ln m}$", ylabel="committed at $t = ∞$")
    figure.legend(loc="outside right center", frameon=False)
    style.save(figure, FIGURES / "conjecture.png", overwrite=True)


def publish_results(study_directory: Path) -> None:
    """Copy the report in `study_directory` to data/ and docs/."""
    for name in TABLES:
        table = pandas.read_csv(study_directory / f"{name}.csv", dtype={"class": str})
        table.to_csv(DATA / f"{name}.csv", index=False, float_format="%.4g")
    shutil.copyfile(study_directory / "summary.txt", DATA / "summary.txt")
    shutil.copyfile(study_directory / "model_fit.png", FIGURES / "model_fit.png")
    write_main_figure(pandas.read_csv(study_directory / "uncommitted.csv"))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters
    print(flowsim.sweep(DATA / "study.toml", sys.argv[1]).describe())
    print(flowsim.report(sys.argv[1]))
    publish_results(Path(sys.argv[1]))
