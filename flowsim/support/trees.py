"""Row operations on trees of arrays.

A *tree* is a `NamedTuple` or a dictionary whose values are arrays, further trees, or static values
such as None. The first axis of every array is the batch, and one index of it is a *row*. Host and
device arrays may be mixed. No function here modifies its arguments.

A missing subtree (None, or an absent key) is equivalent to one filled with zeros, and so is the
missing end of an axis. Optional states are defined so that zeros mean "not present".
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flowsim.support.arrays import Array, copy_array, namespace, to_device_of


def map_arrays[T](function: Callable[[Array], Array], tree: T) -> T:
    """Return `tree` with `function` applied to each of its arrays."""
    node: Any = tree
    if isinstance(node, tuple):
        return node._make([map_arrays(function, child) for child in node])  # type: ignore[attr-defined]
    if isinstance(node, dict):
        return {name: map_arrays(function, child) for name, child in node.items()}  # type: ignore[return-value]
    return function(node) if hasattr(node, "shape") else node


def take_rows[T](tree: T, rows: np.ndarray) -> T:
    """Return a copy of the given `rows` (integer indices or a boolean mask) of `tree`."""
    return _take_rows(tree, rows.nonzero()[0] if rows.dtype == bool else rows)


def _take_rows(node: Any, index: np.ndarray) -> Any:
    node_type = type(node)
    if node_type is np.ndarray:
        return node[index]
    if isinstance(node, tuple):
        # Host arrays are indexed inline: a call for each would cost more than the indexing.
        children = [
            child[index] if type(child) is np.ndarray else _take_rows(child, index)
            for child in node
        ]
        return tuple.__new__(node_type, children)
    if node_type is dict:
        return {name: _take_rows(child, index) for name, child in node.items()}
    return node[to_device_of(index, node)] if hasattr(node, "shape") else node


def select_rows[T](mask: np.ndarray, if_true: T, if_false: T) -> T:
    """Return the rows of `if_true` where `mask` (rows,) is set, else those of `if_false`."""
    selected_count = np.count_nonzero(mask)
    if selected_count == len(mask):
        return if_true
    if selected_count == 0:
        return if_false

    def select(nodes: Sequence[Any]) -> Array:
        first, second = _fill_missing(nodes, [len(mask), len(mask)])
        condition = to_device_of(mask.reshape((-1,) + (1,) * (first.ndim - 1)), first)
        return namespace(first).where(condition, first, second)

    return _merge_trees(select, [if_true, if_false], skip_identical=True)


def put_rows[T](tree: T, mask: np.ndarray, replacement: T) -> T:
    """Return `tree` with the rows in `mask` (rows,) replaced by the rows of `replacement`."""
    index = mask.nonzero()[0]
    if len(index) == len(mask):
        return replacement

    def put(nodes: Sequence[Any]) -> Array:
        whole, part = _fill_missing(nodes, [len(mask), len(index)])
        whole = copy_array(whole)
        whole[to_device_of(index, whole)] = part
        return whole

    return _merge_trees(put, [tree, replacement])


def update_rows[T](tree: T, mask: np.ndarray, function: Callable[[T], T]) -> T:
    """Return `tree` with `function` applied to the rows in `mask` (rows,), as one sub-batch."""
    selected_count = np.count_nonzero(mask)
    if selected_count == 0:
        return tree
    if selected_count == len(mask):
        return function(tree)
    return put_rows(tree, mask, function(take_rows(tree, mask)))


def concatenate_rows[T](trees: Sequence[T], row_counts: Sequence[int]) -> T:
    """Return the rows of all `trees`, which have `row_counts` rows each, as one tree."""
    if len(trees) == 1:
        return trees[0]

    def concatenate(nodes: Sequence[Any]) -> Array:
        arrays = _fill_missing(nodes, row_counts)
        return namespace(arrays[0]).concatenate(arrays)

    return _merge_trees(concatenate, trees)


def split_rows[T](tree: T, labels: np.ndarray) -> list[tuple[Any, T]]:
    """Return (label, rows of `tree` with that label) for each distinct value of `labels`."""
    distinct = set(labels.tolist())
    if len(distinct) == 1:
        return [(distinct.pop(), tree)]
    return [(label, take_rows(tree, labels == label)) for label in sorted(distinct)]


def iterate_rows[T](tree: T, step: Callable[[T], T], is_finished: Callable[[T], np.ndarray]) -> T:
    """Apply `step` to each row of `tree`, at least once, until `is_finished` (rows,) holds for it.

    Finished rows leave the batch, so they cost nothing. The result has the original row order.
    """
    parts: list[T] = []
    part_rows: list[np.ndarray] = []
    rows: np.ndarray | None = None
    while True:
        tree = step(tree)
        finished = is_finished(tree)
        finished_count = np.count_nonzero(finished)
        if finished_count == len(finished):
            break
        if finished_count:
            rows = np.arange(len(finished)) if rows is None else rows
            parts.append(take_rows(tree, finished))
            part_rows.append(rows[finished])
            tree = take_rows(tree, ~finished)
            rows = rows[~finished]
    if rows is None:
        return tree
    part_rows.append(rows)
    merged = concatenate_rows([*parts, tree], list(map(len, part_rows)))
    return take_rows(merged, np.concatenate(part_rows).argsort())


def iterate_leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """Yield (path, array) for each array of `tree`, with paths such as "controller.step_size"."""
    children = tree if isinstance(tree, dict) else tree._asdict()
    for name, child in children.items():
        if isinstance(child, tuple | dict):
            yield from iterate_leaves(child, f"{prefix}{name}.")
        elif hasattr(child, "shape"):
            yield prefix + name, child


def _merge_trees(
    merge_arrays: Callable[[Sequence[Any]], Array],
    nodes: Sequence[Any],
    skip_identical: bool = False,
) -> Any:
    """Walk corresponding `nodes` of several trees. A static value is taken from the first tree."""
    if skip_identical and nodes[0] is nodes[1]:
        return nodes[0]
    for template in nodes:
        if template is not None:
            break
    if isinstance(template, tuple):
        filled = [(None,) * len(template) if node is None else node for node in nodes]
        children = [
            _merge_trees(merge_arrays, siblings, skip_identical)
            for siblings in zip(*filled, strict=True)
        ]
        return tuple.__new__(type(template), children)
    if isinstance(template, dict):
        tables = [node or {} for node in nodes]
        names = {name: None for table in tables for name in table}
        return {
            name: _merge_trees(merge_arrays, [table.get(name) for table in tables], skip_identical)
            for name in names
        }
    return merge_arrays(nodes) if hasattr(template, "shape") else template


def _fill_missing(nodes: Sequence[Any], row_counts: Sequence[int]) -> Sequence[Array]:
    """Replace None by zeros, and zero-pad the arrays to a common shape after the first axis."""
    shapes = {None if node is None else node.shape[1:] for node in nodes}
    if len(shapes) == 1:
        return nodes
    present = [node for node in nodes if node is not None]
    common_shape = np.max([node.shape for node in present], axis=0)[1:].tolist()
    template = present[0]
    arrays = []
    for node, row_count in zip(nodes, row_counts, strict=True):
        shape = (row_count, *common_shape)
        if node is None or node.shape != shape:
            padded = namespace(template).zeros(shape, dtype=template.dtype, device=template.device)
            if node is not None:
                padded[tuple(map(slice, node.shape))] = node
            node = padded
        arrays.append(node)
    return arrays
