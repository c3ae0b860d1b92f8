"""Read the weights that a user gives: from a run, or through the importers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.groups import Group
from flowsim.importers.checkpoint_files import detect_format, load_checkpoint
from flowsim.importers.networks import ImportedNetwork, import_network, resolve_group
from flowsim.network.run import Run
from flowsim.runs.record import Record
from flowsim.storage.errors import WrongKind
from flowsim.support.errors import InputError

_NO_WEIGHTS = "this run holds no weights u, v, w of the two-layer network"


def open_weights(source: Any) -> Any:
    """Return the run or the checkpoint at the path `source`. Any other value passes through."""
    if not isinstance(source, str | os.PathLike):
        return source
    if detect_format(Path(source)) == "hdf5":
        try:
            return Run.load(Path(source))
        except WrongKind:
            raise InputError(f"{source}: {_NO_WEIGHTS}") from None
    return load_checkpoint(Path(source))


def read_weights(source: Any, group: Any = None) -> tuple[np.ndarray, Group]:
    """Return the weights (3, width, order) in `source`, and their group; see `read_network`."""
    network = read_network(open_weights(source), group, source, {})
    return network.weights, network.group


def read_network(
    source: Any,
    group: Any,
    origin: Any,
    overrides: Mapping[str, Any],
    snapshot: str | int | None = None,
) -> ImportedNetwork:
    """Import `source`, which `open_weights` returned for `origin`. A run gives its last weights.

    `group`, `overrides` and `snapshot` are as for `import_network`.
    """
    path = Path(origin) if isinstance(origin, str | os.PathLike) else None
    try:
        if isinstance(source, Record):
            if source.KIND != "network" or "weights" not in source.arrays:
                raise InputError(_NO_WEIGHTS)
            group = resolve_group(source.settings.group, group)
            source = source.arrays["weights"][-1 if snapshot is None else slice(None)]
        return import_network(source, group, overrides, snapshot, path.name if path else "table")
    except InputError as error:
        raise InputError(f"{origin if path else 'the weights'}: {error}") from None
