"""Selecting a stepper by its cost, in field evaluations per unit of time.

The steppers are ordered from the one for smooth problems to the one for the stiffest. The steps of
the current one give the solution's time scale, from which each of the others predicts its own cost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowsim.solvers.base import Stepper

WINDOW_STEPS = 8  # attempts between two selections
# A stepper counts as limited by stability once that explains this fraction of its cost.
_STABILITY_FRACTION = 0.6
_MAX_BACKOFF = 12  # windows


class SwitchingState(NamedTuple):
    """The current measurement window. Arrays have shape (runs,)."""

    start_time: np.ndarray
    start_evaluations: np.ndarray  # the run's total at `start_time`
    attempt_count: np.ndarray
    backoff: np.ndarray  # windows until a stiffer stepper may be tried
    fallback_count: np.ndarray  # switches to a less stiff stepper; each lengthens the backoff


def select_stepper(
    steppers: Sequence[Stepper],
    current_index: int,
    state: SwitchingState,
    t: np.ndarray,
    evaluations: np.ndarray,
    spectral_radius: np.ndarray,
) -> tuple[np.ndarray, SwitchingState]:
    """Return the index (runs,) of the stepper to continue with, and a new window.

    Args:
        steppers: The candidates, in order of increasing stiffness.
        current_index: The stepper that took the steps of the window `state`.
        state: The window that ends now.
        t: The present times (runs,).
        evaluations: Each run's total (runs,).
        spectral_radius: The latest measurement (runs,).
    """
    current = steppers[current_index]
    elapsed = np.maximum(t - state.start_time, 1e-300)
    cost = (evaluations - state.start_evaluations) / elapsed
    backoff = np.maximum(state.backoff - 1, 0)
    time_scale = current.estimate_time_scale(elapsed / state.attempt_count, spectral_radius)
    selected = np.full(len(t), current_index)
    best_cost = cost
    for index, candidate in enumerate(steppers):
        if index == current_index:
            continue
        margin = max(candidate.switching_margin, current.switching_margin)
        candidate_cost = margin * candidate.estimate_cost(time_scale, spectral_radius)
        if index < current_index:
            is_selected = candidate_cost < best_cost
            best_cost = np.fmin(best_cost, candidate_cost)
        else:
            # A stiffer stepper tends to beat its prediction, so the stiffest cheaper one wins.
            is_selected = candidate_cost < cost
            if index == current_index + 1:  # steps limited by stability hide the time scale
                stability_cost = current.estimate_stability_cost(spectral_radius)
                is_selected |= stability_cost > _STABILITY_FRACTION * cost
            is_selected &= (backoff == 0) & (evaluations > candidate.setup_evaluations)
        selected[is_selected] = index
    is_fallback = selected < current_index
    fallback_count = state.fallback_count + is_fallback
    backoff = np.where(is_fallback, np.minimum(fallback_count + 1, _MAX_BACKOFF), backoff)
    return selected, SwitchingState(t, evaluations, 0 * backoff, backoff, fallback_count)
