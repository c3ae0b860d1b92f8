"""Parse tables that list one product per row: a, b, ab."""

import re
from collections import Counter

from flowsim.groups.tables import LabelledTable, parse_table_cells
from flowsim.support.errors import InputError

MAX_TRIPLES = 1024**2  # a few seconds of reading
MAX_COLUMNS = 8  # with an index and notes
_MAX_HEADER_ROWS = 10  # titles may precede the header
_HEADINGS = [  # of the left factor, the right factor and the product
    r"[axg]|left|lhs|row|first",
    r"[byh]|right|rhs|col|column|second",
    r"[axg]\W?[byh]|[cz]|product|result|label|target",
]


def parse_triples(rows: list[list[str]], source: str) -> LabelledTable | None:
    """Return the table that `rows` list as products, or None if they are not such a list.

    A list of products has more rows than a table has. `source` names it in error messages.
    """
    width = max(Counter(map(len, rows)).items(), key=lambda pair: pair[1], default=(0, 0))[0]
    if len(rows) < 4 or width > MAX_COLUMNS:
        return None
    start, columns = _find_columns(rows, width)
    rows = [
        [row[k] for k in columns] for row in rows[start:] if columns and len(row) > max(columns)
    ]
    left_counts = Counter(row[0] for row in rows)
    triples = [row for row in rows if left_counts[row[0]] > 1 and left_counts[row[1]] > 1]
    if len(triples) < max(4, 2 * len({row[0] for row in triples}), len(rows) / 2):
        return None
    products: dict[tuple[str, str], str] = {}
    for a, b, product in triples:
        if products.setdefault((a, b), product) != product:
            raise InputError(
                f"{source} gives {a}·{b} as both {products[a, b]} and {product}; keep one of them"
            )
    names = list(dict.fromkeys(a for a, _ in products))
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    try:
        return parse_table_cells([[products[a, b] for b in names] for a in names], source, names)
    except KeyError as error:
        missing = "·".join(error.args[0])
        raise InputError(f"{source} lists products, but not {missing}; give every pair") from None


def _find_columns(rows: list[list[str]], width: int) -> tuple[int, list[int]]:
    """Return the index of the first data row, and the columns of a, b and ab if there are any."""
    for index, row in enumerate(rows[:_MAX_HEADER_ROWS]):
        matches = [
            [k for k, cell in enumerate(row) if re.fullmatch(heading, cell, re.IGNORECASE)]
            for heading in _HEADINGS
        ]
        shift = width - len(row)  # an index has no heading
        # Elements may be called a, b and ab too, but then no later row has the same pair.
        is_product = len(row) == width == 3 and _is_new_pair(row, rows[index + 1 :])
        if all(len(columns) == 1 for columns in matches) and shift in (0, 1) and not is_product:
            return index + 1, [columns[0] + shift for columns in matches]
    is_indexed = width == 4 and len({row[0] for row in rows}) == len(rows)
    return 0, [0, 1, 2] if width == 3 else [1, 2, 3] if is_indexed else []


def _is_new_pair(row: list[str], later_rows: list[list[str]]) -> bool:
    right_factors = [other[1:2] for other in later_rows if other[0] == row[0]]
    return bool(right_factors) and row[1:2] not in right_factors
