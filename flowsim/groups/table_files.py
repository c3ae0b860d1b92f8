"""Read a multiplication table from a text or .npy file, inferring its layout."""

import csv
import re
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowsim.groups.limits import MAX_FILE_BYTES, MAX_ORDER
from flowsim.groups.notations import extract_rows
from flowsim.groups.tables import (
    LabelledTable,
    format_first_names,
    parse_table_array,
    parse_table_cells,
)
from flowsim.groups.triples import MAX_COLUMNS, MAX_TRIPLES, parse_triples
from flowsim.support.errors import InputError
from flowsim.support.inputs import read_text

DELIMITERS = "\t;|, "  # in order of preference; the later ones also occur inside names and numbers
SAMPLE_LINES = 40  # enough to infer the layout, even below a long title
BINARY_SUFFIXES = {".xlsx", ".xls", ".ods", ".npz", ".pkl", ".pickle", ".pt", ".mat", ".h5"}


class Row(NamedTuple):
    """The non-empty cells of a line, and its location in the file."""

    location: str  # such as "line 3"
    cells: list[str]


def read_table(path: Path) -> LabelledTable:
    """Return the validated int64 table (n, n) in the file `path`, and its element labels."""
    source = f"table file {path}"
    if path.suffix.lower() == ".npy":
        return parse_table_array(_map_array(path, source), source)
    if path.suffix.lower() in BINARY_SUFFIXES:
        raise InputError(f"cannot read {source} in this format; save the table as CSV or .npy")
    text = read_text(path, "table file", MAX_FILE_BYTES)
    try:
        rows = _split_rows(text, source)
    except csv.Error as error:
        raise InputError(f"cannot read {source}: {error}; save the table as CSV") from None
    table = parse_triples([row.cells for row in rows], source)
    return _parse_rows(rows, source) if table is None else table


