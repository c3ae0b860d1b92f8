"""The interface between the integrator and a time-stepping method."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from flowsim.support.arrays import Array, allocate_aligned, is_on_host, namespace, to_device_of
from flowsim.support.threads import parallel_map

# Array elements of one problem above which a linear combination is split among threads.
_THREAD_CHUNK_SIZE = 400_000
# At the usual tolerances, one Radau step spans this many stages of a high-order explicit method.
_STAGES_PER_TIME_SCALE = 20
DEFAULT_MAX_FACTOR = 4.0


class Field(Protocol):
    """The right-hand side f(t, y) of a batch of problems."""

    def __call__(self, t: np.ndarray, y: Array) -> Array:
        """Return dy/dt as a new array, for times `t` (runs,) and states `y` (runs, ...)."""

    def take_rows(self, index: np.ndarray) -> Self:
        """Return the field of the problems at `index`."""


class Problem(NamedTuple):
    """A batch at the start of a step. Arrays other than `y` have shape (runs,)."""

    field: Field
    t: np.ndarray
    y: Array
    end_time: np.ndarray  # no step may pass it
    spectral_radius: np.ndarray  # of the Jacobian; the step must be stable for it
    norm: Callable[[Array, Array], np.ndarray]  # (change, y) ↦ relative size of the change
    local_tolerance: np.ndarray  # in that norm; needed only by a method with its own controller


class StiffnessSample(NamedTuple):
    """An evaluation near the end of a step, which the power iteration can reuse."""

    y: Array
    slope: Array  # the field at `y`
    stiff_mode_estimate: Array  # a vector dominated by the stiffest modes


class HostStep(NamedTuple):
    """The result of a method with its own controller, which advances a single problem."""

    time: float  # that it reached
    next_step_size: float
    steps: int = 1
    rejected_steps: int = 0
    factorisations: int = 0


class Trial(NamedTuple):
    """A step that the controller may still reject. Numbers are scalars or have shape (runs,)."""

    y: Array
    error: np.ndarray  # norm of the local error estimate; not finite if the step diverged
    evaluations: Any
    # A `NamedTuple` of new arrays for the next step. The integrator overwrites rejected rows.
    state: Any = None
    order: Any = None  # the power of h in `error`, if it is not `Stepper.order` + 1
    max_factor: Any = DEFAULT_MAX_FACTOR  # upper limit on the next step size over this one
    sample: StiffnessSample | None = None
    sampling_interval: Any = 4  # steps between two power iterations
    host_step: HostStep | None = None


class Stepper:
    """A time-stepping method. A subclass must define `order` and `step`.

    The defaults suit an embedded Runge–Kutta pair that advances with its higher order.
    """

    order: int  # of the error estimate, which is proportional to h^(order + 1)
    name = "explicit"  # the key of its steps in `steps_by_method`
    stored_state_type: type | None = None  # the type of its state, if a run file should store that
    is_batched = True  # whether `step` accepts more than one problem
    is_implicit = False
    stages = 6  # field evaluations per step
    stable_interval = 2.4  # the largest stable h × spectral radius
    target_error_ratio = 0.6  # steps are sized for this fraction of the local tolerance
    setup_evaluations = 0  # the cost of loading the method; shorter runs do not switch to it
    switching_margin = 1.1  # the predicted cost ratio that a switch to or from it requires
    long_range_factor = 1.0  # a further factor on the global tolerance of a very long integration

    def create_state(self, problem: Problem, slope: Array) -> tuple[Any, np.ndarray | None]:
        """Return the initial state tree and, if the method needs one, the first step size (runs,).

        `slope` is the field at `problem.y`.
        """
        return None, None

    def step(self, problem: Problem, state: Any, h: np.ndarray) -> Trial:
        """Attempt a step of size `h` (runs,) from `problem`, without modifying it or `state`."""
        raise NotImplementedError

    def get_local_tolerance(self, global_tolerance: np.ndarray) -> np.ndarray:
        """Return the tolerance per step (runs,) that keeps the error below `global_tolerance`.

        With local extrapolation, the global error and the local estimate have the same power of h,
        so the two tolerances are proportional at any order.
        """
        # Measured global errors are up to 0.7 local tolerances at order 1, and 2 at higher orders.
        return (0.5 if self.order == 1 else 0.06) * global_tolerance

    def estimate_time_scale(self, h: np.ndarray, spectral_radius: np.ndarray) -> np.ndarray:
        """Return the solution's time scale, as a Radau step size, from this method's `h`."""
        stage_size = h / self.stages
        return _STAGES_PER_TIME_SCALE * stage_size * np.maximum(1, stage_size * spectral_radius)

    def estimate_cost(self, time_scale: np.ndarray, spectral_radius: np.ndarray) -> np.ndarray:
        """Return the evaluations per unit of time for a solution with that `time_scale`."""
        accuracy_cost = _STAGES_PER_TIME_SCALE / time_scale
        cost = np.maximum(accuracy_cost, np.sqrt(accuracy_cost * spectral_radius))
        return np.maximum(cost, self.estimate_stability_cost(spectral_radius))

    def estimate_stability_cost(self, spectral_radius: np.ndarray) -> np.ndarray:
        """Return the evaluations per unit of time if only stability limits the step size."""
        return spectral_radius * (self.stages / self.stable_interval)


def column(values: np.ndarray, reference: Array) -> Array:
    """Return host `values` (runs,) in a shape and on a device that broadcast with `reference`."""
    return to_device_of(values.reshape((-1,) + (1,) * (reference.ndim - 1)), reference)


def combine_terms(coefficients: np.ndarray, terms: Array, out: Array | None = None) -> Array:
    """Return Σ_j coefficients[:, i, j] · terms[:, j] for each i, in one pass over memory.

    `coefficients` has shape (runs, outputs, k), and `terms` (runs, at least k, ...).
    """
    run_count, output_count, term_count = coefficients.shape
    left = to_device_of(coefficients, terms)
    right = terms.reshape(run_count, terms.shape[1], -1)[:, :term_count]
    size = right.shape[2]
    shape = (run_count, output_count, *terms.shape[2:])
    chunk_count = 1
    if is_on_host(terms):
        chunk_count = max(1, size * (output_count + term_count) // _THREAD_CHUNK_SIZE)
    if out is None and chunk_count == 1:
        return (left @ right).reshape(shape)
    flat_shape = (run_count, output_count, size)
    flat = allocate_aligned(flat_shape, terms) if out is None else out.reshape(flat_shape)
    chunk_size = 64 * math.ceil(size / (64 * chunk_count))

    def combine_chunk(start: int) -> None:
        columns = slice(start, start + chunk_size)
        namespace(terms).matmul(left, right[..., columns], out=flat[..., columns])

    list(parallel_map(combine_chunk, range(0, size, chunk_size)))
    return flat.reshape(shape)
