"""Compute u, v and w from the matrices of a checkpoint, and reject any further parameter."""

import re
from os.path import commonprefix
from typing import Any

import numpy as np

from flowsim.importers.entries import (
    EXPECTED_LAYOUT,
    Checkpoint,
    is_bias,
    is_parameter,
    to_real_array,
)
from flowsim.importers.messages import format_names
from flowsim.importers.model_settings import is_scale
from flowsim.importers.pickles import UnsupportedTensor
from flowsim.support.errors import InputError

type Matrices = dict[str, np.ndarray]

# These patterns match keys in lower case.
_OUTPUT = re.compile(
    r"(.*[._])?(w?out|output|readout|un_?emb\w*|head|classifier|decoder|u(?=$|\.weight))\b.*"
    r"|(.*[._])?(out|output)_\w+(\.\w+)?"
)
_EMBEDDING = re.compile(
    r".*(?<!un)(?<!un_)(embed|(?<![a-z])[lr]?emb).*|(.*[._])?(wte|e_?[abxylr12]?)(\.weight)?"
)
# What remains of two keys without their common start and end, for the operands a and b.
_OPERAND_NAMES = {
    ("a", "b"),
    ("first", "second"),
    ("g", "h"),
    ("l", "r"),
    ("lef", "righ"),
    ("u", "v"),
    ("x", "y"),
    ("0", "1"),
    ("1", "2"),
}


class _ShapeMismatch(Exception):
    """A matrix does not fit its neighbours or the group's order."""


def extract_weights(checkpoint: Checkpoint, order: int) -> tuple[np.ndarray, list[str]]:
    """Return the weights (3, width, `order`) in `checkpoint`, and their keys, input first."""
    arrays = {k: array for k, array in checkpoint.arrays.items() if not checkpoint.is_record(k)}
    keys = [key for vector in "uvw" if (key := checkpoint.find_key(vector))]
    packed = [k for k, array in checkpoint.arrays.items() if array.ndim == 3 and len(array) == 3]
    packed = [key for key in packed if key in arrays] or packed
    matrices = {
        key: array
        for key, array in arrays.items()
        if array.ndim == 2 and min(array.shape) > 0 and array.size > 1
        if is_parameter(key) and not is_bias(key)
    }
    if len(keys) == 3:
        weights = _stack_vectors({key: checkpoint.values[key] for key in keys}, order)
    elif len(packed) == 1 and not keys and not matrices:
        keys = packed
        weights = checkpoint.arrays[packed[0]]
    elif len(matrices) > 1:
        try:
            weights, keys = _multiply_layers(matrices, order)
        except _ShapeMismatch:
            raise _make_shape_error(matrices, order) from None
    else:
        raise InputError(
            f"found {format_names(checkpoint.values) or 'no arrays'}; {EXPECTED_LAYOUT}"
        )
    _require_no_other_parameters(checkpoint, keys, weights.shape)
    return weights, keys


def _require_no_other_parameters(
    checkpoint: Checkpoint, keys: list[str], shape: tuple[int, ...]
) -> None:
    """Recognise a parameter by its name, or by its type or shape if it is beside the weights."""
    container = commonprefix([checkpoint.parents[key] for key in keys])  # noqa: RUF071
    container = container[: container.rfind(".") + 1]

    def changes_function(key: str) -> bool:
        is_beside_weights = key.startswith(container)
        if (array := checkpoint.arrays.get(key)) is None:
            is_unread = isinstance(checkpoint.values[key], UnsupportedTensor)
            return is_unread and (is_beside_weights or is_parameter(key))
        if is_bias(key):
            return bool(array.any()) and (array.dtype.kind == "f" or key.lower() != "b")
        if array.dtype.kind != "f" or (array.size == 1 and is_scale(key)):
            return False
        if is_parameter(key):
            return array.size > 1 or bool((array != 1).any())
        has_layer_size = array.ndim == 1 and len(array) in shape[1:]
        return is_beside_weights and (checkpoint.is_tensor(key) or has_layer_size)

    others = [key for key in checkpoint.values if key not in keys and not checkpoint.is_record(key)]
    if parameters := list(filter(changes_function, others)):
        raise InputError(
            f"{format_names(parameters)} would change the function, and flowsim's network has no "
            "biases, normalisation or further layers; remove them only if the network ignores them"
        )


def _stack_vectors(values: dict[str, Any], order: int) -> np.ndarray:
    vectors = []
    for key, value in values.items():
        vector = to_real_array(value, key)
        if key.endswith(".weight"):  # a Linear and an Embedding are transposes of each other
            if vector.shape == (order, order):
                raise _make_square_error(key)
            vector = vector.T if vector.shape[:1] == (order,) else vector
        vectors.append(vector)
    if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 2:
        shapes = ", ".join(str(vector.shape) for vector in vectors)
        raise InputError(
            f"u, v and w have shapes {shapes}; each must be (width, {order}), so transpose any "
            "that has its neurons in columns"
        )
    return np.stack(vectors)


