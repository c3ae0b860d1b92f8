"""Parse a training log of delimited text, with or without a header. pandas reads the rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from flowsim.importers.log_columns import iter_blocks
from flowsim.support.errors import InputError

_DELIMITERS = "\t;,| "
_HEAD_LINES = 200  # the table must begin within these
_ROWS_BELOW_HEADER = 50  # these confirm the delimiter
_MIN_ROW_FRACTION = 0.2  # of those lines; the others are notes
_NUMBER = re.compile(r"[-+]?\.?\d[\d.,eE%+\s'’-]*")
_NAMED_VALUE = re.compile(r"[=:]\s*[-+]?\.?\d[\d.,eE%+-]*$|\s\d*\.\d+%?$")  # as in console output


@dataclass(frozen=True)
class TableLayout:
    """A table's `delimiter`, its `offset` in the text, and its `headings` if it has no header."""

    delimiter: str
    offset: int
    headings: list[str]


def find_table(text: str, is_heading: Callable[[str], bool]) -> TableLayout | None:
    """Return the layout of the table in `text`, or None. `is_heading` tells a header from a title.

    The columns of a table without a header are called "1", "2" and so on.
    """
    lines = [
        line[0] for line, _ in zip(re.finditer(".*\n?", text), range(_HEAD_LINES), strict=False)
    ]
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _split_cells(line, delimiter)
            below = lines[index + 1 : index + 1 + _ROWS_BELOW_HEADER]
            if _is_header(cells, is_heading) and _has_rows(cells, below, delimiter, is_heading):
                return TableLayout(delimiter, sum(map(len, lines[:index])), [])
    content = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    for delimiter in _DELIMITERS:
        rows = [_split_cells(line, delimiter) for line in content]
        rows = [row for row in rows if _is_numeric_row(row, delimiter, is_heading)]
        if 2 * len(rows) > len(content):
            return TableLayout(delimiter, 0, [str(n + 1) for n in range(max(map(len, rows)))])
    return None


def _is_header(cells: list[str], is_heading: Callable[[str], bool]) -> bool:
    if sum(map(bool, cells)) < 2 or any(map(_NUMBER.fullmatch, cells)):
        return False
    return any(is_heading(cell) and not _NAMED_VALUE.search(cell) for cell in cells)


def _has_rows(
    header: list[str], lines: list[str], delimiter: str, is_heading: Callable[[str], bool]
) -> bool:
    below = [_split_cells(line, delimiter) for line in lines if line.strip()]
    rows = [row for row in below if len(row) > 1 and any(map(_NUMBER.fullmatch, row))]
    if not rows or len(rows) < _MIN_ROW_FRACTION * len(below):
        return False
    if delimiter != " ":
        return True
    first_row = next(row for row in below if any(map(str.isalnum, "".join(row))))  # not a rule
    is_prose = sum(map(is_heading, header)) < sum(map(is_heading, first_row))
    return len(header) == len(rows[-1]) == len(first_row) and first_row in rows and not is_prose


def _is_numeric_row(cells: list[str], delimiter: str, is_heading: Callable[[str], bool]) -> bool:
    text_cells = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
    is_split = len(cells) > 1 or delimiter == " "
    is_numeric = 2 * len(text_cells) < sum(map(bool, cells))
    return is_split and is_numeric and not any(map(is_heading, text_cells))


def _split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.lstrip("# ").split()  # numpy.savetxt writes its header as a comment
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def iter_table_frames(
    text: str, layout: TableLayout, is_heading: Callable[[str], bool]
) -> Iterator[pd.DataFrame]:
    """Yield the rows of the table with `layout` in `text`, indexed by line number.

    A line without a number is a new header if `is_heading` accepts a cell, and otherwise a note.
    """
    delimiter = layout.delimiter
    boundary = r"[ \t]" if delimiter == " " else re.escape(delimiter)
    numeric_cell = rf'[ "]*[-+]?\.?\d[\d.,eE%+ \xa0\u202f\'’-]*?[ "]*(?:{boundary}|$)'
    non_row = re.compile(rf"^(?:[ \t]*#|(?!(?:.*?{boundary})??{numeric_cell})).*\n?", re.MULTILINE)
    options = _choose_number_options(text, delimiter)
    multiline_cell = re.compile(
        rf'"(?:(?<={boundary}")|(?<=^"))(?:[^"\n]|"")*+\n(?:[^"]|"")*+"(?={boundary}|$)',
        re.MULTILINE,
    )
    headings = layout.headings
    for line_number, block in iter_blocks(text, layout.offset):
        block = multiline_cell.sub(lambda cell: cell[0].replace("\n", " "), block)
        rows: list[str] = []
        position = 0
        for match in non_row.finditer(block):
            rows.append(block[position : match.start()])
            position = match.end()
            if _is_header(cells := _split_cells(match[0], delimiter), is_heading):
                yield _parse_rows("".join(rows), line_number, headings, delimiter, options)
                headings = [name + "'" * cells[:i].count(name) for i, name in enumerate(cells)]
                line_number += sum(row.count("\n") for row in rows)
                rows = []
            rows.append("\n" if match[0] else "")  # an empty line preserves the numbering
        rows.append(block[position:])
        yield _parse_rows("".join(rows), line_number, headings, delimiter, options)


def _choose_number_options(text: str, delimiter: str) -> dict[str, Any]:
    """Return the options of `pd.read_csv` under which it misreads no number in `text`."""
    if not re.search(r'"[\d.]*\d,\d[\d%]*"' if delimiter == "," else r",\d(?<=\d,\d)", text):
        return {}
    if delimiter != "," and re.search(r"\b0,\d", text) and not re.search(r"\.\d", text):
        return {"decimal": ","}
    return {"dtype": object}  # "1.000" and "1,000" are decided later, from the accuracies


def _parse_rows(
    rows: str, first_line: int, headings: list[str], delimiter: str, options: dict[str, Any]
) -> pd.DataFrame:
    if not rows or rows.isspace():
        return pd.DataFrame()
    lines = rows.removesuffix("\n").split("\n")
    if delimiter == " ":
        cell_counts = {len(line.split()) for line in lines}
    else:
        cell_counts = {line.count(delimiter) + 1 for line in lines}
    column_count = max(len(headings), *cell_counts)
    try:
        frame = pd.read_csv(
            io.StringIO(delimiter.join(map(str, range(column_count))) + "\n" + rows),
            sep=r"\s+" if delimiter == " " else delimiter,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            **options,
        )
    except pd.errors.ParserError:
        frame = pd.DataFrame()
    if len(frame) != len(lines):
        line = first_line + next((i for i, line in enumerate(lines) if line.count('"') % 2), 0)
        raise InputError(f"line {line} has an unclosed quotation mark; close or remove it")
    frame.index += first_line
    is_ragged = frame.iloc[:, len(headings) :].notna().any(axis=1).to_numpy()
    if delimiter == " " and cell_counts - {0, len(headings)}:
        is_ragged = [len(line.split()) not in (0, len(headings)) for line in lines]
    for index in np.flatnonzero(is_ragged):
        cells = _split_cells(lines[index], delimiter)
        if delimiter == " " or any(cells[len(headings) :]):
            raise InputError(
                f"line {first_line + index} has {len(cells)} cells under {len(headings)} headings; "
                "give one for each, with a decimal point and no thousands separator"
            )
    return frame.iloc[:, : len(headings)].set_axis(headings, axis=1)
