"""Parsing the setting `observe`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from flowsim.support.options import make_name_parser
from flowsim.support.registry import OBSERVABLES
from flowsim.support.user_values import UserValue, get_qualified_name, to_list


def parse_observers(value: Any) -> UserValue | None:
    """Parse `value`: a list of registered names or of functions, or a mapping from names to those.

    The result's `value` maps each name to a function of (weights, group).
    """
    if isinstance(value, UserValue):
        return value
    labels = []
    functions = {}
    try:
        for name, observer in _to_mapping(value).items():
            if not (isinstance(name, str) and name):
                raise ValueError
            if callable(observer):
                functions[name] = partial(_call_without_group, observer)
                labels.append(f"{quote(name)}={get_qualified_name(observer)}")
            else:
                key = make_name_parser(OBSERVABLES)(observer)
                functions[name] = OBSERVABLES[key]
                labels.append(key if name == key else f"{quote(name)}={key}")
    except ValueError:
        names = ", ".join(OBSERVABLES)
        raise ValueError(f"a list from {names}, or in Python a dict of functions by name") from None
    return UserValue(",".join(labels), functions) if labels else None


def restore_observers(text: str) -> UserValue:
    """Return the observers that a file lists in `text`. Only the registered ones get a function."""
    labels = (label.rpartition("=") for label in text.split(","))
    keys = {unquote(name or key): key for name, _, key in labels if key in OBSERVABLES}
    return UserValue(text, {name: OBSERVABLES[key] for name, key in keys.items()})


def _to_mapping(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    items = to_list(value)
    by_name = {getattr(item, "__name__", str(item).strip().lower()): item for item in items}
    if any(callable(item) and item not in by_name.values() for item in items):
        raise ValueError  # two functions have the same name
    return by_name


def _call_without_group(function: Callable[[Any], Any], weights: Any, group: Any) -> Any:
    return function(weights)