def _multiply_layers(matrices: Matrices, order: int) -> tuple[np.ndarray, list[str]]:
    """Compute u = H_a E_a and v = H_b E_b, for embeddings E (d, n) and hidden layers H (m, d).

    One matrix can be shared by a and b, or hold both side by side. H or E can be absent.
    """
    *input_keys, output_key = sorted(matrices, key=lambda k: _get_depth(k, matrices[k], order))
    depths = {_get_depth(key, matrices[key], order) for key in (input_keys[-1], output_key)}
    if order not in matrices[output_key].shape:
        raise _ShapeMismatch
    if len(depths) == 1:
        raise InputError(
            f"{input_keys[-1]!r} or {output_key!r} could be the input; name the output W_out"
        )
    width = matrices[output_key].size // order
    embedding_keys, hidden_keys = _group_input_layers(input_keys, matrices, order)
    if not embedding_keys or not hidden_keys:
        keys = embedding_keys or hidden_keys
        u, v = _split_operands(keys, matrices, (width, order), None)
    else:
        if any(order not in matrices[key].shape for key in embedding_keys):
            raise _ShapeMismatch
        dimension = matrices[embedding_keys[0]].size // order
        embeddings = _split_operands(embedding_keys, matrices, (dimension, order), None)
        # Without a torch name, a square H is stored the same way round as both of its neighbours.
        votes = {matrices[embedding_keys[0]].shape[1] == order, len(matrices[output_key]) == order}
        is_output_first = votes.pop() if len(votes) == 1 and width != order else None
        hidden = _split_operands(hidden_keys, matrices, (width, dimension), is_output_first)
        is_sum = len(hidden_keys) == 1 and matrices[hidden_keys[0]].size == width * dimension
        if is_sum and not all(_EMBEDDING.fullmatch(key.lower()) for key in embedding_keys):
            raise _make_depth_error(matrices)  # an activation may follow the first layer too
        u, v = (h.astype(float) @ e for h, e in zip(hidden, embeddings, strict=True))
    w = _orient_matrix(output_key, matrices, (order, width), None).T
    return np.stack([u, v, w]), [*embedding_keys, *hidden_keys, output_key]


def _get_depth(key: str, matrix: np.ndarray, order: int) -> tuple[Any, ...]:
    """Sort the output layer last: by its name, by having `order` outputs, then by its number."""
    is_output = bool(_OUTPUT.fullmatch(key.lower()))
    is_embedding = bool(_EMBEDDING.fullmatch(key.lower()))
    numbers = tuple(int(number) for number in re.findall(r"\d{1,9}", key))
    return is_output, not is_embedding, order in matrix.shape, numbers


def _group_input_layers(
    keys: list[str], matrices: Matrices, order: int
) -> tuple[list[str], list[str]]:
    """Return the keys of the embeddings and of the hidden layers, each with a before b."""
    if len(keys) == 1:
        return [], keys
    embedding_keys = [key for key in keys if _EMBEDDING.fullmatch(key.lower())]
    embedding_keys = embedding_keys or [key for key in keys if order in matrices[key].shape]
    hidden_keys = [key for key in keys if key not in embedding_keys]
    for group in (embedding_keys, hidden_keys):
        if len(group) == 2 and _is_operand_pair(group[1], group[0]):
            group.reverse()
        if len(group) > 2 or (len(group) == 2 and not _is_operand_pair(*group)):
            raise _make_depth_error(matrices)
        shapes = [matrices[key].shape for key in group]
        # Numbered square matrices, such as fc1 and fc2, could as well be consecutive layers.
        is_numbered = len({re.sub(r"\d", "", key) for key in group}) < len(group)
        if len(set(shapes)) > 1 or (is_numbered and shapes[0][0] == shapes[0][1]):
            raise _make_depth_error(matrices)
    return embedding_keys, hidden_keys


def _is_operand_pair(left_key: str, right_key: str) -> bool:
    names = [left_key.lower(), right_key.lower()]
    for _ in ("start", "end"):
        length = len(commonprefix(names))  # noqa: RUF071
        names = [name[length:][::-1] for name in names]
    return tuple(names) in _OPERAND_NAMES


def _split_operands(
    keys: list[str], matrices: Matrices, shape: tuple[int, int], is_output_first: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices of `shape` (outputs, inputs) that act on a and on b."""
    output_count, input_count = shape
    if len(keys) == 1 and matrices[keys[0]].size == 2 * output_count * input_count:
        both = _orient_matrix(keys[0], matrices, (output_count, 2 * input_count), is_output_first)
        return both[:, :input_count], both[:, input_count:]
    oriented = [_orient_matrix(key, matrices, shape, is_output_first) for key in keys]
    return oriented[0], oriented[-1]


def _orient_matrix(
    key: str, matrices: Matrices, shape: tuple[int, int], is_output_first: bool | None
) -> np.ndarray:
    """Return a matrix in `shape` (outputs, inputs). `is_output_first` is the file's convention."""
    matrix = matrices[key]
    if shape not in (matrix.shape, matrix.T.shape):
        raise _ShapeMismatch
    if shape[0] != shape[1]:
        return matrix if matrix.shape == shape else matrix.T
    # If all layers are square, the first could be an Embedding (inputs, outputs) under any name.
    could_be_embedding = all(other.shape == shape for other in matrices.values())
    if could_be_embedding or _EMBEDDING.fullmatch(key.lower()):
        raise _make_square_error(key)
    if key.endswith((".weight", ".kernel")):  # torch's Linear; the Dense of Flax or Keras
        is_output_first = key.endswith(".weight")
    if is_output_first is None:
        raise _make_square_error(key)
    return matrix if is_output_first else matrix.T


def _make_square_error(key: str) -> InputError:
    return InputError(f"{key} is square, so its neuron axis is ambiguous; {EXPECTED_LAYOUT}")


def _make_depth_error(matrices: Matrices) -> InputError:
    return InputError(
        f"the matrices {format_names(matrices)} are more than two layers and linear embeddings; "
        f"if only one activation lies between them, multiply the others out and {EXPECTED_LAYOUT}"
    )


def _make_shape_error(matrices: Matrices, order: int) -> InputError:
    shapes = ", ".join(f"{key!r} {matrix.shape}" for key, matrix in list(matrices.items())[:6])
    return InputError(
        f"the matrices {shapes} do not form one hidden layer with {2 * order} or {order} inputs "
        f"and {order} outputs; check the group, or {EXPECTED_LAYOUT}"
    )
