"""A group's classes and characters as text for a terminal and as JSON."""

from collections import Counter
from typing import Any

import numpy as np

from flowsim.groups.structure import compute_element_orders, find_conjugacy_representatives
from flowsim.support.tables import align_columns

LINE_WIDTH = 100
MAX_PANELS = 3  # of a character table that is wider than a line
MAX_ROWS = 60  # about one screen
MAX_LISTED_ORDER = 720  # S6, whose table is already megabytes of JSON
_TYPE_NAMES = {1: "real", 0: "complex", -1: "quaternionic"}


def summarise_group(group: Any) -> dict[str, Any]:
    """Return the attributes of `group` as JSON values. The O(n²) ones are None for a large n."""
    array_names = ("dimensions", "ranks", "frobenius_schur", "faithful")
    is_listed = group.order <= MAX_LISTED_ORDER
    return {
        **{name: getattr(group, name) for name in ("name", "order", "identity", "class_names")},
        **{name: getattr(group, name).tolist() for name in array_names},
        "element_orders": compute_element_orders(group.table).tolist(),
        "characters": (group.characters.round(10) + 0.0).tolist() if is_listed else None,
        "table": group.table.tolist() if is_listed else None,
    }


def describe_group(group: Any) -> str:
    """Return a heading, a line per class and the character table of `group`, truncated if large."""
    class_count = len(group.class_names)
    row_count = class_count if class_count <= MAX_ROWS else MAX_ROWS // 4
    type_names = [_TYPE_NAMES[indicator] for indicator in group.frobenius_schur]
    columns = [
        ["class", *group.class_names[:row_count]],
        ["dimension", *map(str, group.dimensions[:row_count])],
        ["rank", *map(str, group.ranks[:row_count])],
        ["type", *type_names[:row_count]],
        ["faithful", *("yes" if faithful else "no" for faithful in group.faithful[:row_count])],
    ]
    noun = "class" if class_count == 1 else "classes"
    lines = [f"{group.name}: order {group.order}, {class_count} nontrivial {noun}", ""]
    lines += align_columns(columns)
    if row_count < class_count:
        omitted_counts = Counter(
            zip(type_names[row_count:], group.dimensions[row_count:], strict=True)
        )
        omitted_text = ", ".join(
            f"{n} {type_name} of dimension {d}" for (type_name, d), n in omitted_counts.items()
        )
        lines.append(f"... and up to {group.class_names[-1]}: {omitted_text}")
    return "\n".join([*lines, "", *_format_character_table(group, row_count)])


def _format_character_table(group: Any, row_count: int) -> list[str]:
    """Return the lines of the first `row_count` characters, in panels that fit `LINE_WIDTH`."""
    representatives, sizes = np.unique(
        find_conjugacy_representatives(group.table), return_counts=True
    )
    orders = compute_element_orders(group.table)[representatives]
    names = ["element", "order", "size", *group.class_names[:row_count]]
    is_complete = row_count == len(group.class_names)
    panels = [[names]]
    for index in np.lexsort((sizes, orders)):
        values = np.round(group.characters[:row_count, representatives[index]], 3) + 0.0
        column = [
            f"{value:g}" for value in (representatives[index], orders[index], sizes[index], *values)
        ]
        if len(align_columns([*panels[-1], column])[0]) > LINE_WIDTH:
            if len(panels) == (MAX_PANELS if is_complete else 1):
                is_complete = False
                break
            panels.append([names])
        panels[-1].append(column)

    lines = ["Characters by conjugacy class (a complex class shows the sum of its pair)"]
    for panel in panels:
        lines += ["", *align_columns(panel)]
    if not is_complete:
        column_count = sum(len(panel) - 1 for panel in panels)
        lines.append(
            f"... {column_count} of {len(representatives)} conjugacy classes shown; "
            "flowsim.group(...).characters has every value"
        )
    return lines