def _map_array(path: Path, source: str) -> np.ndarray:
    """Memory-map `path`, so that its shape is checked before it is read. This never unpickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    except ValueError:
        raise InputError(
            f"{source} is not a complete .npy array of numbers or strings (pickled objects are "
            "never loaded); write it with numpy.save(path, numpy.array(table, dtype=int))"
        ) from None


def _split_rows(text: str, source: str) -> list[Row]:
    lines, unit = extract_rows(text, source)
    nonblank_lines = [line for line in lines if line.strip(DELIMITERS)]
    delimiter = max(
        DELIMITERS, key=lambda candidate: _score_delimiter(nonblank_lines[:SAMPLE_LINES], candidate)
    )
    is_narrow = 3 <= _score_delimiter(nonblank_lines[:SAMPLE_LINES], delimiter) <= MAX_COLUMNS
    # Check the size before the slow parsing, with a margin for titles.
    if len(nonblank_lines) > (MAX_TRIPLES if is_narrow else MAX_ORDER) + SAMPLE_LINES:
        raise InputError(
            f"{source} has {len(nonblank_lines):,} {unit}s; the limit is {MAX_ORDER:,} rows "
            f"for a table, and {MAX_TRIPLES:,} for a list of products a, b, ab"
        )
    normalise = cache(_normalise_cell)  # also makes equal cells share one string
    rows = (
        Row(f"{unit} {number}", list(filter(None, map(normalise, _split_line(line, delimiter)))))
        for number, line in enumerate(lines, start=1)
    )
    # Skip horizontal rules such as ---+---.
    return [
        row for row in rows if not all(re.fullmatch(r"[-=+:_]{3,}", cell) for cell in row.cells)
    ]


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.replace("|", " ").split())
    if '"' not in line:  # do not split names such as (1,2)(3,4)
        line = re.sub(r"(?:\([^()]*\))+", lambda name: name[0].replace(delimiter, "\0"), line)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.replace("\0", delimiter) for cell in cells] if "\0" in line else cells


def _score_delimiter(lines: list[str], delimiter: str) -> int:
    """Return the side of the largest square of cells that `delimiter` gives in `lines`.

    Cells that end in another delimiter, as from splitting "1, 2, 3" at spaces, do not count.
    """
    try:
        rows = [[cell.strip() for cell in _split_line(line, delimiter)] for line in lines]
    except csv.Error:  # a long line is one oversized cell under the wrong delimiter
        return 0
    widths = Counter(sum(cell[-1:] not in DELIMITERS for cell in row) for row in rows)
    return max((min(width, count) for width, count in widths.items()), default=0)


def _normalise_cell(cell: str) -> str:
    """Return the canonical form of `cell`: 2, 2.0, 2,0 and 2.0e+00 agree, as do −1 and -1."""
    cell = "".join(c for c in cell if unicodedata.category(c) != "Cf")
    cell = " ".join(cell.replace("−", "-").replace("–", "-").split())
    while markup := re.fullmatch(r"(\*\*|__|`|\$)(.+)\1", cell):  # Markdown
        cell = markup[2]
    is_digit_string = cell.isascii() and cell.isdigit()  # names such as 01 and 012 keep their zeros
    if not is_digit_string and re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]\d+)?", cell):
        number = float(cell.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return cell


def _parse_rows(rows: list[Row], source: str) -> LabelledTable:
    """Return the table in `rows`, using its header and row labels if it has them."""
    block, header = _find_block(rows, source)
    cells = [row.cells for row in block]
    width = len(cells[0])
    if len(cells) == width and _has_row_labels(cells[1:]):
        header = cells.pop(0)[1:]  # after a corner cell such as "*"
    if len(cells) == width:
        return parse_table_cells(cells, source)
    if len(cells) == width + 1 and _has_consistent_rows(cells):
        return parse_table_cells(cells[1:], source, column_labels=cells[0])
    if len(cells) == width - 1 and _has_row_labels(cells):
        return parse_table_cells(
            [row[1:] for row in cells], source, header, [row[0] for row in cells]
        )
    raise InputError(
        f"{source} is not square: {block[0].location} to {block[-1].location} split into "
        f"entries such as {format_first_names(block[-1].cells)}; "
        "give n rows of n entries, with or without labels"
    )


def _find_block(rows: list[Row], source: str) -> tuple[list[Row], list[str] | None]:
    """Return the rows without titles and notes, and the header if that has an empty corner."""
    widths = Counter(len(row.cells) for row in rows)
    width = max(
        widths, key=lambda candidate: (min(candidate, widths[candidate]), candidate), default=0
    )
    if min(width, widths[width]) < 2:
        raise InputError(
            f"{source} has no table with 2 or more rows and columns; give n rows of n entries, "
            "separated by commas, semicolons, tabs or spaces"
        )
    full_row_indices = [index for index, row in enumerate(rows) if len(row.cells) == width]
    start = full_row_indices[0]
    stop = full_row_indices[-1] + 1
    typical = rows[full_row_indices[len(full_row_indices) // 2]]

    def is_prose(row: Row) -> bool:
        return 2 * len(set(row.cells).intersection(typical.cells)) <= len(set(row.cells))

    # Titles and notes may have as many words as the table has columns. A header such as R's
    # V1, V2, … is skipped too, since it is not needed.
    while len(rows[start].cells) != width or is_prose(rows[start]):
        start += 1
    while len(rows[stop - 1].cells) != width or is_prose(rows[stop - 1]):
        stop -= 1
    block = rows[start:stop]
    above, below = (
        [row for row in neighbour if len(row.cells) > 1 and not is_prose(row)]
        for neighbour in (rows[:start][-1:], rows[stop:][:1])
    )
    header = None
    if above and len(above[0].cells) == width - 1 and _has_row_labels([row.cells for row in block]):
        header = above.pop().cells
    # Any other neighbouring line of elements is a malformed row.
    for row in above + block + below:
        if len(row.cells) != width:
            raise InputError(
                f"{source} has rows of unequal length: {row.location} splits into "
                f"{format_first_names(row.cells)} but {typical.location} into "
                f"{format_first_names(typical.cells)}; give every row the same number "
                "of entries, with commas between them if names have spaces"
            )
    return block, header


def _has_row_labels(cells: list[list[str]]) -> bool:
    """Return whether the rows of `cells` agree without their first column, as with labels."""
    return _has_consistent_rows([row[1:] for row in cells[:SAMPLE_LINES]])


def _has_consistent_rows(cells: list[list[str]]) -> bool:
    """Return whether most rows are the same set. A majority suffices, so a typo is found later."""
    sets = Counter(map(frozenset, cells[:SAMPLE_LINES]))
    return max(sets.values(), default=0) > max(1, sets.total() / 2)
