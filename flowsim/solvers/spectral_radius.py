"""The spectral radius of the Jacobian, by power iteration on finite differences of the field."""

import math
from typing import Any, NamedTuple

import numpy as np

from flowsim.solvers.base import Field
from flowsim.support.arrays import Array, dot_rows, namespace, to_device_of, to_host
from flowsim.support.elementwise import Values, elementwise, where

SAFETY_FACTOR = 1.15  # power iteration approaches the radius from below
# Relative to ‖y‖. It is small enough for logits in the thousands, and leaves seven digits.
_PERTURBATION = 1e-9
_FLOAT32_PERTURBATION = 3e-6  # leaves about two digits
# Rounding distorts a perturbation this small, but little of that is in the few stiff directions.
_MIN_PERTURBATION = 1e-15
# Without an admixture of the stepper's stiff modes, the iteration is slow to find a mode that
# overtakes the others.
STIFF_MODE_WEIGHT = 0.2
# Limits on the extrapolated change of ln radius within one step.
_MIN_LOG_CHANGE = -0.2
_MAX_LOG_CHANGE = 1.0


class SpectralRadiusState(NamedTuple):
    """The latest measurement of each problem."""

    eigenvector: Array  # shaped like y; an estimate of the dominant one
    radius: np.ndarray  # (runs,); 0 before the first measurement
    time: np.ndarray  # (runs,)
    log_rate: np.ndarray  # (runs,): d ln radius / dt


@elementwise
def predict_radius(radius: Values, log_rate: Values, elapsed: Values) -> Values:
    """Return `radius` extrapolated at `log_rate` over the time `elapsed`, with a safety factor."""
    log_change = np.minimum(np.maximum(log_rate * elapsed, _MIN_LOG_CHANGE), _MAX_LOG_CHANGE)
    return SAFETY_FACTOR * radius * np.exp(log_change)


@elementwise
def update_log_rate(
    log_rate: Values, old_radius: Values, radius: Values, elapsed: Values
) -> Values:
    """Return d ln radius / dt between two measurements, or the old `log_rate` if they give none."""
    measured = np.log(radius / old_radius) / elapsed
    return where((elapsed > 0) & np.isfinite(measured), measured, log_rate)


@elementwise
def get_relative_perturbation(use_float32: bool, sensitivity: Values) -> Values:
    """Return the size of a finite difference over ‖y‖. See `estimate_spectral_radius`."""
    default = _FLOAT32_PERTURBATION if use_float32 else _PERTURBATION
    return np.maximum(default / sensitivity, _MIN_PERTURBATION)


def create_initial_eigenvector(y: Array) -> Array:
    """Return a direction without symmetries, shaped like `y` (runs, ...) and equal in each row."""
    direction = np.cos(np.arange(math.prod(y.shape[1:]), dtype=float) ** 1.5)
    return to_device_of(np.tile(direction, len(y)).reshape(y.shape), y)


def update_spectral_radius(
    state: SpectralRadiusState,
    field: Field,
    t: np.ndarray,
    y: Array,
    slope: Array,
    stiff_mode_estimate: Array | None,
    sensitivity: np.ndarray,
) -> SpectralRadiusState:
    """Return `state` after one power iteration at (`t`, `y`), where the field is `slope`.

    A fraction of `stiff_mode_estimate` (like `y`) is first added to the eigenvector estimate.
    """
    eigenvector = state.eigenvector
    if stiff_mode_estimate is not None:
        xp = namespace(y)
        length = xp.sqrt(dot_rows(stiff_mode_estimate, stiff_mode_estimate))
        overlap = dot_rows(stiff_mode_estimate, eigenvector)
        weight = xp.copysign(STIFF_MODE_WEIGHT / (length + 1e-300), overlap)
        eigenvector = (
            eigenvector + weight.reshape((-1,) + (1,) * (y.ndim - 1)) * stiff_mode_estimate
        )
    radius, eigenvector = estimate_spectral_radius(field, t, y, slope, eigenvector, 1, sensitivity)
    log_rate = update_log_rate(state.log_rate, state.radius, radius, t - state.time)
    return SpectralRadiusState(eigenvector, radius, t, log_rate)


def estimate_spectral_radius(
    field: Field,
    t: np.ndarray,
    y: Array,
    slope: Array,
    eigenvector: Array,
    iteration_count: int,
    sensitivity: Any = 1,
) -> tuple[np.ndarray, Array]:
    """Return the spectral radius (runs,) and the improved unit `eigenvector` estimate.

    Args:
        field: The right-hand side.
        t: Times (runs,).
        y: States (runs, ...).
        slope: The field at (`t`, `y`).
        eigenvector: The starting vector, shaped like `y`.
        iteration_count: The number of power iterations, each of which evaluates the field once.
        sensitivity: Scalar or (runs,). It divides the perturbation, for a strongly nonlinear field.
    """
    xp = namespace(y)
    shape = (-1,) + (1,) * (y.ndim - 1)
    use_float32 = getattr(field, "use_float32", False)
    relative_size = get_relative_perturbation(use_float32, sensitivity).reshape(-1, 1)
    perturbation_size = to_device_of(relative_size, y) * xp.sqrt(dot_rows(y, y)) + 1e-150
    length = xp.sqrt(dot_rows(eigenvector, eigenvector))
    for _ in range(iteration_count):
        point = eigenvector * (perturbation_size / (length + 1e-300)).reshape(shape)
        point += y
        image = field(t, point)
        image -= slope
        image_length = xp.sqrt(dot_rows(image, image))
        is_valid = (image_length > 0) & (image_length < xp.inf)
        if is_valid.all():
            eigenvector = image
            length = image_length
        else:
            eigenvector = xp.where(is_valid.reshape(shape), image, eigenvector)
            length = xp.where(is_valid, image_length, length)
    radius = to_host(image_length / perturbation_size)[:, 0]
    eigenvector /= (length + 1e-300).reshape(shape)
    return np.where(radius < np.inf, radius, 0), eigenvector
