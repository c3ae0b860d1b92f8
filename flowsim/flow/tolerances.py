"""The global tolerances of each phase, derived from the `tolerance` setting.

A stepper turns one into its local tolerance in `Stepper.get_local_tolerance`. docs/numerics.md has
the measured errors.
"""

import math

import numpy as np

from flowsim.engine.state import Frame
from flowsim.models.network import Network
from flowsim.solvers.base import Stepper
from flowsim.support.elementwise import Values, elementwise

DEFAULT_TOLERANCE = 1e-6
SHORT_RANGE_END = math.log1p(1e12)  # ln(1 + t) up to which `tolerance` is the weights' error
ASYMPTOTIC_START = 300.0  # −ln L at which the asymptotic phase begins
_LONG_RANGE_FACTOR = 150  # on the global tolerance after `SHORT_RANGE_END`
_MIN_LOCAL_TOLERANCE = 1e-14
_FLOAT64_ROUNDING = 2e-16
_FLOAT32_ROUNDING_RATIO = 5e8  # over float64's
_MAX_STIFFNESS_ROUNDING = 2e-3  # spectral radius × rounding, beyond which no stiff solver converges

# At the default tolerance. See the attributes of `Tolerances` that have the same names.
_LOG_LOSS_CAP = 5e3
_MICRO_STEP_TOLERANCE = 1e-3
_MAX_MICRO_STEP = 3
_ANGLE_ERROR_RATE = 3e-3
_FROZEN_THRESHOLD = 1e-3
_END_TIME_TOLERANCE = 1e-3
_SMOOTHING_WIDTH = 1e-3

# The cap on −ln L falls like a power of ln t from this ln t on, by at most this factor. Early
# errors reach every neuron and are amplified; late ones reach only the few that still move.
_CAP_REDUCTION_START = 1e5
_CAP_REDUCTION_EXPONENT = 0.12
_MAX_CAP_REDUCTION = 2.5
_LIMIT_CAP_REDUCTION = 5  # a neuron that converges to a maximum does not keep its earlier errors
_MIN_CAP = 2 * ASYMPTOTIC_START
_COMPANION_CAP_RATIO = 8  # the primary solution's cap over the companion's
_MIN_COMPANION_CAP = 200.0  # below it the companion's error no longer falls like 1/cap

# Empirical conditions for evaluating the field in float32.
_FLOAT32_MIN_LOCAL_TOLERANCE = 9.9e-6
_FLOAT32_MAX_CAP = 4e4
_FLOAT32_MAX_STIFFNESS = 400  # spectral radius over the cap
_FLOAT32_MIN_LOGIT_SENSITIVITY = 1e-9  # below it the logits may underflow
# Above it, the least perturbation that float32 resolves is too large for the power iteration.
_FLOAT32_MAX_LOGIT_SENSITIVITY = 1.5e4

_MAX_ERROR_AMPLIFICATION = 1e3
_FINITE_FIT_LOG_RATIO = -5.0  # of the loss to the least cross-entropy at the same margin
_FRAME_CHANGE = 0.04  # a frame is taken when a neuron has moved by this fraction of its norm


