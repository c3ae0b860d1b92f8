"""Losses that are a sum over the pairs."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from flowsim.support.arrays import Array, namespace

_ASYMPTOTIC_MARGIN = 40.0  # below z = −40, ln(1 + e^z) and the sigmoid of z equal e^z in float64
_MIN_EXPONENT = -200.0  # clipping exponents here avoids denormal numbers, which are slow
_MIN_SHIFT = -1e300  # keeps a maximum finite where every pair is masked


class Losses(NamedTuple):
    """Each pair's loss and its derivative with respect to the logits, both multiplied by e^lift."""

    lift: Array  # (runs, 1); 0 for a loss that cannot underflow
    losses: Array  # (runs, pairs)
    residual: Array  # (runs, answers, pairs)


class Loss:
    """A subclass needs to define only `__call__`."""

    SETTINGS: ClassVar[tuple[str, ...]] = ()  # those that its constructor takes
    needs_all_pairs = False  # in one call
    asymptotic_form: "Loss | None" = None  # at large margins, if it decays like e^(−margin)
    # For the implicit solver: (table, residual (c, a, b), lift, is_train (a, b)) ↦ S (a, b, k, c),
    # where SᵀS is e^lift times the Hessian of a pair's loss with respect to its logits.
    compute_hessian_factor: Any = None

    def __call__(self, logits: Array, correct: Array, excluded: Array | None) -> Losses:
        """Return the losses of `logits` (runs, answers, pairs), which it may overwrite.

        `correct` (runs, pairs) is the index of each correct logit in the flattened `logits`.
        `excluded` (runs, pairs) is 0 for a training pair and −∞ for the others.
        """
        raise NotImplementedError


class Exponential(Loss):
    """Σ exp(wrong logit − correct logit): the cross-entropy once every margin is above 40."""

    def __call__(self, logits: Array, correct: Array, excluded: Array | None) -> Losses:
        xp = namespace(logits)
        correct_logits = take_correct(logits, correct)
        logits -= (correct_logits if excluded is None else correct_logits - excluded)[:, None]
        max_gap = xp.clamp_min(xp.amax(logits, axis=(1, 2), keepdims=True), _MIN_SHIFT)
        losses = _exponentiate_in_place(logits, max_gap)
        logits.reshape(-1)[correct] = -losses
        return Losses(-max_gap[:, 0], losses, logits)


class CrossEntropy(Loss):
    """The cross-entropy in the log domain, so that it is exact at any margin.

    With z = ln Σ exp(wrong logit − correct logit), a pair's loss is ln(1 + e^z). The correct
    answer's residual is minus the sum of the others, since p − 1 would cancel.
    """

    asymptotic_form = Exponential()

    def __call__(self, logits: Array, correct: Array, excluded: Array | None) -> Losses:
        xp = namespace(logits)
        correct_logits = take_correct(logits, correct)
        max_wrong_logits = xp.amax(logits, axis=1)
        exponential_sums = _exponentiate_in_place(logits, max_wrong_logits[:, None])
        z = xp.log(exponential_sums) + (max_wrong_logits - correct_logits)
        if excluded is not None:
            z += excluded
        max_z = xp.clamp_min(xp.amax(z, axis=1, keepdims=True), _MIN_SHIFT)
        lift = xp.clamp_min(-_ASYMPTOTIC_MARGIN - max_z, 0.0)
        z = xp.clamp_min(z + lift, _MIN_EXPONENT)
        losses = xp.logaddexp(z, xp.zeros_like(lift))
        error_probabilities = xp.exp(z - losses)
        logits *= (error_probabilities / exponential_sums)[:, None]
        logits.reshape(-1)[correct] = -error_probabilities
        return Losses(lift, losses, logits)

    def compute_hessian_factor(
        self, table: np.ndarray, residual: np.ndarray, lift: float, is_train: np.ndarray
    ) -> np.ndarray:
        """Return diag(√p)(I − 1pᵀ / (1 + √(1 − Σp))) G. `Loss` describes the parameters.

        p holds the wrong answers' probabilities, and G maps the logits to those answers' gaps.
        """
        order = len(table)
        wrong_answers = (table[:, :, None] + np.arange(1, order)) % order
        gap_matrix = np.eye(order)[wrong_answers] - np.eye(order)[table][:, :, None]
        scaled_p = np.take_along_axis(residual.transpose(1, 2, 0), wrong_answers, axis=2)
        p = scaled_p * np.exp(-lift)
        p /= 1 + np.sqrt(np.maximum(1 - p.sum(axis=2, keepdims=True), 0))
        return np.sqrt(scaled_p)[..., None] * (gap_matrix - p[:, :, None] @ gap_matrix)


class Squared(Loss):
    """Σ (logit − one-hot target)²."""

    def __call__(self, logits: Array, correct: Array, excluded: Array | None) -> Losses:
        xp = namespace(logits)
        logits.reshape(-1)[correct] -= 1
        if excluded is not None:
            logits *= (excluded == 0)[:, None]
        losses = xp.sum(xp.square(logits), axis=1)
        logits *= 2
        return Losses(xp.zeros_like(losses[:, :1]), losses, logits)

    def compute_hessian_factor(
        self, table: np.ndarray, residual: np.ndarray, lift: float, is_train: np.ndarray
    ) -> np.ndarray:
        """Return √2·I for each training pair. `Loss` describes the parameters."""
        return np.sqrt(2.0 * is_train)[:, :, None, None] * np.eye(len(table))


def take_correct(logits: Array, correct: Array) -> Array:
    """Return the `logits` at the flat indices `correct` (runs, pairs), and set them to −∞."""
    flat_logits = logits.reshape(-1)
    correct_logits = flat_logits[correct]
    # On a GPU, assigning a Python number would synchronise.
    flat_logits[correct] = correct_logits - np.inf
    return correct_logits


def _exponentiate_in_place(logits: Array, shift: Array) -> Array:
    """Set `logits` to exp(`logits` − `shift`), and return their sums (runs, pairs)."""
    xp = namespace(logits)
    logits -= shift
    xp.exp(xp.clamp_min(logits, _MIN_EXPONENT, out=logits), out=logits)
    return xp.sum(logits, axis=1)
