"""Resolving the groups and file paths that a study names."""

import dataclasses
from os.path import isfile
from pathlib import Path
from typing import Any

from flowsim.groups import Group, group
from flowsim.groups.group_names import parse_group_name
from flowsim.runs.identity import hash_table


class InputResolver:
    """Keeps group names and tables one-to-one, so that a report can identify a group by name."""

    def __init__(self, base_directory: Path) -> None:
        self._base_directory = base_directory
        self._groups_by_digest: dict[str, Group] = {}

    def resolve_path(self, name: str) -> Path:
        """Return the path `name`, taken relative to the base directory."""
        return self._base_directory / Path(name.strip()).expanduser()

    def resolve_group(self, spec: Any) -> Group:
        """Return the group of `spec`. If its name is taken by another table, it gets a suffix."""
        if isinstance(spec, str) and not parse_group_name(spec.strip()):
            path = self.resolve_path(spec)
            # Unlike Path.is_file, this accepts a list of generators that is too long for a path.
            if isfile(path) or "." in spec or "/" in spec:  # noqa: PTH113
                spec = path
        resolved = group(spec)
        digest = hash_table(resolved)
        if digest not in self._groups_by_digest:
            if any(known.name == resolved.name for known in self._groups_by_digest.values()):
                resolved = dataclasses.replace(resolved, name=f"{resolved.name} ({digest[:6]})")
            self._groups_by_digest[digest] = resolved
        return self._groups_by_digest[digest]
