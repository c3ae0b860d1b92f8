"""Resolve a name, generators, a file or an array to a `Group`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.groups.catalogue import MAX_CATALOGUE_ORDER, load_catalogue
from flowsim.groups.finite_group import Group
from flowsim.groups.group_names import Factor, build_named_table, parse_group_name
from flowsim.groups.permutations import build_generated_group, is_cycle_notation
from flowsim.groups.tables import parse_table_array
from flowsim.support.errors import InputError

GroupSpec = Group | str | PathLike[str] | np.ndarray | Sequence[Any]
_USAGE_HINT = (
    "use Cn, Dn, Sn, An, Q8, Dicn, SD16, F21, C3:C4, Heis27, SL(2,p), GL(2,p), PSL(2,p), "
    "SmallGroup(8,3), a product such as C3xS3, generators such as '(1,2,3),(1,2)', or the path of "
    "a table file"
)


def group(spec: GroupSpec) -> Group:
    """Return the group for `spec`: a name, permutation generators, a table file or an array.

    A table (n, n) keeps its element order. A name takes precedence over a file of the same name;
    write "./S3" for the file. Raises `InputError` unless the order is from 2 to `MAX_ORDER`.
    """
    if isinstance(spec, Group):
        return spec
    if isinstance(spec, PathLike):
        return _read_group(Path(spec))
    if isinstance(spec, str):
        return _resolve_text(spec.strip())
    if isinstance(spec, list | tuple) and spec and all(isinstance(item, str) for item in spec):
        return Group.from_table(*build_generated_group(",".join(spec)))
    if not hasattr(spec, "__len__"):
        raise InputError(f"{spec!r} is not a group; {_USAGE_HINT}")
    return Group.from_table("table", *parse_table_array(spec, "the table"))


def _resolve_text(text: str) -> Group:
    if factors := parse_group_name(text):
        return _build_named_group(factors)
    if pair := re.fullmatch(r"[(\[]\s*(\d{1,9})\s*,\s*([1-9]\d{0,9})\s*[)\]]", text):
        n = int(pair[1])
        k = int(pair[2])
        if n > MAX_CATALOGUE_ORDER or (n > 2 and (n, k) in load_catalogue()):
            raise InputError(
                f"{text} is ambiguous; write SmallGroup({n},{k}) for the group with that number, "
                f"or <({n},{k})> for the transposition of {n} and {k}"
            )
    is_file = isfile(text)  # noqa: PTH113  (Path.is_file raises on long generator strings)
    if not is_file and is_cycle_notation(text):
        return Group.from_table(*build_generated_group(text))
    if is_file or "." in text or "/" in text:
        return _read_group(Path(text))
    raise InputError(f"unknown group {text!r}; {_USAGE_HINT}")


@lru_cache(maxsize=16)
def _build_named_group(factors: tuple[Factor, ...]) -> Group:
    return Group.from_table(*build_named_table(factors))


def _read_group(path: Path) -> Group:
    from flowsim.groups.table_files import read_table  # named groups start faster without it

    return Group.from_table(path.name, *read_table(path))
