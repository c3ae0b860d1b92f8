"""The command that continues a run after an interruption or a failed save."""

import os
import shlex
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any


def advise_resume(path: Path, changes: Mapping[str, Any]) -> str:
    """Return advice on how to resume `path` with `changes`, which the file does not hold."""
    arguments = ["flowsim", "resume", str(path)]
    for name, value in changes.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str | Real | os.PathLike) for item in items):
            names = ", ".join(changes)
            return f"`flowsim.resume({str(path)!r}, ...)` with the same {names} continues"
        arguments += [f"--{name.replace('_', '-')}", ",".join(map(str, items))]
    return f"`{shlex.join(arguments)}` continues"


def advise_continuation(paths: Sequence[Path], settings: Any) -> str:
    """Return advice on how to continue the runs at `paths`, which were saved with `settings`.

    A resume inherits neither the device nor the user's functions.
    """
    if len(paths) > 1:
        return "the same ensemble continues from here, unless it is told to overwrite"
    changes = {name: getattr(settings, name).value for name in settings.get_user_function_names()}
    if settings.device != "cpu":
        changes["device"] = settings.device
    return advise_resume(paths[0], changes)
