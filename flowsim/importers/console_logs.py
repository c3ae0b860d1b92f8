"""Parse console output, whose lines hold names and values: "step 200 | val acc: 0.97"."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

import pandas as pd

from flowsim.importers import headings
from flowsim.importers.log_columns import Columns, collect_columns, iter_blocks
from flowsim.support.errors import InputError

type Fields = tuple[tuple[str, str], ...]  # the name and the format of each value in a line

_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
# A digit in a name, as in top1, top-1 or acc@1, starts no number. A comma or a suffix stays in the
# cell, so that `parse_number` interprets or rejects it.
_NUMBER = re.compile(
    r"(?=[-+.\dnN])(?<![\w.@])(?<![a-zA-Z]-)"
    r"([-+]?\.?\d+(?:[.,]\d+)*(?:[eE][-+]?\d+|[kKM]\b)?|(?:nan|NaN|None)\b)"
)
_ATTACHED_UNIT = re.compile(r"^(?:[a-zA-Z]+(?:/[a-zA-Z]+)?| ?%)")  # of the number before
_PHRASE_SEPARATOR = re.compile(r"[|,;\t\[\]{}]|: |\s-+\s|\.\s|>|\s{3,}|\((?![^()]*\))|^\)")
_NAME_END = re.compile(r"""(?:[\s:=#'"\[]|->|(?:tensor|array|Array|np\.\w+)\(|\b(?:is|of)\b)*$""")
_MAX_LINE_KINDS = 1000  # in a block. Each takes a frame, and a log has far fewer than prose.
_MAX_NAME_CONTEXT = 200  # characters before a number


def read_console_columns(text: str) -> Columns:
    """Return the named values in the lines of `text`, indexed by line number.

    On a line with an accuracy, a number without a name is called "1", "2" and so on.
    """
    columns = collect_columns(_iter_frames(text))
    accuracy_rows = [c.index for name, c in columns.items() if "acc" in headings.get_words(name)]
    axis_rows = [c.index for name, c in columns.items() if headings.rank_axis(name) and len(c) > 1]
    stepless_rows = [
        rows for rows in accuracy_rows if all(rows.intersection(axis).empty for axis in axis_rows)
    ]
    for name, cells in columns.items():
        if headings.rank_axis(name) and len(cells) > 1:
            columns[name] = _fill_forward(cells, stepless_rows)
        elif name.lower().endswith(("seed", "run", "trial")):
            columns[name] = _fill_forward(cells, accuracy_rows + axis_rows)
    return columns


def _fill_forward(cells: pd.Series, row_sets: list[pd.Index]) -> pd.Series:
    """Apply a line such as "Epoch 3/50" or "seed 1" to the lines in `row_sets` that follow it."""
    rows = cells.index
    for other_rows in row_sets:
        is_printed_first = other_rows[0] < cells.index[0] and other_rows[-1] < cells.index[-1]
        rows = rows if is_printed_first else rows.union(other_rows)
    return cells.reindex(rows, method="ffill").dropna()


def _iter_frames(text: str) -> Iterator[pd.DataFrame]:
    """Yield a frame for each block and template. A template is a line without its numbers."""
    for first_line, block in iter_blocks(text):
        rows_by_template = defaultdict(list)
        for line_number, line in enumerate(_ANSI_ESCAPE.sub("", block).split("\n"), first_line):
            parts = _NUMBER.split(line)
            rows_by_template[tuple(parts[::2])].append((line_number, *parts[1::2]))
        rows_by_fields: dict[Fields, list[tuple]] = defaultdict(list)
        for template, rows in rows_by_template.items():
            rows_by_fields[_name_fields(template)] += rows
            if len(rows_by_fields) > _MAX_LINE_KINDS:
                raise InputError(
                    f"over {_MAX_LINE_KINDS:,} lines from line {first_line} on have different "
                    "names before their numbers; keep only the lines with a step or an accuracy"
                )
        for fields, rows in rows_by_fields.items():
            if fields:
                yield _build_frame(fields, rows)


def _build_frame(fields: Fields, rows: list[tuple]) -> pd.DataFrame:
    line_numbers = [row[0] for row in rows]
    columns = {}
    for name, cell_format in fields:
        if cell_format[1:-1].isdecimal():
            position = int(cell_format[1:-1])
            cells = [row[position] for row in rows]
        else:
            cells = [cell_format.format(*row) for row in rows]
        columns[name] = pd.Series(cells, line_numbers, object)
        with suppress(ValueError):
            columns[name] = columns[name].astype(float)
    return pd.DataFrame(columns)


@lru_cache(maxsize=4096)
def _name_fields(template: tuple[str, ...]) -> Fields:
    """Return (name, format) for each value of a line. The format refers to its numbers from {1}."""
    fields: list[tuple[str, str]] = []
    context = _LineContext()
    for position, (before, after) in enumerate(pairwise(template), 1):
        cell_format = f"{{{position}}}" + ("%" if after.lstrip(" ").startswith("%") else "")
        if fields and before.strip(" %") == "/":
            fields[-1:] = _join_across_slash(*fields[-1], cell_format)
            continue
        before = _ATTACHED_UNIT.sub("", before) if position > 1 else before
        fields.append((context.find_name(before[-_MAX_NAME_CONTEXT:]), cell_format))
    has_accuracy = any("acc" in headings.get_words(name) for name, _ in fields)
    unnamed_count = 0
    named: dict[str, str] = {}
    for name, cell_format in fields:
        unnamed_count += not name
        if name or has_accuracy:
            name = name or str(unnamed_count)
            while name in named:
                name += "'"
            named[name] = cell_format
    return tuple(named.items())


def _join_across_slash(name: str, first_format: str, second_format: str) -> list[tuple[str, str]]:
    """Interpret "epoch 3/50", "accuracy 45/50" and "train/val acc 0.9/0.4"."""
    splits = re.search(r"(\w+) ?/ ?(\w+)", name)
    if splits and all(headings.get_words(split) <= headings.SPLITS for split in splits.groups()):
        names = [name.replace(splits[0], split) for split in splits.groups()]
        return [(names[0], first_format), (names[1], second_format)]
    if "acc" in headings.get_words(name):
        return [(name, f"{first_format}/{second_format}")]
    return [(name, first_format)]


class _LineContext:
    """The split and the metric that a line has named so far, which complete the next names.

    "val: loss 1, acc 0.5" has a "val acc", and so has "acc: train 1, val 0.5".
    """

    def __init__(self) -> None:
        self._split = ""
        self._metric = ""

    def find_name(self, before: str) -> str:
        """Return the name of the number that follows the text `before`, or ""."""
        before = before[: _NAME_END.search(before).start()]  # type: ignore[union-attr]
        *earlier_phrases, name = _PHRASE_SEPARATOR.split(before)
        tokens = name.replace("'", " ").replace('"', " ").strip(" :=*-").split()
        earlier_tokens = re.findall(r"[\w/]+", " ".join(earlier_phrases))
        for token in earlier_tokens + tokens:
            words = headings.get_words(token)
            if words and words <= headings.SPLITS:
                self._split = token
            elif words & headings.SPLITS:  # "val_loss" says nothing about a following "acc"
                self._split = ""
            if words in ({"acc"}, {"loss"}):
                self._metric = token
        if not any(map(str.isalpha, name)):
            return ""
        if (axis := _find_axis_name(tokens)) is not None:
            return axis
        # "best: acc 0.9" is no evaluation
        qualifiers = [t for t in earlier_tokens if t.lower() in ("best", "final", "max")]
        name = " ".join(qualifiers + tokens)
        words = headings.get_words(name)
        if words & {"acc", "loss"} and not words & headings.SPLITS:
            return f"{self._split} {name}".strip()
        return f"{name} {self._metric}".strip() if words <= headings.SPLITS else name


def _find_axis_name(tokens: list[str]) -> str | None:
    """Return "step" for "INFO:root:step" or "evaluating at step", but None for "time per step"."""
    last_token = tokens[-1].rpartition(":")[2]
    is_qualified = len(tokens) > 1 and tokens[-2].lower() in ("per", "max", "best", "warmup")
    if is_qualified or not headings.rank_axis(last_token):
        return None
    is_global = len(tokens) > 1 and tokens[-2].lower() == "global"
    return ("global " * is_global + last_token).lower()
