"""The gradient flow's field in the clock ℓ = ln(1 + t)."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from flowsim.backends.cpu.parameters import (
    NEURON_COUNT,
    NEURON_DAMPING,
    NEURON_LOG_SCALE,
    NEURON_PARAMETER_COUNT,
    NEURON_SCALE_RATE,
)
from flowsim.flow.cpu.field import CompiledField, create_field_parameters
from flowsim.flow.scaling import Scaling
from flowsim.models.counts import compute_neuron_gradient
from flowsim.models.hessian import compute_hessian
from flowsim.models.network import Network
from flowsim.solvers.base import column
from flowsim.support.arrays import Array, namespace, to_device_of, to_host
from flowsim.support.trees import take_rows

if TYPE_CHECKING:
    from flowsim.solvers.jacobian import Jacobian

# The least scale passed to the network: negligible in the logits, and its cube is not subnormal.
_MIN_LOG_SCALE = math.log(1e-60)
_MIN_LOG_GAIN = -200.0  # avoids denormal numbers, which are slow


@dataclass(frozen=True)
class GradientField:
    """dθ/dℓ = −e^ℓ ∇L. The factors e^ℓ and L are combined as logarithms, to avoid overflow."""

    network: Network
    width: int
    run_count: int
    pair_count: int  # training pairs
    penalty: float
    log_mask: Array | None = None  # see `RunConstants`
    counts: Array | None = None  # likewise
    scaling: Scaling | None = None  # with it, the field is that of y and not of θ

    @property
    def use_float32(self) -> bool:
        return self.network.use_float32

    def __call__(self, t: np.ndarray, y: Array) -> Array:
        xp = namespace(y)
        clock = column(t, y)
        theta, gain, damping = self._remove_scaling(t, y)
        velocity, _, lift, _ = compute_neuron_gradient(
            self.network, theta, self.counts, self.log_mask
        )
        velocity *= xp.exp(clock - lift[:, :, None, None]) * (gain / -self.pair_count)
        if self.penalty:
            velocity -= damping * xp.exp(clock) * y
        return velocity

    def take_rows(self, index: np.ndarray) -> Self:
        return replace(
            self,
            run_count=len(index),
            log_mask=take_rows(self.log_mask, index),
            counts=take_rows(self.counts, index),
            scaling=take_rows(self.scaling, index),
        )

    def compile(self) -> CompiledField:
        """Return the same field on the CPU kernels."""
        neurons = np.zeros((self.run_count, NEURON_PARAMETER_COUNT, self.width))
        neurons[:, NEURON_DAMPING] = 2 * self.penalty
        neurons[:, NEURON_COUNT] = 1 if self.counts is None else self.counts[:, 0, 0]
        if self.scaling:
            neurons[:, NEURON_LOG_SCALE] = self.scaling.log_scale
            neurons[:, NEURON_SCALE_RATE] -= self.scaling.rate
            neurons[:, NEURON_DAMPING] -= self.scaling.rate
        parameters = create_field_parameters(
            self.network,
            neurons,
            self.log_mask,
            gradient_factor=self.network.order**2 / self.pair_count,
            has_decay=self.penalty > 0,
            reference_time=self.scaling.reference_time if self.scaling else None,
        )
        return CompiledField(self, parameters)

    def compute_jacobian(self, t: float, y: Array) -> "Jacobian":
        """Return the Jacobian at `y` (1, 3, n, m) on the host, with a block for each neuron.

        A scaled neuron's coupling to the others is left as it is for θ. It vanishes with the
        neuron, and Newton's iteration does not need it exactly.
        """
        from flowsim.solvers.jacobian import Jacobian  # imported lazily, since it loads SciPy

        theta, gain, damping = map(to_host, self._remove_scaling(np.array([t]), y))
        blocks, factor, lift = compute_hessian(self.network, theta, to_host(self.log_mask))
        speed = np.exp(t - lift) / self.pair_count * (np.reshape(gain, (-1, 1, 1)) > 0)
        blocks *= speed
        factor *= np.sqrt(speed)
        if self.penalty:
            blocks += np.reshape(damping, (-1, 1, 1)) * math.exp(t) * np.eye(blocks.shape[1])
        return Jacobian(blocks, factor)

    def _remove_scaling(self, t: np.ndarray, y: Array) -> tuple[Array, Array, Array]:
        """Return θ, b and d in dy/dt = −b g(θ) − d y, where g is the gradient without the penalty.

        Under a fixed residual, g has one less than the logits' degree. Softplus has no degree, and
        its neurons are scaled only while their gradient is negligible, so b = 0 for them.
        """
        if self.scaling is None:
            return y, 1, 2 * self.penalty
        xp = namespace(y)
        degree = self.network.degree
        if not self._device_scaling:
            self._device_scaling.append(to_device_of(self.scaling.parameters[:, :, None], y))
        initial_log_scale = self._device_scaling[0][:, :1]
        rate = self._device_scaling[0][:, 1:]
        log_scale = initial_log_scale - rate * column(self.scaling.compute_elapsed_time(t), y)
        visible_log_scale = xp.clamp_min(log_scale, _MIN_LOG_SCALE)
        if degree is None:
            gain = initial_log_scale == 0
        else:
            log_gain = (degree - 2) * log_scale - (degree - 1) * visible_log_scale
            gain = xp.exp(xp.clamp_min(log_gain, _MIN_LOG_GAIN))
        return xp.exp(visible_log_scale) * y, gain, 2 * self.penalty - rate

    @cached_property
    def _device_scaling(self) -> list[Array]:
        """Holds the scaling's parameters once they have been copied to the device."""
        return []
