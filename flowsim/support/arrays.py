"""The differences between numpy and torch, isolated so that numerical code is written once.

On a CPU the arrays are numpy's, whose calls cost less and which loads ten times sooner. On any
other device they are torch's. Code that serves both takes its functions from `namespace(x)` and
uses only the signatures that the two share (`axis=`, `keepdims=`, `out=`, `amax`).
"""

import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowsim.support.errors import InputError

type Array = Any  # a numpy array or a torch tensor


# numpy, with torch's `clamp_min`, and with two reductions that skip numpy's slow Python wrappers.
_NUMPY = ModuleType("numpy")
vars(_NUMPY).update(vars(np), clamp_min=np.maximum, amax=np.maximum.reduce, sum=np.add.reduce)


def namespace(array: Array) -> Any:
    """Return the array library of `array`, numpy or torch. Always give `amax` and `sum` an axis."""
    return _NUMPY if isinstance(array, np.ndarray) else sys.modules["torch"]


def is_on_host(array: Array) -> bool:
    """Return whether `array` is a numpy array."""
    return isinstance(array, np.ndarray)


def stack_rows(arrays: Sequence[Array]) -> Array:
    """Stack `arrays` along a new first axis. A single array is not copied."""
    return arrays[0][None] if len(arrays) == 1 else namespace(arrays[0]).stack(list(arrays))


def allocate_aligned(shape: tuple[int, ...], reference: Array) -> Array:
    """Allocate an array of `shape`, with the dtype and device of `reference`.

    On the host it is aligned to a cache line, which saves 5% of a pass over it.
    """
    if not is_on_host(reference):
        return reference.new_empty(shape)
    size = math.prod(shape)
    memory = np.empty(size + 15, reference.dtype)
    return np.ndarray(shape, memory.dtype, memory, -memory.ctypes.data % 64)


def as_contiguous(array: np.ndarray) -> np.ndarray:
    """Return `array` contiguous and writable, since Numba would recompile for any other layout."""
    return array if array.flags.carray else np.array(array, order="C")


def dot_rows(x: Array, y: Array) -> Array:
    """Return the inner products (runs, 1) of `x` and `y`, both (runs, ...)."""
    return (x.reshape(len(x), 1, -1) @ y.reshape(len(y), -1, 1))[:, 0]


def to_host(array: Array) -> Array:
    """Return `array` as a numpy array if it is a tensor, and otherwise unchanged."""
    return array.cpu().numpy() if hasattr(array, "cpu") else array


def copy_array(array: Array) -> Array:
    """Return a copy of `array` on the same device."""
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def to_device_of(values: np.ndarray, reference: Array) -> Array:
    """Transfer `values` to the device of `reference`, without blocking."""
    if is_on_host(reference):
        return values
    return namespace(reference).tensor(values).to(reference.device, non_blocking=True)


def to_device(values: np.ndarray, device: str) -> Array:
    """Return `values` unchanged for `device` "cpu", or else as a tensor, also for "cpu:0"."""
    if device == "cpu":
        return values
    import torch

    return torch.tensor(values, device=device)


def synchronise_device(device: str) -> None:
    """Wait for the queued work on `device`, so that a timing includes it."""
    if device.startswith("cuda"):
        sys.modules["torch"].cuda.synchronize(device)


def require_device(device: str) -> None:
    """Raise `InputError` if `device` is a GPU that this machine does not have."""
    if not device.startswith("cuda"):
        return
    import torch

    gpu_count = torch.cuda.device_count()
    if (torch.device(device).index or 0) >= gpu_count:
        raise InputError(
            f"device {device} is not available: torch {torch.__version__} finds {gpu_count} GPUs; "
            "use device cpu"
        )
