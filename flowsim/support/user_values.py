"""Settings whose value is a user's function or array. A file stores only a name for each."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from flowsim.support.options import Parser, make_name_parser
from flowsim.support.part_names import format_part_name, parse_parameters, split_part_name
from flowsim.support.registry import Registry


class UserValue(str):
    """The stored name of a setting's `value`, which is None if the name was read from a file."""

    value: Any
    entries: Sequence[str] = ()  # the keys of the weights in an imported checkpoint

    def __new__(cls, name: str, value: Any = None) -> Self:
        instance = super().__new__(cls, name)
        instance.value = value
        return instance

    @classmethod
    def from_arrays(cls, label: str, *arrays: Any) -> Self:
        """Name `arrays` by `label` and a hash, so that identities survive renaming their file."""
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(b"" if array is None else repr(array.shape).encode() + array.tobytes())
        return cls(f"{label} #{digest.hexdigest()[:12]}", arrays)

    @property
    def key(self) -> str:
        """The part of the name that enters a run's identity."""
        return self.rpartition(" #")[2]


def get_qualified_name(function: Callable[..., Any]) -> str:
    """Return module.name for `function`. The dot distinguishes it from any name in a registry."""
    named: Any = function if hasattr(function, "__name__") else type(function)
    return f"{getattr(named, '__module__', None) or 'user'}.{named.__name__}"


def make_component_parser(registry: Registry) -> Parser:
    """Return the parser of a function, or of a name in `registry` with any parameters."""

    def parse_component(value: Any) -> str:
        if isinstance(value, UserValue):
            return value
        if callable(value):
            return UserValue(get_qualified_name(value), value)
        base_name = make_name_parser(registry)(split_part_name(str(value))[0])
        if "(" not in str(value):
            return base_name
        return format_part_name(base_name, parse_parameters(registry[base_name], str(value)))

    return parse_component


def to_list(value: Any) -> list[Any]:
    """Return the items of `value`: an iterable, comma-separated text or a single item."""
    if isinstance(value, str):
        return [item for item in value.split(",") if item.strip()]
    is_iterable = isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
    return list(value) if is_iterable else [value]
