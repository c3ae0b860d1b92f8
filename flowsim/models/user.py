"""A user's activation, architecture or loss: torch functions, differentiated by autograd."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowsim.models.architectures import Architecture
from flowsim.models.losses import Loss, Losses
from flowsim.models.network import Block, Gradient, Network
from flowsim.support.arrays import Array, is_on_host, namespace, stack_rows
from flowsim.support.errors import InputError
from flowsim.support.user_values import UserValue

# Relative. A vectorised function may round an element differently when it is evaluated alone.
_ELEMENTWISE_TOLERANCE = 1e-9

type Vjp = Callable[[Array], list[Array]]  # the output's cotangent ↦ the inputs' cotangents


class UserFunction:
    """A torch function on numpy arrays or tensors. Every error names its setting and function."""

    def __init__(self, setting: str, function: UserValue) -> None:
        self._setting = setting
        self._function = function
        # A rejected step may produce a NaN, so that is recorded instead of raised.
        self.nonfinite_message: str | None = None

    def make_error(self, problem: str) -> InputError:
        """Return the error that says this function has `problem`, a verb phrase."""
        return InputError(f"the {self._setting} {self._function} {problem}")

    def __call__(
        self, output_shape: Sequence[int], inputs: Sequence[Array], *constants: Array
    ) -> tuple[Array, Vjp]:
        """Return f(*`inputs`, *`constants`), of `output_shape`, and its vector-Jacobian product."""
        import torch

        if self._function.value is None:
            raise self.make_error(
                f"is not stored with the run; pass it in Python as {self._setting}=..."
            )
        leaves = [_to_tensor(array).requires_grad_() for array in inputs]
        try:
            with torch.enable_grad():
                value = self._function.value(*leaves, *map(_to_tensor, constants))
        except Exception as error:
            raise self.make_error(
                f"raised {type(error).__name__}: {error}; it gets float64 tensors, and must use "
                "torch functions that have a gradient and do not modify their arguments"
            ) from error
        self._check_output(value, tuple(output_shape))

        def convert_result(tensor: Array, label: str) -> Array:
            array = tensor.detach().numpy() if is_on_host(inputs[0]) else tensor.detach()
            if not (abs(array.sum()) < np.inf or self.nonfinite_message):
                error = self.make_error(f"has a {label} that is NaN or infinite")
                self.nonfinite_message = str(error)
            return array

        def compute_vjp(cotangent: Array) -> list[Array]:
            try:
                gradients = torch.autograd.grad(
                    value, leaves, _to_tensor(cotangent), materialize_grads=True
                )
            except RuntimeError as error:
                raise self.make_error(f"has no gradient: {error}") from error
            return [convert_result(gradient, "gradient") for gradient in gradients]

        return convert_result(value, "value"), compute_vjp

    def _check_output(self, value: Any, shape: tuple[int, ...]) -> None:
        import torch

        if not isinstance(value, torch.Tensor) or value.shape != shape:
            actual = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise self.make_error(f"must return a tensor of shape {shape}, not {actual}")
        if not value.requires_grad:
            raise self.make_error("has no gradient; use torch functions, without detach or numpy")
        if value.dtype != torch.float64:
            raise self.make_error(f"returns {value.dtype}; the solvers need float64 throughout")


class UserActivation(Architecture):
    """h = σ(u + v). It is an architecture, since `backward` uses the graph from `forward`."""

    def __init__(self, function: UserFunction) -> None:
        self.function = function
        self._last_call = threading.local()
        self._is_checked = False

    def forward(self, u: Array, v: Array, scratch: Array, out: Array) -> None:
        x = u + v  # not in `scratch`: autograd rejects an input whose buffer is overwritten
        out[...], self._last_call.compute_vjp = self.function(x.shape, [x])
        if not self._is_checked:
            self._require_elementwise(x[:1, :1, :1, :1], out[:1, :1, :1, :1])
            self._is_checked = True

    def backward(self, cotangent: Array, u: Array, v: Array, scratch: Array, weights: Array) -> Any:
        (input_cotangent,) = self._last_call.compute_vjp(cotangent)
        return input_cotangent, input_cotangent

    def _require_elementwise(self, element: Array, expected: Array) -> None:
        """Check that σ of `element` alone is `expected`, its value within the whole array."""
        actual, _ = self.function(element.shape, [element])
        if (abs(actual - expected) > _ELEMENTWISE_TOLERANCE * abs(expected)).any():
            raise self.function.make_error("is not elementwise, or is random")


class UserLoss(Loss):
    """f(logits (pairs, n), answers (pairs,)) is the mean loss L, which every pair is assigned."""

    needs_all_pairs = True

    def __init__(self, function: UserFunction) -> None:
        self.function = function

    def __call__(self, logits: Array, correct: Array, excluded: Array | None) -> Losses:
        xp = namespace(logits)
        _, order, pair_count = logits.shape
        losses = xp.zeros_like(logits[:, 0])
        for run, answers in enumerate(correct // pair_count % order):
            pairs = slice(None) if excluded is None else excluded[run] == 0
            train_logits = _copy_contiguous(logits[run].mT[pairs])
            loss, compute_vjp = self.function((), [train_logits], answers[pairs])
            losses[run, pairs] = loss
            logits[run] *= 0  # keeps any NaN
            logits[run].mT[pairs] = compute_vjp(xp.ones_like(loss))[0] * len(train_logits)
        return Losses(xp.zeros_like(losses[:, :1]), losses, logits)


class UserNetwork(Network):
    """f(u, v, w), each (m, n), gives all logits (a, b, c) at once. Its neurons may interact."""

    def compute_logits(self, weights: Array) -> Array:
        return self._compute_logits_and_vjps(weights)[0]

    def map_logits[T](self, function: Callable[[Array, Block], T], weights: Array) -> list[T]:
        return [function(self.compute_logits(weights), self.get_full_block(weights))]

    def compute_gradient(
        self, weights: Array, log_mask: Array | None = None, offset: Array | None = None
    ) -> Gradient:
        logits, vjps = self._compute_logits_and_vjps(weights)
        lift, losses, residual = self.loss(logits, self.get_full_block(weights).correct, log_mask)
        cotangents = (self.scale * residual).mT.reshape(-1, self.order, self.order, self.order)
        gradient = namespace(weights).empty_like(weights)
        for run, cotangent in enumerate(cotangents):
            gradient[run] = stack_rows(vjps[run](cotangent)).mT
        return Gradient(gradient, losses, lift, None)

    def _compute_logits_and_vjps(self, weights: Array) -> tuple[Array, tuple[Vjp, ...]]:
        order = self.order
        function = self.functions["architecture"]
        results = [function((order,) * 3, list(_copy_contiguous(run.mT))) for run in weights]
        values, vjps = zip(*results, strict=True)
        logits = stack_rows(values).reshape(-1, order**2, order).mT * self.scale
        return _copy_contiguous(logits), vjps


def _to_tensor(array: Array) -> Array:
    import torch

    return torch.from_numpy(np.require(array, None, "W")) if is_on_host(array) else array.detach()


def _copy_contiguous(array: Array) -> Array:
    """Return a C-contiguous copy of `array`, which torch's `view` requires."""
    return array.copy() if is_on_host(array) else array.contiguous().clone()
