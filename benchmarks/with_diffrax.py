"""The same flows in diffrax: compiled, vectorised over seeds, in float64 and in the log domain.

`python -m benchmarks.with_diffrax problem.npz` is the baseline for a whole process.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
METHODS = ("Tsit5", "Dopri5", "Dopri8")
_LINEAR_BELOW = -40  # below this z, ln softplus(z) = z in float64


def make_log_loss(table: np.ndarray) -> Callable[[Any], Any]:
    """Return the function θ (3, m, n) ↦ ln L, for the multiplication `table` (n, n)."""
    is_correct = jnp.asarray(table[:, :, None] == np.arange(len(table)))

    def compute_log_loss(theta: Any) -> Any:
        u, v, w = theta
        logits = jnp.square(u.T[:, None] + v.T[None]) @ w
        gaps = logits - jnp.sum(jnp.where(is_correct, logits, 0), axis=2, keepdims=True)
        z = jax.nn.logsumexp(jnp.where(is_correct, -jnp.inf, gaps), axis=2)
        log_softplus = jnp.log(jax.nn.softplus(jnp.maximum(z, _LINEAR_BELOW)))
        log_losses = jnp.where(z < _LINEAR_BELOW, z, log_softplus)
        return jax.nn.logsumexp(log_losses) - math.log(table.size)

    return compute_log_loss


def _solve_ode(field: Any, method: str, end_time: Any, initial: Any, rtol: Any) -> Any:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        getattr(diffrax, method)(),
        t0=0.0,
        t1=end_time,
        dt0=None,
        y0=initial,
        stepsize_controller=diffrax.PIDController(rtol=rtol, atol=rtol * 1e-2),
        max_steps=None,
    ).ys[0]


def make_flow_solver(table: np.ndarray, method: str, until: float) -> Callable[[Any, float], Any]:
    """Return the function (initial weights (runs, 3, m, n), rtol) ↦ the weights at t = `until`.

    It integrates in ln(1 + t) with diffrax's `method`, for the multiplication `table` (n, n).
    """
    compute_value_and_gradient = jax.value_and_grad(make_log_loss(table))

    def evaluate_field(log_time: Any, theta: Any, _: Any) -> Any:
        log_loss, gradient = compute_value_and_gradient(theta)
        return -jnp.exp(log_time + log_loss) * gradient

    def solve_run(initial: Any, rtol: Any) -> Any:
        return _solve_ode(evaluate_field, method, math.log1p(until), initial, rtol)

    solve_single = jax.jit(solve_run)
    solve_batch = jax.jit(jax.vmap(solve_run, (0, None)))
    return lambda initial, rtol: np.asarray(
        solve_single(initial[0], rtol)[None] if len(initial) == 1 else solve_batch(initial, rtol)
    )


def make_capped_field(table: np.ndarray) -> Callable[[Any], Any]:
    """Return x (3, m, n) ↦ dx / d ln c for `table` (n, n), where θ = c·x and L(x) is constant."""
    compute_gradient = jax.grad(make_log_loss(table))

    def evaluate_field(x: Any) -> Any:
        gradient = compute_gradient(x)
        return gradient * (jnp.vdot(x, x) / jnp.vdot(gradient, x)) - x

    return evaluate_field


def make_capped_solver(table: np.ndarray, method: str) -> Callable[..., Any]:
    """Return (x (3, m, n), Δ ln c, rtol) ↦ the final x, for `table` (n, n) and that `method`."""
    field = make_capped_field(table)

    @jax.jit
    def solve(x: Any, log_growth: Any, rtol: Any) -> Any:
        return _solve_ode(lambda _, x, __: field(x), method, log_growth, x, rtol)

    return lambda x, log_growth, rtol: np.asarray(
        solve(x, np.float64(log_growth), np.float64(rtol))
    )


if __name__ == "__main__":
    problem = np.load(sys.argv[1])
    solver = make_flow_solver(problem["table"], str(problem["method"]), 1e9)
    solver(problem["initial"], float(problem["rtol"]))
