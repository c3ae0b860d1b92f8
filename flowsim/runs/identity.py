"""Deciding whether a stored run is the requested one, and whether it needs more work."""

import hashlib
import json
import math
from functools import lru_cache
from typing import Any

from flowsim.groups import Group
from flowsim.runs.record import Record
from flowsim.support.options import Options

# Settings that do not affect the trajectory, up to rounding.
RESOURCE_SETTINGS = ("device", "threads", "max_evaluations", "max_seconds")
CRASHED = "crashed"  # a key in `statistics`: the run failed by an exception or a worker's crash


def compute_identity(settings: Options) -> str:
    """Return a digest of the `settings` that affect the trajectory, except the seed.

    A group enters as its table. A setting that was added after format version 1 enters only if it
    differs from its default. Adding one therefore preserves the identity of every stored run,
    provided that its default reproduces the earlier behaviour.
    """
    values = {
        name: hash_table(value) if isinstance(value, Group) else getattr(value, "key", value)
        for name, value in vars(settings).items()
        if name not in ("seed", *RESOURCE_SETTINGS)
        and (name in settings.VERSION_1 or value != getattr(type(settings), name))
    }
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


@lru_cache(maxsize=1)  # consecutive cells of a grid usually have the same group
def hash_table(group: Group) -> str:
    """Return the SHA-256 digest of the multiplication table of `group`."""
    return hashlib.sha256(group.table.astype("<i8").tobytes()).hexdigest()


def matches_identity(run: Record, key: str, seed: int) -> bool:
    """Return whether `run` is the unedited run of the settings with digest `key`, and of `seed`."""
    is_edited = "edit_log_time" in run.arrays
    return compute_identity(run.settings) == key and run.settings.seed == seed and not is_edited


def needs_work(run: Record, settings: Any) -> bool:
    """Return whether the stored `run` continues when requested with the budgets of `settings`."""
    is_budget_raised = any(map(float.__gt__, _get_budgets(settings), _get_budgets(run.settings)))
    return (
        run.status == "unfinished"
        or CRASHED in run.statistics
        or (run.status == "budget" and is_budget_raised)
    )


def _get_budgets(settings: Any) -> tuple[float, float]:
    evaluations = getattr(settings, "evaluation_budget", math.inf)
    return float(evaluations), float(settings.max_seconds or math.inf)
