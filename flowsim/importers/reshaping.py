"""Reduce a log's columns to one run in wide form: filter its rows, and pivot a long form."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from flowsim.importers.headings import SPLITS, get_words, is_metric, is_value
from flowsim.importers.log_columns import Columns, format_cell, get_text_cells, parse_number
from flowsim.importers.messages import format_names
from flowsim.support.errors import InputError

_RUN_WORDS = {"seed", "run", "optimizer", "trial", "experiment"}
_PARTITION_WORDS = {
    "split",
    "phase",
    "mode",
    "stage",
    "subset",
    "set",
    "dataset",
    "partition",
    "is",
}
_MAX_LABELS = 10_000  # a column with more distinct values names neither splits nor metrics


def require_column(columns: Columns, name: str) -> None:
    """Reject the heading `name` unless it is in `columns`."""
    if name not in columns:
        raise InputError(f"no column {name!r} has values; choose from {format_names(columns)}")


def filter_rows(columns: Columns, where: Mapping[str, Any]) -> Columns:
    """Keep the rows of `columns` that have the cell in `where` under each of its headings."""
    for name, expected in where.items():
        require_column(columns, name)
        text = str(expected)
        spellings = [text, parse_number(text, has_decimal_comma=False)]
        if text.lower() in ("true", "false"):
            spellings.append(text.capitalize())
        rows = columns[name].index[columns[name].isin(spellings)]
        if rows.empty:
            values = format_names(map(format_cell, columns[name].unique()))
            raise InputError(f"no row has {name}={expected}; choose from {values}")
        columns = {heading: cells[cells.index.isin(rows)] for heading, cells in columns.items()}
    return {heading: cells for heading, cells in columns.items() if len(cells)}


def pivot_long_form(columns: Columns) -> Columns:
    """Give each series in `columns` its own: "accuracy" beside a split gives "val accuracy"."""
    has_value = any(map(is_value, columns)) and not any(map(is_metric, columns))
    candidates = (_get_labels(name, cells, has_value) for name, cells in columns.items())
    labels = [label for label in candidates if label is not None]
    wide: Columns = {}
    for name, cells in columns.items():
        is_value_column = has_value and is_value(name)
        if not labels or not (
            is_value_column or (is_metric(name) and not get_words(name) & SPLITS)
        ):
            wide[name] = cells
            continue
        keys = [label.reindex(cells.index, fill_value="") for label in labels]
        for parts, series in cells.groupby(keys, sort=False):
            heading = " ".join(filter(None, [*parts, "" if is_value_column else name]))
            wide[heading] = series.combine_first(wide[heading]) if heading in wide else series
    return wide


def _get_labels(heading: str, cells: pd.Series, has_value: bool) -> pd.Series | None:
    """Return what each cell adds to a heading, if the column names splits or metrics."""
    texts = get_text_cells(cells)
    for text in texts[:_MAX_LABELS]:
        if re.fullmatch(r"(?=.*[a-zA-Z]{2})[^(]*", text):
            words = get_words(text.split("/")[-1]) - {"set", "data"}
            if (len(words) == 1 and words <= SPLITS) or (has_value and is_metric(text)):
                return _format_labels(cells, "")
    # Partitions with unknown names, or marked as by is_train, must not be mixed either.
    words = get_words(heading)
    if words & _PARTITION_WORDS and words <= _PARTITION_WORDS | SPLITS and cells.nunique() > 1:
        return _format_labels(cells, f"{heading}=")
    return None


def _format_labels(cells: pd.Series, prefix: str) -> pd.Series:
    return cells.map({cell: prefix + format_cell(cell) for cell in cells.unique()}).astype(object)


def require_one_run(columns: Columns, step_heading: str, steps: pd.Series) -> None:
    """Reject a column that distinguishes runs, and whose values alternate along `steps`.

    Such a column is named like one, or has all its values at the first step already. `steps` holds
    the numbers under `step_heading`, for the rows that have an accuracy.
    """
    first_rows = steps.index[steps == steps.min()]
    for name, cells in columns.items():
        is_named = bool(get_words(name) & _RUN_WORDS)
        if is_metric(name) or not (is_named or len(first_rows) > 1):
            continue
        labels = cells.reindex(steps.sort_values(kind="stable").index).dropna()
        codes, values = pd.factorize(labels)
        is_label = is_named or values.isin(cells.reindex(first_rows)).all()
        if is_label and np.any(np.diff(codes) < 0) and len(values) <= len(steps) / 2:
            names = list(map(format_cell, values))
            raise InputError(
                f"the steps in {step_heading!r} overlap for each {name!r} ({format_names(names)}); "
                f"choose one run, as with --where '{name}={names[0]}', or another --step-column"
            )
