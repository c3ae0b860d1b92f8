"""Whether the growing neurons are at a local maximum of the margin, and how far they can move.

Their direction tends to a KKT point of max margin / ‖θ‖ᵖ (Lyu and Li 2020). With a cap on −ln L,
those points are the stationary points of

    Ψ(x) = κ Σ exp(−gap(x)) + ‖x‖²/2,

where κ sets the cap. In the clock σ the flow near one is dx/dσ = −∇Ψ, apart from the scale. So the
eigenvalues of A = ∇²Ψ are the decay rates of perturbations, and the point is a local maximum of the
margin if none is negative. Symmetries give zeros. The cap turns other zeros into rates of the order
of 1/cap, so every rate within some ±ε counts as *flat*.
"""

from typing import NamedTuple

import numpy as np

from flowsim.groups import Group
from flowsim.measures.purity import compute_shares_and_norms
from flowsim.models.hessian import compute_dense_hessian
from flowsim.models.network import Network

MAX_WEIGHTS = 6000  # A then takes 0.3 GB, and a factorisation about a second
_NEWTON_SHIFT = 1.0  # added to A, so that Newton's method leaves the slow directions to the flow
_MAX_NEWTON_ITERATIONS = 12
_NEWTON_TOLERANCE = 1e-3  # on the relative change of the odds
_RANDOM_VECTOR_COUNT = 6  # for sampling the flat directions
_FILTER_POWER = 4  # (ε / (ε + rate)) to this power keeps only the flat directions
_FINITE_DIFFERENCE_STEP = 1e-4


class SecondOrderResult(NamedTuple):
    margin: float  # over ‖θ‖ᵖ. The mean gap under the multipliers is accurate to second order.
    escape_direction: np.ndarray | None  # at a saddle, the unit vector of the most negative rate
    newton_share_change: np.ndarray  # (k,): how much Newton's step would still change a share
    flat_share_change: np.ndarray  # (k,): of √share, in a flat move by a neuron's whole norm


def check_second_order(
    network: Network, group: Group, x: np.ndarray, log_mask: np.ndarray | None, flat_rate: float
) -> SecondOrderResult | None:
    """Test weights that have nearly converged. Return None if Newton's method does not converge.

    Args:
        network: The model, with the exponential loss.
        group: Its group.
        x: (3, n, k), at the scale of the cap.
        log_mask: (pairs,), see `RunConstants`.
        flat_rate: ε.
    """
    from scipy import linalg  # imported lazily, since most runs do not need SciPy

    objective = _Objective(network, x, log_mask)
    neuron_count = x.shape[2]

    def factorise(shift: float) -> tuple[np.ndarray, bool] | None:
        try:
            return linalg.cho_factor(
                objective.compute_hessian(x, shift).T,
                lower=True,
                overwrite_a=True,
                check_finite=False,
            )
        except linalg.LinAlgError:
            return None

    odds, descent = objective.evaluate(x)
    if factor := factorise(_NEWTON_SHIFT):  # otherwise it is a steep saddle, which is found below
        for _ in range(_MAX_NEWTON_ITERATIONS):
            x = x + linalg.cho_solve(factor, descent.ravel(), check_finite=False).reshape(x.shape)
            previous_odds = odds
            odds, descent = objective.evaluate(x)
            if abs(odds - previous_odds).sum() < _NEWTON_TOLERANCE * previous_odds.sum():
                break
        else:
            return None
    squared_norm = np.square(x).sum()
    degree = network.degree or 0
    margin = float(((descent + x) * x).sum() / (degree * odds.sum()) / squared_norm ** (degree / 2))
    del factor
    if not (factor := factorise(flat_rate)):
        _, vector = linalg.eigh(
            objective.compute_hessian(x, 0), lower=False, subset_by_index=[0, 0]
        )
        unknown = np.ones(neuron_count)
        return SecondOrderResult(margin, vector.reshape(x.shape), unknown, unknown)

    newton_step = linalg.cho_solve(factor, descent.ravel(), check_finite=False)
    flat_vectors = np.random.RandomState(0).standard_normal((x.size, _RANDOM_VECTOR_COUNT))
    for _ in range(_FILTER_POWER):
        flat_vectors = flat_rate * linalg.cho_solve(factor, flat_vectors, check_finite=False)
    flat_vectors *= np.sqrt(squared_norm / neuron_count)
    moves = np.column_stack([np.zeros(x.size), newton_step, flat_vectors]).T.reshape(-1, *x.shape)
    shares = compute_shares_and_norms(x + _FINITE_DIFFERENCE_STEP * moves, group)[0]
    newton_change = abs(shares[1] - shares[0]).max(axis=1)
    flat_change = np.sqrt(((np.sqrt(shares[2:]) - np.sqrt(shares[0])) ** 2).mean(axis=0)).max(
        axis=1
    )
    return SecondOrderResult(
        margin, None, newton_change / _FINITE_DIFFERENCE_STEP, flat_change / _FINITE_DIFFERENCE_STEP
    )


class _Objective:
    """Ψ, with the κ at which the radial derivative vanishes at the initial `x`."""

    def __init__(self, network: Network, x: np.ndarray, log_mask: np.ndarray | None) -> None:
        self._network = network
        self._log_mask = None if log_mask is None else log_mask[None]
        gradient, _, lift, _ = network.compute_gradient(x[None], self._log_mask)
        self._lift = lift[0, 0]
        self._lifted_kappa = -np.square(x).sum() / (gradient[0] * x).sum()

    def evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the odds κ exp(−gap), as (c, a, b) with 0 at the answers, and −∇Ψ."""
        n = self._network.order
        gradient, _, lift, residual = self._network.compute_gradient(
            x[None], self._log_mask, np.zeros((1, n, n * n))
        )
        factor = self._lifted_kappa * np.exp(self._lift - lift[0, 0])
        odds = factor * np.maximum(residual, 0).reshape(n, n, n)  # type: ignore[arg-type]
        return odds, -factor * gradient[0] - x

    def compute_hessian(self, x: np.ndarray, shift: float) -> np.ndarray:
        """Return the upper triangle of A + `shift`."""
        matrix = compute_dense_hessian(self._network, x, self.evaluate(x)[0])
        matrix[np.diag_indices_from(matrix)] += 1 + shift
        return matrix
