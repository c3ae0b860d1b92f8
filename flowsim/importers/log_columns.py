"""The columns of a training log, and the conversion of their cells to numbers."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from flowsim.support.errors import InputError

# heading → the cells that are not missing, as numbers or text, indexed by line or record number
type Columns = dict[str, pd.Series]

MISSING_CELLS = frozenset(["", "nan", "-nan", "na", "n/a", "#n/a", "none", "null", "-", "<na>"])

_BLOCK_CHARACTERS = 1_000_000  # parsing by blocks keeps the peak memory near the result's size
_PRINTED_OBJECT = re.compile(r"[\w.]+\(\[?([^,\])]+).*\)")  # tensor(0.5, …) or np.float64(0.5)
_PLAIN_NUMBER = re.compile(r"[0-9]{1,30}([.,][0-9]*)?")
_COUNT_RATIO = re.compile(r"(\d{1,15})/([1-9]\d{0,14})")  # correct answers out of a total


@dataclass(frozen=True)
class Log:
    """The columns of a file.

    Attributes:
        columns: The cells by heading.
        row_unit: What their index counts: "line" or "record".
        has_summaries: Whether a single accuracy in this kind of file is a summary, not a curve.
    """

    columns: Columns
    row_unit: str
    has_summaries: bool = False

    def parse_steps(self, cells: pd.Series, has_decimal_comma: bool) -> pd.Series:
        """Convert `cells` as `parse_numbers` does, but read "3/50" as step 3."""
        if cells.dtype == object:
            steps = [cell.partition("/")[0] if isinstance(cell, str) else cell for cell in cells]
            cells = pd.Series(steps, cells.index, object)
        return self.parse_numbers(cells, has_decimal_comma)

    def parse_numbers(self, cells: pd.Series, has_decimal_comma: bool) -> pd.Series:
        """Convert `cells`, of one column, to float64, and reject any that is not finite."""
        if cells.dtype == object:
            numbers = cells.map(lambda cell: parse_number(cell, has_decimal_comma)).astype(float)
        else:
            numbers = cells.astype(float)
        if not (is_finite := np.isfinite(numbers.to_numpy())).all():
            row = cells.index[is_finite.argmin()]
            raise InputError(
                f"{self.row_unit} {row} has {format_cell(cells[row])[:60]!r} where a number "
                "belongs; correct or remove it"
            )
        return numbers


def iter_blocks(text: str, start: int = 0) -> Iterator[tuple[int, str]]:
    """Yield blocks of whole lines of `text`, from offset `start`, with their line numbers."""
    line_number = text.count("\n", 0, start) + 1
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
        block = text[start:end]
        yield line_number, block
        line_number += block.count("\n")
        start = end


def collect_columns(frames: Iterable[pd.DataFrame]) -> Columns:
    """Join `frames`, which are indexed by row number, into columns without missing cells."""
    pieces: dict[str, list[pd.Series]] = defaultdict(list)
    for frame in frames:
        for heading, cells in frame.items():
            if len(cells := _drop_missing(cells)):
                pieces[heading].append(cells)
    return {heading: pd.concat(pieces.pop(heading)).sort_index() for heading in list(pieces)}


def _drop_missing(cells: pd.Series) -> pd.Series:
    cells = cells.dropna() if cells.hasnans else cells
    if cells.dtype.kind in "iuf":
        return cells
    codes, distinct = pd.factorize(cells)
    values = [value if type(value) in (int, float) else str(value).strip() for value in distinct]
    is_present = np.array([str(value).lower() not in MISSING_CELLS for value in values], bool)
    return pd.Series(np.array(values, object)[codes], cells.index, object)[is_present[codes]]


def get_text_cells(cells: pd.Series) -> list[str]:
    """Return the distinct values of `cells` that are text."""
    return [c for c in cells.unique() if isinstance(c, str)] if cells.dtype == object else []


def format_cell(cell: Any) -> str:
    """Return `cell` as text, with no decimal point in a whole number."""
    return cell if isinstance(cell, str) else str(cell).removesuffix(".0")


def parse_number(cell: Any, has_decimal_comma: bool) -> float:
    """Return the number in `cell`, or NaN. Unless `has_decimal_comma`, commas group thousands."""
    if not isinstance(cell, str):
        return float(cell)
    if ("." if has_decimal_comma else ",") in cell or not _PLAIN_NUMBER.fullmatch(cell):
        cell = _PRINTED_OBJECT.sub(r"\1", unicodedata.normalize("NFKC", cell)).rstrip("% ")
        if (ratio := _COUNT_RATIO.fullmatch(cell)) and int(ratio[1]) <= int(ratio[2]):
            return int(ratio[1]) / int(ratio[2])
        separator = r"[. '’]" if has_decimal_comma else r"[, '’]"
        if re.fullmatch(rf"[1-9]\d{{0,2}}({separator}\d{{3}})+([.,]\d*)?", cell):
            cell = re.sub(separator, "", cell)
    try:
        return float(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        return math.nan
