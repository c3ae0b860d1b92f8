"""Convert a user's array of numbers or names to a validated, 0-based table."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from flowsim.groups.axioms import find_violation
from flowsim.groups.limits import check_order
from flowsim.support.errors import InputError

LabelledTable = tuple[np.ndarray, list[str]]  # a table, and the element labels of its source


def parse_table_array(values: Any, source: str) -> LabelledTable:
    """Return the int64 table (n, n) of the array or nested list `values`, and its labels.

    `source` names the table in error messages.
    """
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        raise InputError(f"{source} is not rectangular; give n rows of n entries") from None
    if array.ndim != 2 or array.shape[0] != array.shape[1] or not array.size:
        raise InputError(f"{source} has shape {array.shape}; give n rows of n entries")
    check_order(source, math.log(len(array)))
    if array.dtype.kind not in "iuf":
        return parse_table_cells([list(map(str, row)) for row in array.tolist()], source)
    if not _has_numeric_labels(array):
        return _parse_indices(array, source)
    return parse_table_cells([[f"{value:.15g}" for value in row] for row in array.tolist()], source)


def parse_table_cells(
    cells: list[list[str]],
    source: str,
    column_labels: Sequence[str] | None = None,
    row_labels: Sequence[str] | None = None,
) -> LabelledTable:
    """Return the table of the n × n strings in `cells`, and its labels.

    `column_labels` and `row_labels` are optional. `source` names the table in error messages.
    """
    order = len(cells)
    check_order(source, math.log(order))
    entries = set().union(*cells)
    is_labelled = any(
        axis_labels and set(axis_labels) == entries for axis_labels in (column_labels, row_labels)
    )
    if not is_labelled and (numbers := _parse_numbers(entries)):
        # Labels that are not the entries, such as pandas' index or R's V1, V2, …, are ignored.
        array = np.array([np.fromiter(map(numbers.__getitem__, row), float) for row in cells])
        if not _has_numeric_labels(array):
            return _parse_indices(array, source)
        column_labels = row_labels = None
    labels = column_labels or row_labels or _infer_labels(cells, source)

    indices = {name: index for index, name in enumerate(labels)}
    if len(indices) < order:
        duplicate = next(name for index, name in enumerate(labels) if indices[name] != index)
        raise InputError(f"{source} names the element {duplicate!r} twice; give each its own name")
    if unknown_entries := entries - indices.keys():
        row, column = next(
            (i, j)
            for i, line in enumerate(cells)
            for j, cell in enumerate(line)
            if cell in unknown_entries
        )
        raise InputError(
            f"{source} has {cells[row][column]!r} in {_format_location(row, column)}, "
            f"which is not one of its elements ({format_first_names(labels)}); "
            "correct the entry or the header"
        )
    table = np.array([np.fromiter(map(indices.__getitem__, row), np.int64) for row in cells])
    if row_labels and set(row_labels) == entries:
        table = table[np.argsort([indices[name] for name in row_labels])]
    elif (
        row_labels
        and 2 * len(entries.intersection(row_labels)) > order
        and not _is_index_sequence(row_labels)
    ):
        missing = next(name for name in labels if name not in row_labels)
        raise InputError(f"{source} has no row labelled {missing!r}; correct the first column")
    return _validate_table(table, labels, source)


def _infer_labels(cells: list[list[str]], source: str) -> list[str]:
    """Return the labels of a table without a header, whose identity must therefore come first."""
    non_numeric_cells = (
        (i, j) for i, row in enumerate(cells) for j, cell in enumerate(row) if not cell.isdigit()
    )
    # A name would be in every row. Fewer non-numeric cells are typos in a numeric table.
    if 0 < len(typos := list(islice(non_numeric_cells, len(cells)))) < len(cells):
        row, column = typos[0]
        raise InputError(
            f"{source} has {cells[row][column]!r} in {_format_location(row, column)}; "
            "replace it with the number of an element"
        )
    if cells[0] == [row[0] for row in cells]:
        return cells[0]
    raise InputError(
        f"{source} has named elements ({format_first_names(cells[0])}) but does not label "
        "its rows; add a header row that lists them in order"
    )


def _parse_numbers(entries: set[str]) -> dict[str, float] | None:
    try:
        return {entry: float(entry) for entry in entries}
    except ValueError:
        return None


def _is_index_sequence(labels: Sequence[str]) -> bool:
    return any(list(labels) == [str(k + base) for k in range(len(labels))] for base in (0, 1))


def _has_numeric_labels(array: np.ndarray) -> bool:
    """Return whether `array` has labels such as the units 1, 3, 5, 7 mod 8, identity first."""
    first_row = np.sort(array[0])
    is_sequential = _is_index_sequence([f"{value:g}" for value in first_row])
    if is_sequential or not np.array_equal(array[0], array[:, 0]):
        return False
    return np.array_equal(np.sort(array[-1]), first_row)  # or else the first entry is just mistyped


def _parse_indices(array: np.ndarray, source: str) -> LabelledTable:
    order = len(array)
    # The majority decides the base, so that the error names the mistyped entry.
    base = int(np.count_nonzero(array == order) > np.count_nonzero(array == 0))
    is_valid = (array >= base) & (array < order + base)
    if array.dtype.kind == "f":
        is_valid &= array == np.floor(array)
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        raise InputError(
            f"{source} has {array[row, column]:g} in {_format_location(row, column)}; "
            f"with {order} rows the entries must be integers from {base} to {order + base - 1}"
        )
    table = np.array(array, dtype=np.int64, order="C")
    table -= base
    return _validate_table(table, [str(element + base) for element in range(order)], source)


def _validate_table(table: np.ndarray, names: Sequence[str], source: str) -> LabelledTable:
    if violation := find_violation(table, names):
        raise InputError(f"{source} is not a group: {violation}; check those entries")
    return table, list(names)


def _format_location(row: int, column: int) -> str:
    return f"row {row + 1}, column {column + 1} (counting from 1, without labels)"


def format_first_names(names: Sequence[str]) -> str:
    """Format the first few `names` for an error message."""
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", ..." if len(names) > 8 else "")
