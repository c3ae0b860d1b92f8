"""Helpers for declaring an experiment's settings. Importing this module does not load numpy."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from flowsim.support.options import Options


def parse_group(value: Any) -> Any:
    """Return the `Group` for `value`, which is anything that `flowsim.group` accepts."""
    from flowsim.groups import group  # imported lazily, so that --help does not load numpy

    return group(value)


def expose_settings[F: Callable[..., Any]](
    settings_type: type[Options], without: str = ""
) -> Callable[[F], F]:
    """Return a decorator that lists the fields of `settings_type` in a function's signature.

    They replace `**settings`, for `help` and for completion. The field `without` is omitted.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named_parameters, _ = signature.parameters.values()
        setting_parameters = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for field in fields(settings_type)
            if field.name not in (*signature.parameters, without)
        ]
        parameters = [*named_parameters, *setting_parameters]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate
