"""A field that is evaluated by the CPU kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowsim.backends.cpu.parameters import LANES, SCRATCH_ROWS, FieldParameters
from flowsim.models.compiled import CompiledNetwork
from flowsim.models.network import Network
from flowsim.support.arrays import Array, allocate_aligned, as_contiguous
from flowsim.support.threads import parallel_map, raise_if_cancelled

# Work is counted as order³ × neurons. A kernel evaluates one run on one thread, so a larger field
# is faster in the array code, which splits the neurons among threads.
_MAX_WORK = 1e7
# That does not apply below this order, where memory limits the speed, nor in the asymptotic phase,
# whose two solutions can occupy two threads. There the limit is a step too long to interrupt.
_MEMORY_BOUND_ORDER = 12
_MAX_UNINTERRUPTED_WORK = 5e8
THREAD_WORK = 3e7  # work × evaluations of the runs that one thread takes at a time
_NO_OFFSET = np.zeros((0, 0, 0))


def can_compile(network: Network, weights: Array, is_asymptotic: bool = False) -> bool:
    """Return whether one kernel call should handle a whole run of `weights` (runs, 3, n, m)."""
    is_single_threaded = is_asymptotic or network.order < _MEMORY_BOUND_ORDER
    max_work = _MAX_UNINTERRUPTED_WORK if is_single_threaded else _MAX_WORK
    return (
        isinstance(network, CompiledNetwork)
        and network.order**3 * weights.shape[-1] <= max_work
        and network.uses_kernels(weights)
    )


def create_field_parameters(
    network: Any,
    neurons: np.ndarray,
    log_mask: np.ndarray | None,
    *,
    gradient_factor: float = 1.0,
    has_decay: bool = False,
    reference_time: np.ndarray | None = None,
    offset_rate: np.ndarray | None = None,
    logit_offset: np.ndarray | None = None,
) -> FieldParameters:
    """Return the parameters with these fields. An `offset_rate` selects the asymptotic form."""
    zeros = np.zeros(len(neurons))
    return FieldParameters(
        network.model_parameters,
        network.answer_index,
        float(network.degree),
        offset_rate is not None,
        has_decay,
        gradient_factor,
        zeros if reference_time is None else as_contiguous(reference_time),
        zeros if offset_rate is None else offset_rate,
        neurons,
        network.get_kernel_mask(log_mask),
        _NO_OFFSET if logit_offset is None else as_contiguous(logit_offset),
    )


def launch_kernel(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    network: Any,
    field: FieldParameters,
    evaluations: float,
    group_size: int = 1,
) -> None:
    """Call `kernel(*arguments, first, last, scratch, field)` on ranges that cover all runs.

    Args:
        kernel: It handles the runs from `first` up to `last`.
        arguments: Its own.
        network: Gives the precision of the scratch memory.
        field: Has `group_size` rows for each run.
        evaluations: The approximate count for each row. A long call runs on several threads.
        group_size: See `field`.
    """
    row_count, _, width = field.neurons.shape
    run_count = row_count // group_size
    order = field.model.order
    padded_width = width + -width % LANES
    range_size = max(1, int(THREAD_WORK // (order**3 * padded_width * evaluations * group_size)))

    def run_range(first: int) -> None:
        # numpy requests huge pages for a large array, which Numba would not.
        scratch = allocate_aligned((SCRATCH_ROWS, 3 * order * padded_width), network.precision)
        kernel(*arguments, first, min(run_count, first + range_size), scratch, field)

    if range_size >= run_count:
        raise_if_cancelled()
        run_range(0)
    else:
        list(parallel_map(run_range, range(0, run_count, range_size)))


class CompiledField:
    """The compiled form of `array_field`, which has the attribute `network`."""

    def __init__(self, array_field: Any, parameters: FieldParameters) -> None:
        self.network = array_field.network
        self.use_float32 = self.network.use_float32
        self.parameters = parameters
        self._array_field = array_field

    def __call__(self, t: np.ndarray, y: np.ndarray) -> np.ndarray:
        from flowsim.backends.cpu.flow_kernels import evaluate_field

        flat = as_contiguous(y).reshape(len(y), -1)
        out = np.empty(flat.shape)
        launch_kernel(
            evaluate_field, (as_contiguous(t), flat, out), self.network, self.parameters, 1
        )
        return out.reshape(y.shape)

    def take_rows(self, index: np.ndarray) -> "CompiledField":
        return self._array_field.take_rows(index).compile()

    def compute_jacobian(self, t: float, y: Array) -> Any:
        return self._array_field.compute_jacobian(t, y)