class Tolerances:
    def __init__(self, tolerance: float, is_nonsmooth: bool = False) -> None:
        """`is_nonsmooth` says whether the field is discontinuous, as ReLU's is."""
        self.tolerance = tolerance
        self._is_nonsmooth = is_nonsmooth
        # The asymptotic phase's cost rises steeply with accuracy, so it follows the square root.
        factor = math.sqrt(tolerance / DEFAULT_TOLERANCE)
        # The largest −ln L that the softmax sees.
        self.log_loss_cap = max(_MIN_CAP, _LOG_LOSS_CAP / factor)
        self.micro_step_tolerance = _MICRO_STEP_TOLERANCE * min(factor**1.5, 3)
        self.max_micro_step = _MAX_MICRO_STEP * min(factor**0.5, 1)  # in ln ln t
        self.angle_error_rate = _ANGLE_ERROR_RATE * factor  # of a direction, per √(path length)
        # A neuron whose shares cannot change by more than this is frozen.
        self.frozen_threshold = _FROZEN_THRESHOLD * factor
        self.end_time_tolerance = _END_TIME_TOLERANCE * min(factor, 1)  # relative, of ln t
        # Of ReLU's slope, relative to the neuron's RMS weight.
        self.smoothing_width = _SMOOTHING_WIDTH * factor

    def get_caps(self, log_time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the caps on −ln L of the primary and the companion at `log_time` (runs,)."""
        return get_caps(self.log_loss_cap, get_cap_reduction(log_time))

    @property
    def limit_caps(self) -> tuple[float, float]:
        """The same for following the growing neurons to t = ∞."""
        return get_caps(self.log_loss_cap, _LIMIT_CAP_REDUCTION)

    def get_local_tolerance(
        self, stepper: Stepper, log_time: np.ndarray, error_amplification: np.ndarray
    ) -> np.ndarray:
        """Return the error (runs,) that one step may add to a neuron, relative to its norm."""
        if self._is_nonsmooth:  # the smoothing's own error dominates
            return np.full(len(log_time), 1e-2 * self.smoothing_width)
        global_tolerance = np.where(
            log_time < SHORT_RANGE_END,
            self.tolerance / error_amplification,
            self.tolerance * _LONG_RANGE_FACTOR * stepper.long_range_factor,
        )
        return np.maximum(stepper.get_local_tolerance(global_tolerance), _MIN_LOCAL_TOLERANCE)

    def allows_float32(self, network: Network) -> bool:
        return network.has_float32 and self.tolerance >= DEFAULT_TOLERANCE

    def check_float32_step(
        self, local_tolerance: np.ndarray, frame: Frame, network: Network, counts: np.ndarray | None
    ) -> np.ndarray:
        """Return where a step before the asymptotic phase may evaluate the field in float32.

        `local_tolerance` has shape (runs,), and the neurons' `counts` (runs, m).
        """
        is_allowed = local_tolerance >= _FLOAT32_MIN_LOCAL_TOLERANCE
        if not is_allowed.any():
            return is_allowed
        degree = network.degree or 1
        powers = frame.norms**degree if counts is None else counts * frame.norms**degree
        return check_float32_frame(
            local_tolerance,
            powers.sum(axis=1),
            estimate_frame_drift(frame, network.scale),
            frame.max_norm,
            network.order,
            degree,
            network.scale,
        )

    def check_float32_cap(self, cap: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
        """Return the same for the asymptotic phase, where logits are as large as `cap` (runs,).

        `stiffness` is the spectral radius over the cap. It is large if the margin is a small
        difference of the logits.
        """
        return (cap < _FLOAT32_MAX_CAP) & (stiffness < _FLOAT32_MAX_STIFFNESS)

    def estimate_share_error(self, log_time: np.ndarray) -> np.ndarray:
        """Return the error (runs,) of a share before the asymptotic phase: twice the weights'."""
        if self._is_nonsmooth:
            return np.full(len(log_time), 10 * self.smoothing_width)
        return 2 * self.tolerance * np.where(log_time <= SHORT_RANGE_END, 1, 100)


@elementwise
def get_cap_reduction(log_time: Values) -> Values:
    """Return the factor by which the cap is lower at `log_time`, and micro steps less accurate."""
    reduction = np.maximum(log_time / _CAP_REDUCTION_START, 1.0) ** _CAP_REDUCTION_EXPONENT
    return np.minimum(reduction, _MAX_CAP_REDUCTION)


@elementwise
def get_caps(log_loss_cap: float, cap_reduction: Values) -> tuple[Values, Values]:
    """Return the caps on −ln L of the primary and the companion solution."""
    cap = np.maximum(log_loss_cap / cap_reduction, _MIN_CAP)
    return cap, np.maximum(cap / _COMPANION_CAP_RATIO, _MIN_COMPANION_CAP)


@elementwise
def is_frame_due(time: Values, frame_time: Values, change_since_frame: Values) -> Values:
    """Return whether an ODE at `time` = ln(1 + t) has moved far enough for its next frame."""
    is_late = time > np.minimum(1.1 * frame_time + 0.5, 2 * frame_time + 0.01)
    return is_late | (change_since_frame > _FRAME_CHANGE)


@elementwise
def estimate_rounding_drift(
    time: Values, log_loss: Values, max_norm: Values, logit_scale: float
) -> Values:
    """Return the relative drift of the weights per e-fold of t, from rounding errors.

    The gradient's terms are of size L r² and cancel, so the drift is about ε·t·L·r·`logit_scale`.
    It matters only for a network whose loss stays finite.
    """
    return (_FLOAT64_ROUNDING * logit_scale) * np.exp(np.minimum(time + log_loss, 600.0)) * max_norm


def estimate_frame_drift(frame: Frame, logit_scale: float) -> np.ndarray:
    """Return `estimate_rounding_drift` (runs,) at `frame`."""
    return estimate_rounding_drift(frame.time, frame.log_loss, frame.max_norm, logit_scale)


@elementwise
def check_float32_frame(
    local_tolerance: Values,
    norm_power_sum: Values,
    drift: Values,
    max_norm: Values,
    order: int,
    degree: float,
    logit_scale: float,
) -> Values:
    """Return whether float32 is accurate enough, at a frame with Σ count · norm^degree given."""
    # About the change of a logit, over the relative change of the weights that causes it.
    sensitivity = norm_power_sum * (logit_scale / (3.0 * order) ** ((degree - 1) / 2))
    # A weight is in one of every `order` pairs.
    float32_drift = drift * max_norm ** (degree - 3) * (_FLOAT32_ROUNDING_RATIO / order)
    return (
        (local_tolerance >= _FLOAT32_MIN_LOCAL_TOLERANCE)
        & (sensitivity > _FLOAT32_MIN_LOGIT_SENSITIVITY)
        & (sensitivity < _FLOAT32_MAX_LOGIT_SENSITIVITY)
        & (float32_drift < local_tolerance)
    )


@elementwise
def check_precision_exhausted(
    drift: Values, spectral_radius: Values, log_loss: Values, tolerance: float
) -> Values:
    """Return whether rounding exceeds the `tolerance`, or leaves a stiff solver no digit."""
    is_too_stiff = spectral_radius > _MAX_STIFFNESS_ROUNDING / _FLOAT64_ROUNDING
    is_drifting = drift > 10 * max(tolerance, DEFAULT_TOLERANCE)
    return (is_drifting | is_too_stiff) & (log_loss >= -ASYMPTOTIC_START)


def estimate_error_amplification(initial_weights: np.ndarray, logit_scale: float) -> np.ndarray:
    """Return the relative error amplification of the flow from `initial_weights` (runs, 3, m, n).

    Small weights pass close to saddles, large ones take many sharp turns, and in a narrow network
    single neurons decide those turns. The three factors are fitted by scripts/check_accuracy.py.
    """
    width, order = initial_weights.shape[2:]
    size = np.sqrt(np.square(initial_weights).mean(axis=(1, 2, 3))) * logit_scale ** (1 / 3)
    by_size = np.maximum((0.1 / (size + 1e-100)) ** 1.3, size / 2)
    by_width = min(8.0, 10 * order / width)
    return by_size.clip(max(1.0, by_width), _MAX_ERROR_AMPLIFICATION)


def check_finite_fit(frame: Frame, order: int) -> np.ndarray:
    """Return which runs (runs,) are near a zero of the loss, with no saddle to amplify errors.

    A cross-entropy has no zero. It is at least about e^(−margin) / `order`², so it never qualifies.
    """
    log_ratio = frame.log_loss + frame.margin + 2 * math.log(order)
    return (frame.margin > 0) & (log_ratio < _FINITE_FIT_LOG_RATIO)
