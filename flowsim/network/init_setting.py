"""The setting `init`: read the given weights, then check them together with the other settings."""

import re
from collections.abc import Mapping
from typing import Any

from flowsim.network.array_settings import get_label, parse_counts
from flowsim.network.settings import Settings
from flowsim.network.weights import open_weights, read_network
from flowsim.runs.record import Record
from flowsim.support.errors import InputError
from flowsim.support.user_values import UserValue


def create_settings(values: Mapping[str, Any]) -> Settings:
    """Return the settings for the user's `values`, with the weights of `init` read into them."""
    if not isinstance(values.get("init"), UserValue | None):
        values = _resolve_init(dict(values))
    return Settings.from_dict(values)


def _resolve_init(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with the width and the group of `init`, and without τ.

    A checkpoint's activation, architecture and output scale apply unless `values` has its own.
    `init` then holds the weights, and the pairs that they were trained on if that is known.
    """
    init = values["init"]
    if isinstance(init, str) and re.search(r" #[0-9a-f]{12}$", init):
        raise InputError(
            f"{init} is only the label of a run's initial weights; give init its `initial_weights`"
        )
    for name in ("tau", "tau_out"):
        if values.get(name) is not None:
            raise InputError(
                f"{name} has no meaning with init, which gives the weights; leave it out"
            )
    source = open_weights(init)
    network = read_network(source, values.get("group"), init, values)
    train_pairs = source.arrays.get("train_pairs") if isinstance(source, Record) else None
    given = UserValue.from_arrays(get_label(init, "weights"), network.weights, train_pairs)
    given.entries = network.entries
    counts = values.get("counts")
    if counts is None and isinstance(source, Record):
        counts = source.arrays.get("counts")
    counts = counts if counts is None or isinstance(counts, UserValue) else parse_counts(counts)
    width = int(counts.value[0].sum()) if counts else network.weights.shape[1]
    resolved = {"group": network.group, "tau": None, "init": given, "counts": counts}
    return {"width": width} | network.settings | values | resolved
