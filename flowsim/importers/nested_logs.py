"""Find the rows of a training log in nested data: JSON, JSON lines or a checkpoint's contents."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from flowsim.support.errors import InputError

type Row = dict[str, Any]

_BATCH_ROWS = 20_000
_MAX_ROWS = 20_000_000  # a pickle can refer to one list many times
_MAX_UNNAMED_COLUMNS = 16  # a matrix with more is a weight matrix, not a log
_MIN_TIMESTAMP = 1e9  # TensorBoard's rows begin with the seconds since 1970
_NESTED_TYPES = frozenset([dict, list])
_SEPARATORS = re.compile(r"[\s,]*")


def iter_json_rows(text: str) -> Iterator[Row]:
    """Yield the rows in `text`, which holds one JSON value, or a sequence that counts as a list."""
    values = _iter_json_values(text)
    first_values = list(itertools.islice(values, 2))
    if len(first_values) == 1:
        return _iter_rows(first_values[0], "")
    return _iter_list_rows(itertools.chain(first_values, values), "")


def _iter_json_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    position = 0
    while (position := _SEPARATORS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        yield value


def iter_checkpoint_rows(contents: Any) -> Iterator[Row]:
    """Yield the rows in `contents`, as `load_checkpoint` returns them."""
    return _iter_rows(_to_builtin(contents, {}), "")


def _to_builtin(value: Any, converted: dict[int, Any]) -> Any:
    """Replace arrays by lists and scalars, with time on the first axis. Weights become None."""
    if isinstance(value, str | int | float):
        return value
    if id(value) not in converted:
        result: Any = None
        if isinstance(value, dict):
            result = {key: _to_builtin(item, converted) for key, item in value.items()}
        elif isinstance(value, list) or (isinstance(value, range) and len(value) < _MAX_ROWS):
            result = [_to_builtin(item, converted) for item in value]
        elif hasattr(value, "detach"):
            result = _to_builtin(value.double().numpy(), {})
        elif isinstance(value, np.ndarray) and value.size < _MAX_ROWS:
            array = value.squeeze()
            if array.dtype.names:
                result = {name: array[name].tolist() for name in array.dtype.names}
            elif array.ndim < 2:
                result = array.tolist()
            elif array.ndim == 2 and min(array.shape) <= _MAX_UNNAMED_COLUMNS:
                result = (array.T if array.shape[1] > _MAX_UNNAMED_COLUMNS else array).tolist()
        converted[id(value)] = result
    return converted[id(value)]


def iter_row_frames(rows: Iterable[Row]) -> Iterator[pd.DataFrame]:
    """Yield `rows` in batches, indexed by record number."""
    first_record = 1
    for batch in itertools.batched(rows, _BATCH_ROWS):
        if first_record > _MAX_ROWS:
            raise InputError(f"there are over {_MAX_ROWS:,} records; save the curve alone")
        yield pd.DataFrame(list(batch), pd.RangeIndex(first_record, first_record + len(batch)))
        first_record += len(batch)


def _iter_rows(value: Any, section: str) -> Iterator[Row]:
    """Yield the rows in `value`. Their column "section" tells splits or runs apart."""
    if isinstance(value, dict) and _is_numbered(value):
        value = [{"key": key} | item for key, item in value.items() if isinstance(item, dict)]
    if isinstance(value, list):
        yield from _iter_list_rows(value, section)
    elif isinstance(value, dict):
        yield from _iter_object_rows(value, section, section)


def _is_numbered(entries: dict[str, Any]) -> bool:
    return all(map(str.isdecimal, entries))


def _iter_list_rows(items: Iterable[Any], section: str) -> Iterator[Row]:
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            cells = item if isinstance(item, list) else [item]
            if len(cells) == 3 and isinstance(cells[0], int | float) and cells[0] > _MIN_TIMESTAMP:
                yield {"Step": cells[1], "Value": cells[2]}
            elif not section:
                yield _number_cells("", cells)
        elif not _NESTED_TYPES.isdisjoint(map(type, item.values())):
            yield from _iter_object_rows(item, section, f"{section}{index}/")
        else:
            yield {"section": section} | item if section else item


def _number_cells(prefix: str, cells: list[Any]) -> Row:
    numbered = enumerate(cells[:_MAX_UNNAMED_COLUMNS], 1)
    return {f"{prefix}{number}": cell for number, cell in numbered if _is_scalar(cell)}


def _is_scalar(value: Any) -> bool:
    return type(value) not in _NESTED_TYPES


def _iter_object_rows(value: Row, section: str, inner_section: str) -> Iterator[Row]:
    """Yield an object's scalars as one row, and its lists of equal length side by side."""
    entries = dict(_flatten_object(value))
    yield {"section": section} | {key: item for key, item in entries.items() if _is_scalar(item)}
    tables: dict[Any, dict[str, Iterable[Any]]] = defaultdict(dict)
    for key, items in entries.items():
        if _is_scalar(items):
            continue
        values = list(items.values()) if isinstance(items, dict) else items
        item_types = set(map(type, values))
        if dict in item_types:
            yield from _iter_rows(items, inner_section + key.replace(".", "/"))
        elif list not in item_types and isinstance(items, dict):  # as pandas writes a column
            tables[tuple(items)] |= {"key": items.keys(), key: values}
        elif list not in item_types:
            tables[len(values)][key] = values
        elif all(map(_is_step_pair, values)):
            yield from ({"section": inner_section, "step": step, key: v} for step, v in values)
        elif item_types == {list} and len(set(map(len, values))) == 1:
            columns = (
                zip(*values, strict=True) if len(values[0]) <= _MAX_UNNAMED_COLUMNS else values
            )
            for name, column in _number_cells(f"{key}.column", list(map(tuple, columns))).items():
                if all(map(_is_scalar, column)):
                    tables[len(column)][name] = column
    for table in tables.values():
        for row in zip(*table.values(), strict=True):
            yield {"section": inner_section} | dict(zip(table, row, strict=True))


def _is_step_pair(item: Any) -> bool:
    is_pair = isinstance(item, list) and len(item) == 2 and all(map(_is_scalar, item))
    return is_pair and isinstance(item[0], int | float) and item[0] % 1 == 0


def _flatten_object(entries: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if isinstance(value, dict) and not _is_numbered(value):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
