"""Activations σ, with their derivatives."""

import math
from typing import Any, ClassVar, NamedTuple

from flowsim.support.arrays import Array, namespace


class KernelOptions(NamedTuple):
    """What selects a hidden layer in the CPU kernels."""

    is_bilinear: bool
    smoothing_width: float = -1.0  # ReLU's; negative for a polynomial


class Activation:
    """σ′(x) = `derivative_scale` · `slope`(x). `Architecture` describes the shared attributes."""

    SETTINGS: ClassVar[tuple[str, ...]] = ()  # those that its constructor takes
    degree: int | None = None  # σ(cx) = c^degree σ(x) for c > 0, if there is such a power
    force = math.inf
    derivative_scale = 1.0
    is_nonsmooth = False
    quadratic_coefficient = 0.0  # σ″(0)/2, if there is no degree
    kernel: KernelOptions | None = None
    curvature: Any = None  # x ↦ σ″(x)

    def value(self, x: Array, out: Array) -> Array:
        """Write σ(`x`) to `out`, both (runs, a, b, neurons), and return `out`."""
        raise NotImplementedError

    def slope(self, x: Array, weights: Array) -> Array:
        """Return σ′(`x`) / `derivative_scale`, for the neurons with `weights` (runs, 3, n, m)."""
        raise NotImplementedError


class Quadratic(Activation):
    """σ(x) = x²."""

    degree = 2
    force = math.sqrt(32 / 3)
    derivative_scale = 2.0
    kernel = KernelOptions(is_bilinear=False)

    def value(self, x: Array, out: Array) -> Array:
        return namespace(x).square(x, out=out)

    def slope(self, x: Array, weights: Array) -> Array:
        return x

    def curvature(self, x: Array) -> Array:
        return namespace(x).full_like(x, 2.0)


class Softplus(Activation):
    """σ(x) = ln(1 + e^(βx)) / β."""

    SETTINGS = ("beta",)

    def __init__(self, beta: float = 1.0) -> None:
        self._beta = beta
        self.quadratic_coefficient = beta / 8

    def value(self, x: Array, out: Array) -> Array:
        xp = namespace(x)
        correction = xp.log1p(xp.exp(-self._beta * abs(x)))
        if self._beta != 1:
            correction /= self._beta
        return xp.add(xp.clamp_min(x, 0.0), correction, out=out)

    def slope(self, x: Array, weights: Array) -> Array:
        return 1 / (1 + namespace(x).exp(-self._beta * x))

    def curvature(self, x: Array) -> Array:
        return self._beta * self.slope(x, None) * self.slope(-x, None)


class Relu(Activation):
    """σ(x) = max(x, 0), with σ′(0) = 0 or a smoothed derivative.

    The smoothed derivative rises linearly from 0 to 1 where |x| is below the smoothing width times
    the neuron's RMS weight. Where the true flow slides along a kink, the smoothed one stays inside
    that interval, and it tends to Filippov's solution as the width goes to 0. There is no
    `curvature`: a Jacobian would be outdated at once, and Radau's error estimate then wrong.
    """

    SETTINGS = ("smoothing_width",)
    degree = 1
    is_nonsmooth = True

    def __init__(self, smoothing_width: float = 0.0) -> None:
        self._smoothing_width = smoothing_width
        self.kernel = KernelOptions(False, float(self._smoothing_width))

    def value(self, x: Array, out: Array) -> Array:
        return namespace(x).clamp_min(x, 0.0, out=out)

    def slope(self, x: Array, weights: Array) -> Array:
        if not self._smoothing_width:
            return x > 0
        xp = namespace(x)
        rms_weight = xp.sqrt(xp.square(weights).mean(axis=(1, 2), keepdims=True))
        ramp = x * (0.5 / (self._smoothing_width * rms_weight + 1e-300))
        ramp += 0.5
        return xp.clip(ramp, 0, 1, out=ramp)
