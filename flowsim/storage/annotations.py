"""Annotations: the attributes, datasets and groups that a user added to a run file.

HDF5 copies a dataset between files, but not the targets of its references. Attributes and
references are therefore copied here, after all objects exist.
"""

import io
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5g, h5o, h5r, h5t

from flowsim.storage import layout

# Holds, as empty groups, the user's attributes of the arrays that a checkpoint does not have.
_DETACHED = "detached_attributes"
_SCALE_REFERENCES = ("DIMENSION_LIST", "REFERENCE_LIST")  # maintained by attach_scale

type Node = h5py.Group | h5py.Dataset


class Annotations(NamedTuple):
    image: bytes  # the whole file that holds them
    links: list[str]  # the paths of the user's datasets, groups and links
    attributes: dict[str, list[str]]  # the user's attribute names, by the path of flowsim's object


def find_annotations(
    file: h5py.File, own_paths: Collection[str], own_attributes: Collection[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Return the `links` and `attributes` of `Annotations`.

    `own_paths` are the objects that flowsim wrote, and `own_attributes` those of the root group.
    """
    links = []
    attributes = {"/": [name for name in file.attrs if name not in own_attributes]}
    groups = [("", h5o.open(file.id, b"/"))]
    for prefix, group in groups:  # grows during the loop
        members: list[bytes] = []
        group.links.iterate(members.append)
        for member in members:
            path = prefix + member.decode()
            if path not in own_paths and path.partition("/")[0] != _DETACHED:
                links.append(path)
                continue
            node = h5o.open(group, member)
            if isinstance(node, h5g.GroupID):
                groups.append((f"{path}/", node))
            names: list[bytes] = []
            h5a.iterate(node, names.append)
            attributes[path] = [n.decode() for n in names if n not in layout.ARRAY_ATTRIBUTES]
    return links, {path: names for path, names in attributes.items() if names}


def copy_annotations(annotations: Annotations, target: h5py.File) -> None:
    """Add `annotations` to `target`, which holds a complete run."""
    with h5py.File(io.BytesIO(annotations.image), "r") as source:
        copier = _Copier(source, target)
        copies = [pair for path in annotations.links for pair in copier.copy_link(path)]
        for path, names in annotations.attributes.items():
            copier.copy_attributes(source[path], _require_owner(target, path), names)
        for original, copy in copies:
            copier.complete_copy(original, copy)
        for original, copy in copies:
            if "DIMENSION_LIST" in original.attrs:
                copier.attach_scales(original, copy)


def _require_owner(target: h5py.File, path: str) -> Node:
    """Return the object that takes the attributes of flowsim's object at `path`."""
    name = path.removeprefix(f"{_DETACHED}/")
    own_path = name if name == "/" else name.replace(":", "/")
    if own_path in target:
        return target[own_path]
    return target.require_group(f"{_DETACHED}/{name.replace('/', ':')}")


class _Copier:
    def __init__(self, source: h5py.File, target: h5py.File) -> None:
        self._source = source
        self._target = target
        self._copies: dict[Node, Node] = {}

    def copy_link(self, path: str) -> Iterator[tuple[Node, Node]]:
        """Copy the object at `path` without attributes. Yield (original, copy) for its tree."""
        new_path = path
        while self._target.get(new_path, getlink=True) is not None:  # the run now needs this name
            new_path += "_user"
        link = self._source.get(path, getlink=True)
        if not isinstance(link, h5py.HardLink):
            self._target[new_path] = link
            return
        original = self._source[path]
        self._source.copy(original, self._target, new_path, without_attrs=True)
        members: list[str] = []
        if isinstance(original, h5py.Group):
            original.visit(members.append)
        for suffix in ["", *(f"/{member}" for member in members)]:
            node = self._source[path + suffix]
            self._copies[node] = self._target[new_path + suffix]
            yield node, self._copies[node]

    def complete_copy(self, original: Node, copy: Node) -> None:
        """Give `copy` the attributes of `original`, and references that are valid in its file."""
        names = [name for name in original.attrs if name not in _SCALE_REFERENCES]
        self.copy_attributes(original, copy, names)
        if isinstance(original, h5py.Dataset) and original.size and _has_references(original.id):
            copy[...] = self._translate_references(original[...])

    def copy_attributes(self, original: Node, copy: Node, names: Collection[str]) -> None:
        """Keep each attribute's exact HDF5 type, such as the padding of a string."""
        for name in names:
            old = original.attrs.get_id(name)
            new = h5a.create(copy.id, old.name, old.get_type().copy(), old.get_space())
            if old.shape is None:  # an empty attribute
                continue
            values = np.zeros(old.shape, old.dtype)
            memory_type = h5t.py_create(old.dtype) if old.dtype.hasobject else old.get_type()
            old.read(values, memory_type)
            if _has_references(old):
                values = self._translate_references(values)
            new.write(values, memory_type)

    def attach_scales(self, original: h5py.Dataset, copy: h5py.Dataset) -> None:
        """Attach the same scales. One that has changed its length N is kept as `NAME_N`."""
        for old_dimension, new_dimension in zip(original.dims, copy.dims, strict=True):
            for old_scale in old_dimension.values():
                scale = self._find_counterpart(old_scale)
                if scale is None or scale.shape != old_scale.shape:
                    name = f"{old_scale.name[1:]}_{len(old_scale)}"
                    if name not in self._target:
                        self._source.copy(old_scale, self._target, name, without_attrs=True)
                        self._target[name].make_scale(name)
                    scale = self._target[name]
                new_dimension.attach_scale(scale)

    def _find_counterpart(self, original: Node) -> Any:
        if original in self._copies:
            return self._copies[original]
        return self._target.get(original.name) if original.name else None

    def _translate_references(self, values: Any) -> Any:
        if isinstance(values, h5py.Reference):
            counterpart = self._find_counterpart(self._source[values]) if values else None
            if counterpart is None:
                return type(values)()
            if isinstance(values, h5py.RegionReference):
                region = h5r.get_region(values, self._source.id)
                return h5r.create(counterpart.id, b".", h5r.DATASET_REGION, region)
            return counterpart.ref
        if isinstance(values, np.ndarray) and values.dtype.hasobject:
            for key in values.dtype.names or np.ndindex(values.shape):
                values[key] = self._translate_references(values[key])
        return values


def _has_references(identifier: Any) -> bool:
    return identifier.get_type().detect_class(h5t.REFERENCE)
