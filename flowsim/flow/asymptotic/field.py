"""The equations of the fast partition: the neurons that are large enough to make the flow stiff.

In the clock σ = ln ‖θ‖ the flow is dθ/dσ = F ‖θ‖² / ⟨F, θ⟩, with F = −∇ ln L. Within a step,

    θ = c · z · e^(gσ),      x = z · e^((g − η)σ),      dz/dσ = F(x) ‖x‖² / ⟨F(x), x⟩ · z/x − g z.

- x = θ/c(σ) is what the softmax sees. ln c rises at the rate η that keeps −ln L(x) at a cap.
- g is each neuron's recent growth rate d ln r / dσ, so that its z is nearly constant.
- The slow neurons enter as logits that are fixed in θ. Their gradient is linear in the residual, so
  the residual's integral over the step moves them afterwards. It is integrated along with z.

The norm is the fast partition's, while ⟨F, x⟩ is the whole network's: the degree p times the mean
gap. A weighted neuron counts in both as often as it is repeated.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from flowsim.flow.asymptotic.compiled_steps import take_compiled_fast_step
from flowsim.flow.asymptotic.control import POWER_ITERATIONS, extrapolate_radius
from flowsim.flow.cpu.field import can_compile
from flowsim.measures.norms import compute_max_relative_change
from flowsim.models.counts import compute_neuron_gradient
from flowsim.models.network import Network
from flowsim.solvers.base import Problem, column
from flowsim.solvers.chebyshev import Chebyshev, ChebyshevState
from flowsim.solvers.spectral_radius import estimate_spectral_radius
from flowsim.support.arrays import Array, dot_rows, namespace, to_device_of
from flowsim.support.trees import take_rows

_CHEBYSHEV = Chebyshev()


@dataclass(frozen=True)
class FastField:
    """The state is the flattened z, then the integrated residual if there are slow neurons."""

    network: Network
    growth_rate: Array  # (runs, 1, 1, k): g
    scale_rate: Array  # (runs, 1, 1, 1): η
    log_mask: Array | None  # see `RunConstants`
    counts: Array | None  # likewise
    logit_offset: Array | None  # (runs, n, pairs): the slow neurons' logits in x, at σ = 0

    @property
    def use_float32(self) -> bool:
        return self.network.use_float32

    def __call__(self, t: np.ndarray, y: Array) -> Array:
        xp = namespace(y)
        network = self.network
        degree = network.degree or 0
        run_count = len(y)
        weight_count = 3 * network.order * self.growth_rate.shape[-1]
        z = y[:, :weight_count].reshape(run_count, 3, network.order, -1)
        sigma = column(t, z)
        log_scale = self.scale_rate * sigma
        stretch = xp.exp(self.growth_rate * sigma - log_scale)
        x = z * stretch
        offset = self.logit_offset
        if offset is not None:
            offset = offset * xp.exp(-degree * log_scale[..., 0])
        gradient, _, _, residual = compute_neuron_gradient(
            network, x, self.counts, self.log_mask, offset
        )
        counted = x if self.counts is None else x * self.counts
        overlap = dot_rows(counted, gradient)
        if offset is not None:
            overlap = overlap + degree * dot_rows(residual, offset)
        speed = (dot_rows(counted, x) / overlap)[..., None]
        gradient *= speed[..., None] / stretch
        gradient -= self.growth_rate * z
        slope = gradient.reshape(run_count, -1)
        if y.shape[1] == weight_count:
            return slope
        residual = residual * (speed * xp.exp((2 - degree) * log_scale[..., 0]))
        return xp.concatenate([slope, residual.reshape(run_count, -1)], axis=1)

    def take_rows(self, index: np.ndarray) -> Self:
        names = ("growth_rate", "scale_rate", "log_mask", "counts", "logit_offset")
        return replace(self, **{name: take_rows(getattr(self, name), index) for name in names})


class FastPartition(NamedTuple):
    """The fast neurons of a batch, at their true scale."""

    weights: Array  # (rows, 3, n, k)
    eigenvector: Array  # likewise; an estimate of the stiffest direction
    logit_offset: Array | None  # (rows, n, pairs): the slow neurons' logits
    log_mask: Array | None  # (rows, pairs)
    counts: Array | None  # (rows, 1, 1, k)


class StepPlan(NamedTuple):
    """The parameters of one step, on the host. Arrays have shape (rows,) unless stated."""

    step_size: np.ndarray
    growth_rate: np.ndarray  # (rows, k): g
    log_margin_rate: np.ndarray  # d ln q / dσ, where q = −ln L
    start_log_scale: np.ndarray  # ln c
    end_log_scale: np.ndarray
    sensitivity: np.ndarray  # the relative change of the margin over that of the weights


class FastStep(NamedTuple):
    weights: Array
    eigenvector: Array
    # (rows, n, pairs). The slow neurons move by the gradient of its product with their logits.
    integrated_residual: Array | None
    error: np.ndarray  # (rows,)
    evaluations: np.ndarray
    spectral_radius: np.ndarray  # for which the step was stable


def take_fast_step(network: Network, partition: FastPartition, plan: StepPlan) -> FastStep:
    """Return the result of one Runge–Kutta–Chebyshev step of each row of `partition`."""
    weights = partition.weights
    if can_compile(network, weights, is_asymptotic=True):
        return FastStep(*take_compiled_fast_step(network, partition, plan))
    xp = namespace(weights)
    degree = network.degree or 0
    h = plan.step_size
    shape = weights.shape
    row_count = len(h)
    weight_count = math.prod(shape[1:])
    log_scale_change = plan.end_log_scale - plan.start_log_scale
    scale = column(np.exp(plan.start_log_scale), weights)
    growth_rate = to_device_of(plan.growth_rate[:, None, None], weights)
    offset = partition.logit_offset
    if offset is not None:
        offset = offset / scale[..., 0] ** degree
    field = FastField(
        network,
        growth_rate,
        column(log_scale_change / h, weights),
        partition.log_mask,
        partition.counts,
        offset,
    )
    z = (weights / scale).reshape(row_count, -1)
    y = z
    if offset is not None:
        y = xp.concatenate([z, xp.zeros_like(offset).reshape(row_count, -1)], axis=1)
    t = np.zeros(row_count)
    slope = field(t, y)
    radius, eigenvector = estimate_spectral_radius(
        field,
        t,
        z,
        slope[:, :weight_count],
        partition.eigenvector.reshape(row_count, -1),
        POWER_ITERATIONS,
        plan.sensitivity,
    )
    radius = extrapolate_radius(radius, plan.log_margin_rate * h, log_scale_change, degree)

    def measure_error(error: Array, y: Array) -> np.ndarray:
        return compute_max_relative_change(
            error[:, :weight_count].reshape(shape), y[:, :weight_count].reshape(shape)
        )

    problem = Problem(field, t, y, h, radius, measure_error, t)
    trial = _CHEBYSHEV.step(problem, ChebyshevState(slope), h)
    growth = scale * xp.exp(growth_rate * column(h, weights))
    integrated_residual = None
    if offset is not None:
        integrated_residual = trial.y[:, weight_count:].reshape(offset.shape)
        integrated_residual = integrated_residual / scale[..., 0] ** (degree - 2)
    return FastStep(
        trial.y[:, :weight_count].reshape(shape) * growth,
        eigenvector.reshape(shape),
        integrated_residual,
        trial.error,
        trial.evaluations + (1 + POWER_ITERATIONS),
        radius,
    )
