"""Classify the limit of each neuron's direction: it dies, aligns or memorises.

These are statements about t = ∞, so a finite run can only estimate them. With ℓ = ln(1 + t), the
remaining change of a share that converges like 1/ℓ is nine times its change since 0.9 ℓ. The
allowance is therefore ten times that change, and a neuron gets an outcome only if every share
within the allowance gives the same one.
"""

import math
from dataclasses import dataclass

import numpy as np

from flowsim.measures.purity import is_pure

DIES = "dies"
ALIGNS = "aligns"
MEMORISES = "memorises"
UNDECIDED = "undecided"
NEVER_ACTIVE = "never active"

_WINDOW_START = 0.9  # as a fraction of ℓ
_ALLOWANCE_FACTOR = 10.0  # times the change of a share within the window
_MIN_NORM_GROWTH = 2.0  # a neuron whose norm has grown less may still be on a plateau


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Arrays (m,) over the neurons.

    Attributes:
        outcome: "never active", "dies", "aligns", "memorises" or "undecided".
        class_index: The class that the neuron aligns with, or −1.
        purity: Its largest share at the end.
        allowance: An estimate of how far its shares are from their limit; infinite if unknown.
        may_die: Whether it is undecided, and death is not ruled out.
    """

    outcome: np.ndarray
    class_index: np.ndarray
    purity: np.ndarray
    allowance: np.ndarray
    may_die: np.ndarray

    def every(self, outcome: str) -> bool | None:
        """Return whether all neurons have `outcome`, or None if that depends on undecided ones."""
        has_outcome = self.outcome == outcome
        may_have_outcome = (self.outcome == UNDECIDED) & (self.may_die | (outcome != DIES))
        if has_outcome.all():
            return True
        return None if (has_outcome | may_have_outcome).all() else False

    def same_class(self, first: int = 0, second: int = 1) -> bool | None:
        """Return whether neurons `first` and `second` align with one class; None if undecided."""
        pair = [first, second]
        both_align = Outcomes(*(array[pair] for array in vars(self).values())).every(ALIGNS)
        return both_align and bool(self.class_index[first] == self.class_index[second])


def estimate_remaining_change(
    log_time: np.ndarray, shares: np.ndarray, norms: np.ndarray
) -> np.ndarray:
    """Estimate the remaining change (m,) of `shares` (frames, m, classes), infinite if unknown.

    Shares change with ln ℓ in the asymptotic phase, where ℓ is `log_time` (frames,), so from
    ℓ ≈ 120 the window starts earlier, at 10 √ℓ. Shares are also constant on a plateau, so an
    estimate requires that `norms` (frames, m) have doubled from their minimum.
    """
    window_start = min(_WINDOW_START * log_time[-1], 10 * math.sqrt(log_time[-1]))
    window = shares[np.searchsorted(log_time, window_start, side="right") - 1 :]
    remaining = _ALLOWANCE_FACTOR * np.ptp(window, axis=0).max(axis=-1)
    return np.where(norms[-1] > _MIN_NORM_GROWTH * norms.min(axis=0), remaining, np.inf)


def classify_outcomes(
    shares: np.ndarray, allowance: np.ndarray, inactive: np.ndarray, may_die: bool, delta: float
) -> Outcomes:
    """Classify the neurons by their last `shares` (m, classes), at the threshold 1 − `delta`.

    `allowance` (m,) is the uncertainty of the shares, and `inactive` (2, m) holds for the start and
    the end. `may_die` says whether an undecided neuron can still become inactive.
    """
    purity = shares.max(axis=-1)
    cases = {
        NEVER_ACTIVE: inactive.all(axis=0),
        DIES: inactive[1],
        ALIGNS: is_pure(purity - allowance, delta),
        MEMORISES: ~is_pure(purity + allowance, delta),
    }
    outcome = np.select(list(cases.values()), list(cases), UNDECIDED)
    classes = np.where(outcome == ALIGNS, shares.argmax(axis=-1), -1)
    return Outcomes(outcome, classes, purity, allowance, may_die & (outcome == UNDECIDED))
