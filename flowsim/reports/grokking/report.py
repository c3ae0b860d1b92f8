"""The report on a transformer study: tables, a figure, and a comparison with published findings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flowsim.plots import style
from flowsim.reports.grokking.comparisons import (
    DERIVED_COLUMNS,
    MIN_PLATEAU_FACTOR,
    TUNED_SETTINGS,
    UNITS,
    Row,
    build_cell_rows,
    build_ratio_rows,
    build_run_row,
    find_study_axes,
    group_rows,
    has_plateau,
    is_searched,
)
from flowsim.reports.grokking.study_figure import draw_grokking_points
from flowsim.studies.results import Cell, find_varying_settings, format_label
from flowsim.support.errors import InputError
from flowsim.support.outputs import lock_for_writing, write_atomically
from flowsim.support.tables import write_csv, write_rows

# The claim, the setting, and the side of 1 on which the claim puts the ratio.
_CLAIMS = (
    ("A larger embedding groks sooner", "embedding", -1),
    ("A larger batch groks later", "batch_size", 1),
)
_VERDICTS = {-1: "we differ", 0: "undecided", 1: "we agree"}
_EMPTY_CELL = "-"
_MUON_CLAIM = "Muon does not consistently beat AdamW"
_METHOD_TEXT = (
    "Costs are geometric means of the grokking point, with 95% intervals over seeds. A censored "
    "run counts at the step where it was cut off, which makes a cost or a ratio a bound (≥ or ≤). "
    "A ratio with censored runs on both sides is unknown, and is judged by a sign test over seeds. "
    "Ratios pair runs that share their seed and all other settings; an optimizer includes its "
    "rate and decay if it has only one of each. The start and the duration cover only runs that "
    "grokked, "
    "and the fit (training accuracy reaches 0.99) those that fitted. The delay factor is the "
    f"median of point / fit, and a run has a plateau if its own is at least {MIN_PLATEAU_FACTOR}."
)
_RISE_COLUMNS = {"start": "start_steps", "duration": "duration_steps"}


def write_report(
    study_directory: Path, cells: Sequence[Cell], delta: float, epsilon: float, figures: str | None
) -> str:
    """Write the report on `cells` into `study_directory`, and return the text of summary.md.

    `figures` is the figure's file format, or None for no figure. `delta` and `epsilon` are unused.
    """
    axes = find_study_axes(cells)
    names = list(
        dict.fromkeys(["optimizer", *axes, *find_varying_settings(cells), *TUNED_SETTINGS])
    )
    with lock_for_writing(study_directory / "summary.md"):
        runs = [
            build_run_row(run, names)
            for cell in cells
            for run in cell.runs()
            if run.status != "unfinished" and "step" in run.arrays
        ]
        if not runs:
            raise InputError(f"no run in {study_directory} has ended yet; sweep it first")
        cell_means = list(build_cell_rows(runs, names))
        ratios = list(_list_ratios(runs, axes))
        optimizers = _label_optimizers(cell_means, axes, find_varying_settings(cells))
        findings = (
            []
            if is_searched(cell_means, axes, "learning_rate")
            else _evaluate_claims(ratios, optimizers)
        )
        columns = [*names, *_select_derived_columns(cell_means, cells)]
        for name, rows in {"runs": runs, "cells": cell_means, "ratios": ratios}.items():
            write_rows(study_directory / f"{name}.csv", rows)
        if not ratios:
            write_csv(study_directory / "ratios.csv", {"setting": []})
        if figures:
            path = study_directory / f"grokking_points.{figures}"
            style.save(draw_grokking_points(runs, axes, optimizers), path, overwrite=True)
        missing_count = sum(len(cell.seeds) for cell in cells) - len(runs)
        text = "\n\n".join(
            [
                _format_counts(cell_means)
                + f" {missing_count:,} more have not ended; sweep again." * bool(missing_count),
                f"All runs have {_format_shared_settings(cells, names)}.",
                _METHOD_TEXT,
                *_format_section(
                    "Best rate and decay", list(_select_best_settings(cell_means, axes))
                ),
                *_format_section("Findings of Essential AI, and here", list(findings)),
                *_format_section(
                    "Grokking point", [_format_cell_row(row, columns) for row in cell_means]
                ),
                *_format_section(
                    "Ratios", [_format_ratio_row(row, axes, optimizers) for row in ratios]
                ),
            ]
        )
        write_atomically(
            study_directory / "summary.md", f"{text}\n".encode(errors="backslashreplace")
        )
    return text


def _format_counts(cell_means: Sequence[Row]) -> str:
    runs, censored, unfitted, plateaus = (
        sum(row[name] for row in cell_means)
        for name in ("runs", "censored", "never_fitted", "plateaus")
    )
    return (
        f"{runs:,} runs, of which {censored:,} are censored (did not grok), {unfitted:,} never "
        f"fit their training pairs, and {plateaus:,} grok after a plateau."
    )


def _format_shared_settings(cells: Sequence[Cell], varying: Sequence[str]) -> str:
    """Format the task and the model, which a study file may have left at their defaults."""
    names = ("task", "modulus", "group", "train_fraction", "architecture", "embedding")
    shared = [name for name in (*names, "batch_size") if name not in varying]
    return format_label(cells[0].settings, shared) or "different settings"


def _label_optimizers(
    cell_means: Sequence[Row], axes: Sequence[str], varying: Sequence[str]
) -> dict[str, str]:
    """Name each optimizer with the rate and the decay that it does not share with the other."""
    tuned = [name for name in TUNED_SETTINGS if name in varying and name not in axes]
    return {
        row["optimizer"]: row["optimizer"] + (f" ({format_label(row, tuned)})" if tuned else "")
        for row in cell_means
    }


def _select_derived_columns(cell_means: Sequence[Row], cells: Sequence[Cell]) -> list[str]:
    """Select the sizes that vary between cells and are not simply the value of their setting."""
    return [
        column
        for column, setting in DERIVED_COLUMNS.items()
        if len({row[column] for row in cell_means}) > 1
        and any(row[column] != row.get(setting, cells[0].settings[setting]) for row in cell_means)
    ]


def _select_best_settings(cell_means: Sequence[Row], axes: Sequence[str]) -> Iterator[Row]:
    """Yield the best rate and decay of a search: overall, and among cells with a plateau."""
    if not any(is_searched(cell_means, axes, name) for name in TUNED_SETTINGS):
        return
    fixed_settings = list(
        dict.fromkeys(["optimizer", *(name for name in axes if name not in TUNED_SETTINGS)])
    )
    for _, cells in group_rows(cell_means, fixed_settings):
        rules = {
            "soonest": [cell for cell in cells if cell["censored"] < cell["runs"]],
            "soonest with a plateau": list(filter(has_plateau, cells)),
        }
        for rule, candidates in rules.items():
            # A censored cell has only a lower bound, which cannot beat a measurement.
            best = min(candidates or cells, key=lambda cell: (cell["censored"] > 0, cell["steps"]))
            line = _format_cell_row(best, [*fixed_settings, *TUNED_SETTINGS])
            row = {"choice": rule, "of": f"{len(candidates)} of {len(cells)}"}
            yield row | {
                column: value if candidates or column in fixed_settings else _EMPTY_CELL
                for column, value in line.items()
            }


def _list_ratios(runs: Sequence[Row], axes: Sequence[str]) -> Iterator[Row]:
    """Yield each setting's ratios by optimizer, and the optimizer's overall and by cell."""
    for axis in axes:
        other_axes = [name for name in axes if name != axis]
        if axis != "optimizer":
            yield from build_ratio_rows(runs, axes, axis, ["optimizer"])
            continue
        yield from build_ratio_rows(runs, axes, axis, [])
        if other_axes:
            yield from build_ratio_rows(runs, axes, axis, other_axes)


def _evaluate_claims(ratios: Sequence[Row], optimizers: Mapping[str, str]) -> Iterator[Row]:
    for claim, axis, side in _CLAIMS:
        for _, rows in group_rows([row for row in ratios if row["setting"] == axis], ["optimizer"]):
            row = rows[-1]  # the largest value against the smallest
            quotient = _format_quotient(row, optimizers)
            for unit in UNITS if axis == "batch_size" else UNITS[:1]:
                yield {
                    "claim": claim,
                    "comparison": f"{row['optimizer']}, {quotient}, in {unit}",
                    "ratio": _format_ratio(row, unit),
                    "censored": _format_censored(row),
                    "verdict": _VERDICTS[side * row[f"{unit}_side"]],
                }
    if rows := [row for row in ratios if row["setting"] == "optimizer"]:
        overall = rows[0]
        paired = [row for row in rows[1:] or rows if row["pairs"]]
        sides = [row["steps_side"] for row in paired]
        is_always_sooner = overall["steps_side"] < 0 and all(
            row["steps_side"] < 0 or (row["steps"] < 1 and not row["censored"]) for row in paired
        )
        yield {
            "claim": _MUON_CLAIM,
            "comparison": f"{_format_quotient(overall, optimizers)}; of {len(paired)} cells, "
            f"muon is clearly sooner in {sides.count(-1)} and adamw in {sides.count(1)}",
            "ratio": _format_ratio(overall, "steps"),
            "censored": _format_censored(overall),
            "verdict": _VERDICTS[1 if 1 in sides else -is_always_sooner],
        }


def _format_cell_row(row: Row, names: Sequence[str]) -> Row:
    bound = "≥ " if row["censored"] else ""
    factor = row["median_delay_factor"]
    return {name: row[name] for name in names} | {
        "censored": f"{row['censored']} of {row['runs']}",
        "never fit": row["never_fitted"],
        "plateaus": row["plateaus"],
        "delay factor": _EMPTY_CELL if factor is None else f"{factor:.1f}",
        **{
            name: _format_mean(row[unit], ",.0f")
            for name, unit in ({"fit": "fit_steps"} | _RISE_COLUMNS).items()
        },
        **{unit: bound + _format_interval(row, unit, ",.0f") for unit in UNITS},
    }


def _format_ratio_row(row: Row, axes: Sequence[str], optimizers: Mapping[str, str]) -> Row:
    return {
        "ratio": f"{row['setting']} {_format_quotient(row, optimizers)}",
        "among": format_label(row, [name for name in axes if name in row]) or "all",
        "censored": _format_censored(row),
        **{unit: _format_ratio(row, unit) for unit in UNITS},
        **{name: _format_interval(row, unit, ".3g") for name, unit in _RISE_COLUMNS.items()},
    }


def _format_ratio(row: Row, unit: str) -> str:
    """Format a ratio of grokking points as a measurement, a bound, or the counts of a sign test."""
    if not row["pairs"]:
        return f"none: the runs also differ in {row['unmatched']}"
    if row["censored"] and row["baseline_censored"]:
        return (
            f"unknown; below 1 on {row[f'{unit}_seeds_below_1']} and above on "
            f"{row[f'{unit}_seeds_above_1']} of {row['seeds']} seeds"
        )
    bound = "≥ " if row["censored"] else "≤ " if row["baseline_censored"] else ""
    return bound + _format_interval(row, unit, ".3g")


def _format_quotient(row: Row, optimizers: Mapping[str, str]) -> str:
    if row["setting"] == "optimizer":
        return f"{optimizers[row['value']]} / {optimizers[row['baseline']]}"
    return f"{row['value']} / {row['baseline']}"


def _format_censored(row: Row) -> str:
    return f"{row['censored']} / {row['baseline_censored']} of {row['pairs']}"


def _format_mean(value: float, format_spec: str) -> str:
    return _EMPTY_CELL if math.isnan(value) else f"{value:{format_spec}}"


def _format_interval(row: Row, unit: str, format_spec: str) -> str:
    mean, low, high = (row[unit + suffix] for suffix in ("", "_ci_low", "_ci_high"))
    # One seed gives no limit, and seeds that all agree give limits equal to the mean.
    if not any(0 < limit < math.inf and not math.isclose(limit, mean) for limit in (low, high)):
        return _format_mean(mean, format_spec)
    return f"{mean:{format_spec}} [{low:{format_spec}}, {high:{format_spec}}]".replace("inf", "∞")


def _format_section(title: str, rows: Sequence[Row]) -> list[str]:
    """Format `title` and `rows` as a heading and an aligned Markdown table, if there are rows."""
    if not rows:
        return []
    columns = [[key, "---", *(str(row[key]) for row in rows)] for key in rows[0]]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return [
        f"## {title}",
        "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True)),
    ]
