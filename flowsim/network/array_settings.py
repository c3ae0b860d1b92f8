"""Parsing the settings whose values are arrays: `counts` and `train_pairs`."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.importers.checkpoint_files import load_checkpoint
from flowsim.support.errors import InputError
from flowsim.support.inputs import read_text
from flowsim.support.options import make_integer_parser, parse_setting
from flowsim.support.user_values import UserValue, to_list

MAX_WEIGHTED_WIDTH = 10**15  # neurons. Up to here float64 holds a count exactly.
_BOOLEANS = {"0": 0, "1": 1, "false": 0, "true": 1}


def parse_counts(value: Any) -> UserValue:
    """Parse `value`, a list or comma-separated string of positive integers."""
    counts = [
        parse_setting("each of counts", item, make_integer_parser(1, MAX_WEIGHTED_WIDTH))
        for item in to_list(value)
    ]
    if not 0 < sum(counts) <= MAX_WEIGHTED_WIDTH:
        raise InputError(f"counts must sum to a width from 1 to {MAX_WEIGHTED_WIDTH:.0e}")
    return UserValue.from_arrays("counts", np.array(counts, np.int64))


def parse_pair_mask(value: Any) -> UserValue:
    """Parse `value`: booleans (n, n), or a file of them, as .npy or as text with a row per line."""
    label = get_label(value, "pairs")
    if isinstance(value, str | os.PathLike):
        value = (
            load_checkpoint(Path(value))
            if Path(value).suffix == ".npy"
            else _read_boolean_table(value)
        )
    mask = np.array(value, dtype=object)
    if mask.ndim != 2 or len(mask) != mask.shape[1] or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"train_pairs must be a square table of 0 and 1, or of booleans, with a row for each "
            f"a and no headings; this has shape {mask.shape}"
        )
    return UserValue.from_arrays(label, np.ascontiguousarray(mask, bool))


def _read_boolean_table(path: Any) -> list[list[Any]]:
    lines = read_text(path, "train_pairs file", max_bytes=10**8).lower().splitlines()
    rows = [re.findall(r"[^\s,;\[\]\"]+", line) for line in lines]
    return [[_parse_boolean(cell) for cell in row] for row in rows if row]


def _parse_boolean(cell: str) -> float | None:
    is_number = re.fullmatch(r"[01]\.0*(e[+-]0+)?", cell)  # as numpy.savetxt writes them
    return _BOOLEANS.get(cell[0] if is_number else cell)


def get_label(value: Any, default: str) -> str:
    """Return the file name if `value` is a path, and otherwise `default`."""
    return Path(value).name if isinstance(value, str | os.PathLike) else default
