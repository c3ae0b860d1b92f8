"""How a neuron's activity h depends on u(a) and v(b), in f(a,b,c) = Σ_i h(u_i(a), v_i(b)) w_i(c).

`u` has shape (runs, a, 1, neurons), `v` (runs, 1, b, neurons), and h (runs, a, b, neurons).
"""

import math
from typing import Any, ClassVar

from flowsim.models.activations import Activation, KernelOptions, Quadratic, Relu
from flowsim.support.arrays import Array, namespace


class Architecture:
    """A subclass defines `hidden` and `partials`. `curvatures` enables the implicit solver."""

    SETTINGS: ClassVar[tuple[str, ...]] = ()  # those that its constructor takes
    degree: int | None = None  # p, if the logits are homogeneous of degree p in a neuron
    # In a neuron of norm r, the gradient of a gap between two logits is at most force · r^(p − 1).
    # With p > 2, this bounds the remaining change of the neuron, and so gives a limit.
    force = math.inf
    is_nonsmooth = False
    cubic_coefficient = 0.0  # h_uv(0, 0) / 2, if h is not homogeneous
    kernel: KernelOptions | None = None  # if the CPU kernels implement h
    derivative_scale = 1.0  # `backward` omits this factor, which the sums after it apply at no cost
    curvatures: Any = None  # (u, v) ↦ h_uu, h_uv, h_vv

    def hidden(self, u: Array, v: Array) -> Array:
        """Return h(`u`, `v`)."""
        raise NotImplementedError

    def partials(self, u: Array, v: Array) -> tuple[Array, Array]:
        """Return h_u and h_v at `u` and `v`."""
        raise NotImplementedError

    def forward(self, u: Array, v: Array, scratch: Array, out: Array) -> None:
        """Write h(`u`, `v`) to `out`. `scratch`, of the same shape, is preserved for `backward`."""
        out[...] = self.hidden(u, v)

    def backward(self, cotangent: Array, u: Array, v: Array, scratch: Array, weights: Array) -> Any:
        """Return `cotangent` · h_u and `cotangent` · h_v at `u` and `v`, over `derivative_scale`.

        `cotangent` has the shape of h, and may be overwritten. `scratch` is as `forward` left it.
        `weights` (runs, 3, n, neurons) are all the weights of these neurons.
        """
        return [cotangent * partial for partial in self.partials(u, v)]


class Additive(Architecture):
    """h = σ(u + v)."""

    SETTINGS = ("activation",)

    def __init__(self, activation: Activation) -> None:
        self._activation = activation
        self.degree = activation.degree and activation.degree + 1
        self.force = activation.force
        self.is_nonsmooth = activation.is_nonsmooth
        self.cubic_coefficient = activation.quadratic_coefficient
        self.derivative_scale = activation.derivative_scale
        # The kernels would ignore a subclass's methods.
        self.kernel = activation.kernel if type(activation) in (Quadratic, Relu) else None
        if activation.curvature:
            self.curvatures = lambda u, v: [activation.curvature(u + v)] * 3

    def hidden(self, u: Array, v: Array) -> Array:
        x = u + v
        return self._activation.value(x, namespace(x).empty_like(x))

    def partials(self, u: Array, v: Array) -> tuple[Array, Array]:
        derivative = self.derivative_scale * self._activation.slope(u + v, None)
        return derivative, derivative

    def forward(self, u: Array, v: Array, scratch: Array, out: Array) -> None:
        self._activation.value(namespace(u).add(u, v, out=scratch), out)

    def backward(self, cotangent: Array, u: Array, v: Array, scratch: Array, weights: Array) -> Any:
        cotangent *= self._activation.slope(scratch, weights)
        return cotangent, cotangent


class Bilinear(Architecture):
    """h = uv."""

    degree = 3
    force = math.sqrt(2 / 3)  # a gap's squared gradient is at most 2(u²v² + v²w² + w²u²) ≤ 2r⁴/3
    kernel = KernelOptions(is_bilinear=True)

    def hidden(self, u: Array, v: Array) -> Array:
        return u * v

    def partials(self, u: Array, v: Array) -> tuple[Array, Array]:
        return v, u

    def curvatures(self, u: Array, v: Array) -> tuple[float, float, float]:
        return 0.0, 1.0, 0.0
