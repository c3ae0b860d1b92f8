"""Gradient descent, Adam(W) and Muon, written once for numpy arrays and torch tensors.

An optimizer holds only its hyperparameters. Its state is a dictionary of arrays like the weights,
which the caller owns and can save. Weights may have any leading batch axes.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from flowsim.support.arrays import Array, namespace

State = dict[str, Array]

# The quintic of Jordan et al. (2024), as in torch.optim.Muon. It is steep at 0 and does not
# converge: singular values that are not tiny end between about 0.7 and 1.2.
_QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAMW_UPDATE_RMS = 0.2  # typical, in units of the learning rate


class Optimizer(Protocol):
    def create_state(self, weights: Array) -> State:
        """Return the state of `weights` (of any shape) before the first step."""

    def update(
        self, weights: Array, gradient: Array, state: State, step: int, rate_scale: float = 1.0
    ) -> Array:
        """Take step number `step` (from 1), changing `weights` and `state` in place.

        `gradient` has the shape of `weights`, and `rate_scale` multiplies the learning rate. Return
        the update that was subtracted from the weights, without their decay.
        """


@dataclass(frozen=True)
class GradientDescent:
    """θ ← θ − η g."""

    learning_rate: float

    def create_state(self, weights: Array) -> State:
        return {}

    def update(
        self, weights: Array, gradient: Array, state: State, step: int, rate_scale: float = 1.0
    ) -> Array:
        return _apply_update(weights, self.learning_rate * rate_scale * gradient, 0)


@dataclass(frozen=True)
class Adam:
    """θ ← (1 − ηλ) θ − η m / (√v + ε), with m and v the unbiased running means of g and g².

    The decay λ is decoupled from the gradient, so with λ > 0 this is AdamW.
    """

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def create_state(self, weights: Array) -> State:
        return {name: namespace(weights).zeros_like(weights) for name in ("mean", "square")}

    def update(
        self, weights: Array, gradient: Array, state: State, step: int, rate_scale: float = 1.0
    ) -> Array:
        rate = self.learning_rate * rate_scale
        beta1, beta2 = self.betas
        _update_moving_average(state["mean"], gradient, beta1)
        _update_moving_average(state["square"], gradient * gradient, beta2)
        sqrt_bias_correction = math.sqrt(1 - beta2**step)
        denominator = namespace(weights).sqrt(state["square"])
        denominator += self.eps * sqrt_bias_correction
        change = state["mean"] / denominator
        change *= rate * sqrt_bias_correction / (1 - beta1**step)
        return _apply_update(weights, change, rate * self.weight_decay)


@dataclass(frozen=True)
class Muon:
    """θ ← (1 − ηλ) θ − 0.2 η √max(rows, columns) · orthogonalise(Nesterov momentum).

    The last two axes are the matrix. The factor gives the update about the size of AdamW's (torch's
    "match_rms_adamw"). `rank_cap` keeps only that many leading singular directions of the momentum;
    each moves as far as it would without the cap, so a capped update is shorter.
    """

    learning_rate: float
    weight_decay: float = 0.0
    rank_cap: int | None = None
    momentum: float = 0.95
    iterations: int = 5
    eps: float = 1e-7

    def create_state(self, weights: Array) -> State:
        return {"momentum": namespace(weights).zeros_like(weights)}

    def update(
        self, weights: Array, gradient: Array, state: State, step: int, rate_scale: float = 1.0
    ) -> Array:
        rate = self.learning_rate * rate_scale
        _update_moving_average(state["momentum"], gradient, self.momentum)
        nesterov_momentum = self.momentum * state["momentum"]
        nesterov_momentum += (1 - self.momentum) * gradient
        change = orthogonalise(nesterov_momentum, self.iterations, self.eps, self.rank_cap)
        change *= rate * _ADAMW_UPDATE_RMS * math.sqrt(max(weights.shape[-2:]))
        return _apply_update(weights, change, rate * self.weight_decay)


def orthogonalise(
    matrix: Array, iterations: int = 5, eps: float = 1e-7, rank_cap: int | None = None
) -> Array:
    """Return U p(S / max(‖S‖, `eps`)) Vᵀ for `matrix` = U S Vᵀ (..., rows, columns).

    p is the quintic, applied `iterations` times, and `rank_cap` limits the rank of the result. It
    computes in the dtype of `matrix`. Five iterations multiply the smallest singular values by 485,
    which would amplify the rounding errors of bfloat16 to the size of the signal.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT, iterations, eps, rank_cap).mT
    xp = namespace(matrix)
    x = matrix / xp.sqrt((matrix * matrix).sum(axis=(-2, -1), keepdims=True)).clip(min=eps)
    if rank_cap is None or rank_cap >= x.shape[-2]:
        return _iterate_newton_schulz(x, iterations)
    # In float32, LAPACK can return NaN for rows whose squares underflow. It raises if it is given
    # NaN, so those are zeroed here and reach the caller through x.
    gram = xp.asarray(xp.nan_to_num(x @ x.mT), dtype=xp.float64)
    leading_vectors = xp.asarray(xp.linalg.eigh(gram)[1][..., -rank_cap:], dtype=x.dtype)
    return leading_vectors @ _iterate_newton_schulz(leading_vectors.mT @ x, iterations)


def _iterate_newton_schulz(x: Array, iterations: int) -> Array:
    """Apply x ← a x + (b G + c G²) x with G = x xᵀ, `iterations` times."""
    a, b, c = _QUINTIC_COEFFICIENTS
    for _ in range(iterations):
        gram = x @ x.mT
        polynomial = gram @ gram.mT
        polynomial *= c
        polynomial += b * gram
        product = polynomial @ x
        product += a * x
        x = product
    return x


def _update_moving_average(mean: Array, value: Array, beta: float) -> None:
    mean *= beta
    mean += (1 - beta) * value


def _apply_update(weights: Array, change: Array, decay: float) -> Array:
    if decay:
        weights *= 1 - decay
    weights -= change
    return change
