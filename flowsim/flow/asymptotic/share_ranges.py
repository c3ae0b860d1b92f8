"""The range of each share from the last frame to t = ∞. For growing neurons it is an estimate."""

import math

import numpy as np

from flowsim.flow.asymptotic.limit import LimitState
from flowsim.support.trees import map_arrays

# The range that the two solutions passed through is widened by a constant, and by multiples of the
# final difference between them, for this neuron and for the neuron where it is largest.
_MIN_WIDENING = 1e-3
_OWN_DIFFERENCE_FACTOR = 1.0
_MAX_DIFFERENCE_FACTOR = 0.5
# Both solutions may stop at a maximum that the exact flow passes, or give a role to another neuron
# than it does. So each neuron may rotate by this times the largest angle seen for any neuron: along
# the primary solution, or between the ends of the two.
_ANGLE_SAFETY_FACTOR = 1.25
# After a rotation above the first, a neuron whose largest share has been below the second may even
# change its class, so its shares count as unknown.
_MAX_ROTATION = 0.02
_MIXED_SHARE = 0.92


def compute_share_ranges(
    state: LimitState, shares: np.ndarray, numerical_error: np.ndarray, remaining: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the variables that a run has at its limit.

    Args:
        state: That of one run, without padding.
        shares: (m, classes), in its last frame.
        numerical_error: (m,), of those.
        remaining: (m,), the bound on their further change.
    """
    state = map_arrays(lambda array: array[0], state)
    primary = state.primary
    companion = state.companion
    index = state.neuron_index
    difference = abs(primary.shares - companion.shares).max(axis=1)
    keeps_growing = primary.weights.any(axis=(0, 1))
    rotation = (_to_angle(primary.max_shares) - _to_angle(primary.min_shares)).max()
    is_mixed = primary.min_shares.max(axis=1) < _MIXED_SHARE
    uncertainty = np.where(is_mixed & (rotation > _MAX_ROTATION), 1, state.share_uncertainty)
    widening = uncertainty + _MIN_WIDENING
    widening += _OWN_DIFFERENCE_FACTOR * difference + _MAX_DIFFERENCE_FACTOR * difference.max()
    # Only a neuron that converges to a maximum loses its earlier errors.
    widening += numerical_error[index] * ~keeps_growing

    error = numerical_error + remaining
    low = shares - error[:, None]
    high = shares + error[:, None]
    final_angle = abs(_to_angle(primary.shares) - _to_angle(companion.shares)).max()
    angle = _ANGLE_SAFETY_FACTOR * max(rotation, final_angle)
    min_shares = np.minimum(primary.min_shares, companion.min_shares)
    max_shares = np.maximum(primary.max_shares, companion.max_shares)
    low[index] = _rotate_shares(min_shares, -angle) - widening[:, None]
    high[index] = _rotate_shares(max_shares, angle) + widening[:, None]
    low = low.clip(0, 1)
    high = high.clip(0, 1)
    is_settled = uncertainty < 1
    max_change = np.maximum(high - shares, shares - low)[index].max(axis=1)
    error[index] = np.where(is_settled, max_change, 1)
    variables = {
        "share_low": low,
        "share_high": high,
        "share_error": error,
        "limit_shares": shares.copy(),
        "settled": np.zeros(len(shares), bool),
        "keeps_growing": np.zeros(len(shares), bool),
    }
    variables["limit_shares"][index] = primary.shares
    variables["settled"][index] = is_settled
    variables["keeps_growing"][index] = keeps_growing
    return variables


def _to_angle(shares: np.ndarray) -> np.ndarray:
    return np.arcsin(np.sqrt(shares.clip(0, 1)))


def _rotate_shares(shares: np.ndarray, angle: float) -> np.ndarray:
    return np.sin((_to_angle(shares) + angle).clip(0, math.pi / 2)) ** 2
