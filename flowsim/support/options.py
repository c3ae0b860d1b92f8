"""Declare a setting once, for the Python API, the command line, study files and run files."""

import dataclasses
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, ClassVar, Self

from flowsim.support.errors import InputError

Parser = Callable[[Any], Any]  # takes a value or its text; ValueError says what was expected


def declare_option(default: Any, parse: Parser, help: str) -> Any:
    """Return a field of `Options` with its `default`, its `parse` function and its `help` text.

    A default of None makes the setting optional.
    """
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


def parse_setting(name: str, value: Any, parse: Parser) -> Any:
    """Return `parse(value)`, or raise `InputError` with `name`, `value` and the valid values."""
    try:
        return parse(value)
    except InputError:
        raise
    except ValueError as error:
        is_huge = isinstance(value, int) and abs(value) > 10**30  # Python may refuse to format it
        value_text = f"{Decimal(value):.3e}" if is_huge else repr(value)
        raise InputError(f"{name} must be {error}, not {value_text}") from None


def require_known_keys(keys: Iterable[str], known_keys: Iterable[str]) -> None:
    """Raise `InputError` if any of `keys` is not in `known_keys`, and suggest the closest."""
    names = sorted(known_keys)
    for key in keys:
        if key not in names:
            close_matches = difflib.get_close_matches(key.lower(), names, n=1)
            remedy = (
                f"did you mean {close_matches[0]!r}?"
                if close_matches
                else f"choose from {', '.join(names)}"
            )
            raise InputError(f"unknown setting {key!r}; {remedy}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings that are parsed and validated on construction."""

    VERSION_1: ClassVar[tuple[str, ...]] = ()  # those that files of format version 1 have

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                self._set(field.name, parse_setting(field.name, value, field.metadata["parse"]))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the names of all settings."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of each setting, by name."""
        return {field.name: field.default for field in dataclasses.fields(cls)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build the settings from `values`, and reject unknown keys."""
        require_known_keys(values, cls.get_names())
        return cls(**values)

    def get_user_function_names(self) -> list[str]:
        """Return the names of the settings that hold user-defined functions."""
        return []

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values. An object such as a group is replaced by its name."""
        values = {name: getattr(self, name) for name in self.get_names()}
        return {
            name: str(value) if isinstance(value, str) else getattr(value, "name", value)
            for name, value in values.items()
        }

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, and reject unknown keys."""
        require_known_keys(changes, self.get_names())
        return dataclasses.replace(self, **changes)


def make_integer_parser(low: int, high: int = 2**63 - 1) -> Parser:
    """Return a parser of integers from `low` to `high`, inclusive."""
    expected = f"an integer from {low} " + ("up" if high == 2**63 - 1 else f"to {high:,}")

    def parse(value: Any) -> int:
        try:
            number = Decimal(str(value))
            if low <= number <= high and number == int(number):
                return int(number)
        except (ArithmeticError, ValueError):
            pass
        raise ValueError(expected)

    return parse


def make_real_parser(low: float, high: float = math.inf, ends: str = "[]") -> Parser:
    """Return a parser of finite numbers from `low` to `high`.

    `ends` says whether the interval is closed "[]", open "()" or half-open.
    """
    expected = f"a number {'of at least' if ends[0] == '[' else 'above'} {low:g}"
    if high < math.inf:
        expected += f" and {'at most' if ends[1] == ']' else 'below'} {high:g}"

    def parse(value: Any) -> float:
        try:
            number = float(str(value))
        except ValueError:
            raise ValueError(expected) from None
        is_on_open_end = (number == low and ends[0] == "(") or (number == high and ends[1] == ")")
        if not (math.isfinite(number) and low <= number <= high) or is_on_open_end:
            raise ValueError(expected)
        return number

    return parse


def make_choice_parser(*names: str) -> Parser:
    """Return a parser that accepts one of `names`, in any case."""
    return make_name_parser(names)


def make_name_parser(names: Iterable[str]) -> Parser:
    """Return a parser that accepts one of `names`, which may grow later, as a registry does."""

    def parse(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in list(names):
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return parse


def parse_device(value: Any) -> str:
    """Return `value` as the canonical name of a device."""
    name = str(value).strip().lower()
    if not re.fullmatch(r"cpu(:0)?|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError("cpu, cuda or a numbered GPU such as cuda:1")
    return name


# The parsers and defaults of δ (purity) and ε (the key set).
parse_purity_threshold = make_real_parser(0, 0.5, "()")
parse_key_threshold = make_real_parser(0, 1, "(]")
DEFAULT_DELTA = 0.05
DEFAULT_EPSILON = 0.005
