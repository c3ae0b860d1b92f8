"""Distinguishing a saddle, near which a flow can be arbitrarily slow, from a minimum."""

import numpy as np

from flowsim.solvers.base import Field
from flowsim.support.arrays import Array, namespace

_MAX_LANCZOS_STEPS = 40  # they resolve rates down to about 1 / steps² of the spectral radius
_PERTURBATION = 1e-5  # relative. A central difference then errs by about 1e-10 of the radius.
_MIN_RELATIVE_RATE = 1e-8  # so a smaller rate, relative to the radius, may be a flat direction's


def check_instability(
    field: Field, t: np.ndarray, y: Array, slope: Array, is_live: Array
) -> tuple[bool, int]:
    """Return whether a perturbation grows by a factor e within the time t, and the evaluations.

    That is an eigenvalue above 1 of the field's Jacobian J in the clock ln t. J is symmetric, so
    the Lanczos recurrence β′q′ = Jq − αq − βq″ gives a tridiagonal matrix whose eigenvalues lie
    within J's. It starts from the slope, which contains any mode that is growing already.

    Args:
        field: That of one run.
        t: Its time (1,).
        y: Its state (1, 3, n, m).
        slope: The field there.
        is_live: (1, 1, 1, m), the neurons to perturb.
    """
    xp = namespace(y)
    size = _PERTURBATION * float(xp.linalg.norm((y * is_live).ravel()))
    image = slope * is_live
    current = xp.zeros_like(y)
    alphas: list[float] = []
    betas: list[float] = []
    while len(alphas) < _MAX_LANCZOS_STEPS and (beta := float(xp.linalg.norm(image.ravel()))) > 0:
        previous = current
        current = image / beta
        image = (field(t, y + size * current) - field(t, y - size * current)) * is_live / (2 * size)
        alphas.append(float((image * current).sum()))
        betas.append(beta)
        image -= alphas[-1] * current + beta * previous
    if not alphas:
        return False, 0
    rates = np.linalg.eigvalsh(np.diag(alphas) + np.diag(betas[1:], -1))
    return bool(rates[-1] > max(1, -_MIN_RELATIVE_RATE * rates[0])), 2 * len(alphas)
