"""Which neurons weight decay is taking to zero."""

import math

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.flow.dynamics import RunHistory, is_stationary
from flowsim.models.network import Network

SMALL_NORM = 1e-4  # a ReLU neuron of this norm adds 1e-8 to a logit, far less than the tolerance
# A small neuron that could still grow again counts as decayed after this fall of its ln norm.
_MIN_LOG_FALL = math.log(100)
_MIN_RISE = 1.001  # of a norm between two frames, for the neuron to count as growing again


class DecayModel:
    def __init__(self, network: Network, rate: float, penalty: float, jitter: float = 0) -> None:
        """Describe the decay of the neurons of `network`.

        Args:
            network: The model.
            rate: The weight decay.
            penalty: The part of `rate` that is a term of the loss.
            jitter: The norm of the change that an optimizer's update gives any neuron.
        """
        self.network = network
        self.rate = rate
        self.penalty = penalty
        self._jitter = jitter
        # A neuron of degree p has a gradient of at most C r^(p − 1), against the penalty's 2λr.
        power = (network.degree or 0) - 2
        self._has_basin = penalty > 0 and power > 0 and network.force < math.inf
        threshold = (2 * penalty / network.force) ** (1 / power) if self._has_basin else SMALL_NORM
        self.log_threshold = math.log(max(threshold, jitter))  # below it a neuron may be vanishing

    def check_vanishing(self, log_norms: np.ndarray) -> np.ndarray:
        """Return which of the neurons with `log_norms` are small enough to be vanishing."""
        return (log_norms < self.log_threshold) & (self.rate > 0)

    def classify_neurons(
        self, batch: BatchState, log_norms: np.ndarray, history: RunHistory
    ) -> dict[str, np.ndarray]:
        """Return `decayed`, `growing` and `final_log_norms` (runs, m), given `log_norms`.

        A small norm proves decay inside the basin of zero, and at a stationary point. Otherwise a
        neuron must also have fallen a hundredfold, and not be growing.
        """
        has_converged = is_stationary(batch)[:, None]
        decayed = self.check_vanishing(log_norms)
        if self._jitter or not self._has_basin:
            has_fallen = log_norms <= np.log(history.initial_norms) - _MIN_LOG_FALL
            if not self._jitter:
                has_fallen &= ~(batch.frame.norms > _MIN_RISE * history.previous_norms)
            decayed &= has_converged | has_fallen
        return {
            "decayed": decayed,
            "growing": ~decayed & ~has_converged,
            "final_log_norms": log_norms,
        }
