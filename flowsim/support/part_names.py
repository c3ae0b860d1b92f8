"""Names of parts with parameters of their own, such as "smoothed(epsilon=0.2)".

The parameters are those of the part's constructor that have a number as their default. The name
holds them, so they reach run files, identities, study files and the command line with no more code.
"""

import inspect
import re
from typing import Any

from flowsim.support.errors import InputError

_NAME = re.compile(r"\s*([^()]*?)\s*(?:\(([^()]*)\)\s*)?")


def split_part_name(name: str) -> tuple[str, str]:
    """Return the registered name in `name`, and the text between its parentheses."""
    match = _NAME.fullmatch(name)
    return (match[1], match[2] or "") if match else (name, "")


def parse_parameters(part_type: Any, name: str) -> dict[str, float]:
    """Return the non-default parameters that `name` gives to `part_type`."""
    base_name, text = split_part_name(name)
    if not text.strip():
        return {}
    defaults = {
        key: parameter.default
        for key, parameter in inspect.signature(part_type).parameters.items()
        if type(parameter.default) in (int, float) and key not in part_type.SETTINGS
    }
    parameters = {}
    for assignment in text.split(","):
        key, _, value = map(str.strip, assignment.partition("="))
        if key not in defaults or key in parameters:
            expected = (
                f"each of {', '.join(defaults)} at most once" if defaults else "no parameters"
            )
            raise InputError(f"{base_name} takes {expected}, but {name!r} has {key!r}")
        try:
            number = float(value)
            parameters[key] = int(number) if number == int(number) else number
        except (ValueError, OverflowError):
            raise InputError(f"{key} in {name!r} must be a finite number, not {value!r}") from None
    return {key: value for key, value in sorted(parameters.items()) if value != defaults[key]}


def format_part_name(base_name: str, parameters: dict[str, float]) -> str:
    """Return the canonical name of the part `base_name` with `parameters`."""
    text = ", ".join(f"{key}={value!r}" for key, value in parameters.items())
    return f"{base_name}({text})" if text else base_name
