"""The inactive neurons of a run, and the outcome of each neuron."""

import math
from typing import Any

import numpy as np

from flowsim.measures import activity, outcomes
from flowsim.runs.record import Record

_LOG_LOSS_TOLERANCE = 1e-12  # the rounding error of ln L


def allows_inactive_neurons(activation: Any) -> bool:
    """Return whether `activation` allows inactive neurons. Only then do outcomes need weights."""
    return activation == "relu"


def find_inactive_neurons(
    run: Record, t: float | str | None = None, **functions: Any
) -> np.ndarray:
    """Return the mask (m,) of inactive neurons in `run.weights_at(t, **functions)`."""
    if not allows_inactive_neurons(run.settings.activation):
        return np.zeros(run.norms.shape[1], bool)
    weights_at: Any = run.weights_at
    return activity.find_inactive(weights_at(t, **functions))


def classify_neurons(run: Record, delta: float) -> outcomes.Outcomes:
    """Estimate the outcome of each neuron of `run`, at the purity threshold `delta`.

    `share_error` holds for t → ∞ only if the run has converged. Otherwise the extrapolated change
    of the shares is added to it.
    """
    uncertainty = run.share_error
    if run.status not in ("stationary", "limit"):
        uncertainty = uncertainty + outcomes.estimate_remaining_change(
            run.log_time, run.shares, run.norms
        )
    is_inactive = np.stack([find_inactive_neurons(run, 0), find_inactive_neurons(run)])
    return outcomes.classify_outcomes(
        run.shares[-1], uncertainty, is_inactive, _can_die(run), delta
    )


def _can_die(run: Record) -> bool:
    """Return whether a neuron of `run` can still become inactive.

    A single inactive neuron gives the cross-entropy ln n, and a flow's loss never increases.
    """
    settings = run.settings
    is_single_neuron = settings.width == 1 and settings.loss == "cross_entropy"
    is_below_chance = (
        run.log_loss[-1] < math.log(math.log(settings.group.order)) - _LOG_LOSS_TOLERANCE
    )
    stays_active = is_single_neuron and is_below_chance and not settings.training.is_discrete
    return allows_inactive_neurons(settings.activation) and not stays_active
