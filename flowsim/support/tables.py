"""Write tables as CSV files, and format them for a terminal."""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.support.outputs import require_writable, write_output


def write_csv(
    path: str | os.PathLike[str],
    columns: Mapping[str, Sequence[Any] | np.ndarray],
    overwrite: bool = False,
) -> Path:
    """Write `columns` of equal length to `path` as UTF-8. An existing file needs `overwrite`.

    Numbers keep every digit. None and nan become empty cells.
    """
    cells = [
        map(_format_cell, column.tolist() if isinstance(column, np.ndarray) else column)
        for column in columns.values()
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_format_cell, columns))
    writer.writerows(zip(*cells, strict=True))
    return write_output(path, text.getvalue().encode(errors="backslashreplace"), overwrite)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Replace the CSV file `path` with `rows`, or delete it if there are none."""
    rows = list(rows)
    if names := dict.fromkeys(name for row in rows for name in row):
        write_csv(path, {name: [row.get(name) for row in rows] for name in names}, overwrite=True)
    else:
        require_writable(path)
        path.unlink(missing_ok=True)


def align_columns(columns: list[list[str]]) -> list[str]:
    """Return the lines of `columns`, with the first aligned left and the others right."""
    widths = [max(map(len, column)) for column in columns]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in zip(*columns, strict=True)
    ]


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run such text as a formula; an apostrophe marks it as text.
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return None if value != value else value
