"""Extract the validation and training accuracy, by step, from a training log."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flowsim.importers import headings, reshaping
from flowsim.importers.log_columns import Log, get_text_cells, parse_number
from flowsim.importers.logs import read_log
from flowsim.importers.messages import format_names
from flowsim.support.errors import InputError

_ROW_AXIS = "row"  # as the step column, it counts the evaluations from 0


@dataclass(frozen=True)
class AccuracySeries:
    """Accuracies in the file's own scale.

    Attributes:
        steps: Increasing, of shape (k,).
        accuracies: The validation accuracy, then perhaps the training accuracy. Each has shape
            (k,), with NaN where a step lacks it.
        percent_flags: Whether each of those is marked as a percentage, and then whether each
            other accuracy in the file exceeds 1.
        columns: The headings that were read as "step", "validation" and "train".
        superseded_rows: The number of evaluations that later rows replace.
    """

    steps: np.ndarray
    accuracies: list[np.ndarray]
    percent_flags: list[bool]
    columns: dict[str, str | None]
    superseded_rows: int


def read_accuracy_series(
    path: Path,
    step: str | None,
    validation: str | None,
    train: str | None,
    where: Mapping[str, Any],
) -> AccuracySeries:
    """Read the log at `path`, keeping the rows that have the cells in `where`.

    `step`, `validation` and `train` are headings. Those that are None are inferred.
    """
    log = read_log(
        path, lambda cell: cell in (step, validation, train) or headings.is_heading(cell)
    )
    try:
        columns = reshaping.pivot_long_form(reshaping.filter_rows(log.columns, where))
        log = replace(log, columns=columns)
        return _extract_series(log, path.stem, step, validation, train)
    except InputError as error:
        raise InputError(f"curve file {path}: {error}") from None


def _extract_series(
    log: Log, file_name: str, step: str | None, validation: str | None, train: str | None
) -> AccuracySeries:
    columns = log.columns
    counts_rows = step == _ROW_AXIS and step not in columns
    for name in filter(None, (not counts_rows and step, validation, train)):
        reshaping.require_column(columns, str(name))
    meanings = _infer_meanings(log, file_name)
    validation, train = headings.select_accuracy_columns(meanings, columns, validation, train)
    if log.has_summaries and len(columns[validation]) == 1:
        raise InputError(
            f"{validation!r} has one value, which is no curve; give a log of every evaluation, or "
            f"choose from {format_names(columns)} with --validation-column"
        )
    if not (step := step or headings.select_step_column(columns, validation)):
        raise InputError(
            f"no column gives the steps of {validation!r} (there are {format_names(columns)}); "
            "name one with --step-column, or count with --step-column row"
        )
    rows = columns[validation].index
    axes = {validation: pd.Series(np.arange(len(rows)), rows) if counts_rows else columns[step]}
    if train and (train_axis := _find_train_axis(log, train, step, axes[validation])) is not None:
        axes[train] = train_axis
    texts = {name: get_text_cells(columns[name]) for name in axes}
    # An accuracy needs no thousands separator, so a comma in one is the file's decimal mark.
    has_comma = any(re.match(r"[^(]*,", text) for name in axes for text in texts[name])
    steps = log.parse_steps(_select_rows(axes[validation], rows), has_comma)
    reshaping.require_one_run(columns, step, steps)
    series = [_index_by_step(log, axis, columns[name], has_comma) for name, axis in axes.items()]
    all_steps = series[0].index.union(series[-1].index)
    percent_flags = ["percent" in meanings[n] or any("%" in t for t in texts[n]) for n in axes]
    for name, cells in columns.items():
        if name not in axes and headings.is_split_accuracy(meanings[name]):
            values = (
                cells.map(lambda c: parse_number(c, has_comma)) if cells.dtype == object else cells
            )
            percent_flags.append(bool(values.between(1.001, 100).any()))
    return AccuracySeries(
        all_steps.to_numpy(copy=True),
        [accuracy.reindex(all_steps).to_numpy() for accuracy in series],
        percent_flags,
        {"step": step, "validation": validation, "train": train if len(axes) > 1 else None},
        len(steps) - len(series[0]),
    )


def _infer_meanings(log: Log, file_name: str) -> dict[str, headings.Words]:
    """Return the words of each heading. Those of TensorBoard's "Value" come from `file_name`."""
    meanings = {name: headings.get_words(name) for name in log.columns}
    has_text = any(str(cells.iloc[0])[:1].isalpha() for cells in log.columns.values())
    if len(log.columns) <= 3 and not (has_text or any(map(headings.is_metric, log.columns))):
        for name, cells in log.columns.items():
            if meanings[name] == {"value"}:
                first, last = (parse_number(cell, "," in str(cell)) for cell in cells.iloc[[0, -1]])
                meanings[name] = headings.infer_exported_words(file_name, first < last)
    return meanings


def _find_train_axis(log: Log, train: str, step: str, axis: pd.Series) -> pd.Series | None:
    """Return the steps of the column `train` in the unit of `axis`, whose heading is `step`."""
    rows = log.columns[train].index
    if 2 * len(_select_rows(axis, rows)) >= len(rows):
        return axis
    if step not in log.columns:  # rows are counted, so each evaluation must have both accuracies
        if len(rows) == len(axis):
            return axis.set_axis(rows)
        return axis if rows.isin(axis.index).any() else None
    other_step = headings.select_step_column(log.columns, train)
    units = {(headings.rank_axis(name or "") or [None])[0] for name in (step, other_step)}
    return log.columns[other_step] if other_step and len(units) == 1 else None


def _select_rows(cells: pd.Series, rows: pd.Index) -> pd.Series:
    return cells if cells.index.equals(rows) else cells[cells.index.isin(rows)]


def _index_by_step(log: Log, axis: pd.Series, cells: pd.Series, has_comma: bool) -> pd.Series:
    """Return the accuracy in `cells` by increasing step.

    Rows without a step before or after all others hold settings or a summary.
    """
    axis = _select_rows(axis, cells.index)
    if axis.empty:
        raise InputError("no row has both a step and an accuracy; choose another --step-column")
    cells = cells.loc[axis.index[0] : axis.index[-1]]
    if len(cells) > len(axis):
        row = cells.index.difference(axis.index)[0]
        raise InputError(
            f"{log.row_unit} {row} has no step; fill it in or remove the {log.row_unit}"
        )
    steps = log.parse_steps(axis, has_comma).to_numpy()
    values = log.parse_numbers(cells, has_comma).to_numpy()
    kept = _find_current_rows(steps, values)
    return pd.Series(values[kept], steps[kept])


def _find_current_rows(steps: np.ndarray, values: np.ndarray) -> Any:
    """Return the indices of the rows that no later row supersedes, in order of `steps`.

    A new value for an earlier step is a resume. It supersedes all earlier rows from that step on.
    """
    if (np.diff(steps) > 0).all():
        return slice(None)
    order = np.argsort(steps, kind="stable")
    is_repeat = np.diff(steps[order]) == 0
    is_conflict = is_repeat & (np.diff(values[order]) != 0)
    resume_steps = np.full(len(steps) + 1, np.inf)
    resumes = order[1:][is_conflict]
    resume_steps[resumes] = steps[resumes]
    earliest_later_resume = np.minimum.accumulate(resume_steps[::-1])[::-1][1:]
    last_rows = order[np.append(~is_repeat, True)]
    return last_rows[steps[last_rows] < earliest_later_resume[last_rows]]
