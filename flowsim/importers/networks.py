"""Import a two-layer network from an array or a checkpoint, and check it against its group."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowsim import groups
from flowsim.groups import Group
from flowsim.groups.group_names import parse_group_name
from flowsim.groups.structure import compute_element_orders
from flowsim.groups.tables import parse_table_array
from flowsim.importers.entries import flatten_checkpoint, is_container, to_real_array
from flowsim.importers.layouts import extract_weights
from flowsim.importers.model_settings import read_model_settings
from flowsim.importers.snapshots import select_snapshot
from flowsim.support.errors import InputError

MAX_WEIGHT = 1e45  # ‖f‖² is of degree six in the weights, and has to fit a float


@dataclass(frozen=True)
class ImportedNetwork:
    """Weights from any source, and what the source says about them.

    Attributes:
        weights: u, v and w in float64, of shape (3, width, order).
        group: The group whose element order they follow.
        entries: The keys that hold the weights, from input to output.
        settings: The settings that the source states and the caller has not overridden.
        notes: Sentences for the user on the snapshot and the settings that were read.
    """

    weights: np.ndarray
    group: Group
    entries: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def import_network(
    source: Any,
    group: Any,
    overrides: Mapping[str, Any],
    snapshot: str | int | None = None,
    table_name: str = "table",
) -> ImportedNetwork:
    """Import `source`, which is an array (3, width, order) or a checkpoint's contents.

    A `table` in the source fixes the element order, and its group is called `table_name`. `group`
    can then be None, or that group's name. `overrides` are the settings that the caller gives.
    `snapshot` is as for `select_snapshot`.
    """
    if not is_container(source):
        array = to_real_array(source, "the array")
        if array.ndim != 4 and snapshot is None:
            group = resolve_group(None, group)
            return ImportedNetwork(_validate_weights(array, group), group)
        source = {"weights": array}
    checkpoint = flatten_checkpoint(source)
    notes = select_snapshot(checkpoint, snapshot)
    included_group = None
    if key := checkpoint.find_key("table"):
        table = parse_table_array(to_real_array(checkpoint.values[key], key), "the included table")
        included_group = Group.from_table(table_name, *table)
    group = resolve_group(included_group, group)
    weights, keys = extract_weights(checkpoint, group.order)
    settings, setting_notes = read_model_settings(checkpoint, overrides)
    weights = _validate_weights(weights, group)
    return ImportedNetwork(weights, group, keys, settings, notes + setting_notes)


def resolve_group(included: Group | None, requested: Any) -> Group:
    """Reconcile the group `included` in a source with the one `requested`. Either can be None.

    The included table wins over a name, which says nothing about the order of the elements.
    """
    if requested is None:
        if included is None:
            raise InputError("no multiplication table is included; give the group")
        return included
    group = groups.group(requested)
    if included is None or np.array_equal(included.table, group.table):
        return group
    if _compute_invariants(included) != _compute_invariants(group):
        raise InputError(
            f"the included table, of order {included.order}, is another group than {group.name}; "
            "leave the group out"
        )
    if not (isinstance(requested, str) and parse_group_name(requested.strip())):
        raise InputError(
            f"the included table differs from that of the given group ({group.name}), so the "
            "element order is ambiguous; leave the group out to use the included table"
        )
    return included


def _compute_invariants(group: Group) -> tuple[list[int], list[int]]:
    return sorted(compute_element_orders(group.table)), sorted(group.ranks)


def _validate_weights(weights: np.ndarray, group: Group) -> np.ndarray:
    shape = weights.shape
    if len(shape) != 3 or shape[0] != 3 or shape[2] != group.order or not shape[1]:
        is_transposed = len(shape) == 3 and shape[:2] == (3, group.order)
        raise InputError(
            f"the shape is {shape}, and {group.name} needs (3, width, {group.order}); "
            + ("transpose u, v and w" if is_transposed else "check the weights and the group")
        )
    weights = np.array(weights, dtype=np.float64, order="C")
    if not (is_valid := np.abs(weights) <= MAX_WEIGHT).all():
        vector, neuron, element = np.argwhere(~is_valid)[0]
        raise InputError(
            f"{'uvw'[vector]}[{neuron}, {element}] is {weights[vector, neuron, element]}; "
            f"weights must be finite and at most {MAX_WEIGHT:g} in size"
        )
    return weights
