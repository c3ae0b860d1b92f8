"""A network that runs on the CPU kernels wherever those apply."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from flowsim.backends.cpu.parameters import LANES, ModelParameters
from flowsim.models.losses import CrossEntropy, Exponential
from flowsim.models.network import Block, Gradient, Network, sum_arrays
from flowsim.support.arrays import Array, as_contiguous, is_on_host
from flowsim.support.threads import parallel_map

# Above these orders the logits are far larger than a cache, and the array code's blocks are faster.
MAX_ORDER = 64
_MAX_FLOAT32_ORDER = 128
_THREAD_CHUNK_WORK = 8_000_000  # about order³ × the neurons that one thread takes at a time
_MIN_CHUNK_NEURONS = 128  # one thread sums the chunks' logits
# Between these scales of the logits, the weights of a fitted network are well within float32.
_MIN_FLOAT32_SCALE = 1e-6
_MAX_FLOAT32_SCALE = 1e6


class CompiledNetwork(Network):
    has_float32 = True

    @staticmethod
    def supports(network: Network) -> bool:
        """Return whether the kernels implement the loss and the architecture of `network`."""
        is_supported_loss = type(network.loss) in (CrossEntropy, Exponential)
        return is_supported_loss and network.architecture.kernel is not None

    def uses_kernels(self, weights: Array) -> bool:
        """Return whether the kernels will handle `weights` (runs, 3, n, m)."""
        is_small = self.use_float32 or self.order <= MAX_ORDER
        return is_on_host(weights) and is_small and self._is_jit_enabled

    @cached_property
    def _is_jit_enabled(self) -> bool:
        from flowsim.backends.cpu.compiler import is_jit_enabled  # loads Numba

        return is_jit_enabled()

    @cached_property
    def as_float32(self) -> Network:
        network = copy(self)
        is_in_range = _MIN_FLOAT32_SCALE < self.scale < _MAX_FLOAT32_SCALE
        network.use_float32 = is_in_range and self.order <= _MAX_FLOAT32_ORDER
        return network

    @cached_property
    def _kernels(self) -> Any:
        from flowsim.backends.cpu import network_kernels  # loads Numba

        return network_kernels

    @cached_property
    def answer_index(self) -> np.ndarray:
        """The position (pairs,) of each correct logit in the kernels' packed logits."""
        group, lane = np.divmod(np.arange(self.order**2), LANES)
        return (group * self.order + self.table.ravel()) * LANES + lane

    @cached_property
    def model_parameters(self) -> ModelParameters:
        is_bilinear, smoothing_width = self.architecture.kernel or (False, 0.0)
        return ModelParameters(self.order, is_bilinear, smoothing_width, float(self.scale))

    @property
    def precision(self) -> np.ndarray:
        """An empty array with the kernels' dtype."""
        return np.empty(0, np.float32 if self.use_float32 else float)

    def get_kernel_mask(self, log_mask: np.ndarray | None) -> np.ndarray:
        """Return `log_mask` (runs, pairs) as the kernels take it: one row of zeros for None."""
        return np.zeros((1, self.order**2)) if log_mask is None else as_contiguous(log_mask)

    def compute_gradient(
        self, weights: Array, log_mask: Array | None = None, offset: Array | None = None
    ) -> Gradient:
        if not self.uses_kernels(weights):
            return super().compute_gradient(weights, log_mask, offset)
        weights = as_contiguous(weights)
        packed = self._compute_packed_logits(weights)
        if offset is not None:
            packed += self._pack_logits(offset)
        is_exponential = type(self.loss) is Exponential
        losses, lift = self._kernels.compute_losses(
            packed, self.order, self.answer_index, self.get_kernel_mask(log_mask), is_exponential
        )
        residual = None if offset is None else self._unpack_logits(packed)
        return Gradient(self._compute_packed_vjp(weights, packed), losses, lift, residual)

    def compute_logits(self, weights: Array) -> Array:
        if not self.uses_kernels(weights):
            return super().compute_logits(weights)
        return self._unpack_logits(self._compute_packed_logits(as_contiguous(weights)))

    def map_logits[T](self, function: Callable[[Array, Block], T], weights: Array) -> list[T]:
        if not self.uses_kernels(weights):
            return super().map_logits(function, weights)
        return [function(self.compute_logits(weights), self.get_full_block(weights))]

    def compute_vjp(self, weights: Array, residual: Array) -> Array:
        if not self.uses_kernels(weights):
            return super().compute_vjp(weights, residual)
        residual = np.broadcast_to(residual, (len(weights), *residual.shape[1:]))
        return self._compute_packed_vjp(as_contiguous(weights), self._pack_logits(residual))

    def _compute_packed_logits(self, weights: np.ndarray) -> np.ndarray:
        def compute_chunk(neurons: tuple[int, int]) -> np.ndarray:
            model = self.model_parameters
            return self._kernels.compute_logits(weights, *neurons, model, self.precision)

        return sum_arrays(parallel_map(compute_chunk, self._split_neurons(weights)))

    def _compute_packed_vjp(self, weights: np.ndarray, residual: np.ndarray) -> np.ndarray:
        def compute_chunk(neurons: tuple[int, int]) -> None:
            self._kernels.compute_vjp(weights, *neurons, self.model_parameters, residual, out)

        out = np.empty(weights.shape)
        list(parallel_map(compute_chunk, self._split_neurons(weights)))
        return out

    def _unpack_logits(self, packed: np.ndarray) -> np.ndarray:
        n = self.order
        logits = packed.reshape(-1, -(-n * n // LANES), n, LANES).swapaxes(1, 2)
        return logits.reshape(len(logits), n, -1)[..., : n * n].astype(float, order="C")

    def _pack_logits(self, logits: np.ndarray) -> np.ndarray:
        run_count, n, pair_count = logits.shape
        padded = np.zeros((run_count, n, pair_count + -pair_count % LANES), self.precision.dtype)
        padded[..., :pair_count] = logits
        return padded.reshape(run_count, n, -1, LANES).swapaxes(1, 2).ravel()

    def _split_neurons(self, weights: np.ndarray) -> list[tuple[int, int]]:
        """Return ranges of neurons. Neither they nor the rounding depend on the number of cores."""
        n, width = weights.shape[2:]
        max_count = max(2, width // _MIN_CHUNK_NEURONS)
        count = max(1, min((n + 16) * n * n * width // _THREAD_CHUNK_WORK, max_count))
        size = -(-width // (count * LANES)) * LANES
        return [(start, min(width, start + size)) for start in range(0, width, size)]
