"""The two-layer network f(a,b,c) = Σ_i h(u_i(a), v_i(b)) w_i(c), and its gradient in closed form.

The work is three matrix products. It is split into blocks of rows a, and wide blocks into tiles of
neurons, so that the n² × m hidden layer stays in cache and is never allocated whole. Logits have
shape (runs, answers c, pairs), with the pair (a, b) at index a·n + b.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from flowsim.models.architectures import Architecture
from flowsim.models.losses import Loss
from flowsim.support.arrays import Array, allocate_aligned, is_on_host, namespace, to_device_of
from flowsim.support.threads import parallel_map

LOSS_WIDTH = 70  # the softmax costs as much as this many neurons
_HOST_TILE_SIZE = 160_000  # hidden values per tile, so that it fits a CPU's cache
_DEVICE_TILE_SIZE = 2**27  # hidden values per block on a GPU: 1 GB
# Tiles with fewer pairs or neurons make inefficient matrix products.
_MIN_TILE_PAIRS = 1024
_MIN_TILE_NEURONS = 256
_MIN_PARALLEL_TILES = 8  # from which threads share a small table's tiles, instead of its blocks
_CACHE_LINE_VALUES = 8  # in float64
_MAX_CACHED_SHAPES = 256  # a run's active width changes, so the cache of blocks needs a bound


class Gradient(NamedTuple):
    """Each pair's loss, and the derivatives of their sum, all multiplied by e^lift.

    So ∇ ln L = gradient / Σ losses at any margin, and ln L = ln(mean of losses) − lift.
    """

    gradient: Array  # (runs, 3, n, m)
    losses: Array  # (runs, pairs)
    lift: Array  # (runs, 1)
    residual: Array | None  # (runs, answers, pairs), if the logits had an offset


class Block:
    """The pairs (a, b) with a in `rows`, for weights of one shape (runs, 3, n, m)."""

    def __init__(
        self, table: np.ndarray, rows: slice, weights: Array, derivative_scale: float = 1
    ) -> None:
        run_count, _, order, width = weights.shape
        self.rows = rows
        self.row_count = rows.stop - rows.start
        self.pairs = slice(rows.start * order, rows.stop * order)
        pair_count = self.row_count * order
        answers = table[rows].ravel() + order * np.arange(run_count)[:, None]
        # (runs, pairs): the index of each correct logit in the block's flattened logits
        self.correct = to_device_of(answers * pair_count + np.arange(pair_count), weights)
        # Products with these vectors are faster than sums, and also apply `derivative_scale`.
        self.sum_over_a = to_device_of(np.full(self.row_count, float(derivative_scale)), weights)
        self.sum_over_b = to_device_of(np.full(order, float(derivative_scale)), weights)
        tile_width = _HOST_TILE_SIZE // pair_count // _CACHE_LINE_VALUES * _CACHE_LINE_VALUES
        tile_width = max(_MIN_TILE_NEURONS, tile_width)
        if width < 2 * tile_width or not is_on_host(weights):
            tile_width = width
        self.tiles = [slice(start, start + tile_width) for start in range(0, width, tile_width)]


class _TileBuffers(NamedTuple):
    scratch: Array  # (runs, a, b, neurons), for the architecture
    hidden: Array  # (runs, a, b, neurons)
    hidden_by_pair: Array  # a view of `hidden` as (runs, pairs, neurons)


class _ThreadBuffers(threading.local):
    """Reusable memory for each thread. New arrays of this size would cost a fault per page."""

    def __init__(self) -> None:
        self._memory: Array = None
        self._buffers: _TileBuffers | None = None

    def get_buffers(self, shape: tuple[int, ...], reference: Array) -> _TileBuffers:
        """Return buffers of `shape` (runs, a, b, neurons), on the device of `reference`."""
        if self._buffers is None or self._buffers.hidden.shape != shape:
            size = math.prod(shape)
            if self._memory is None or self._memory.shape[1] < size:
                self._memory = allocate_aligned((2, size + -size % _CACHE_LINE_VALUES), reference)
            scratch, hidden = (half[:size].reshape(shape) for half in self._memory)
            self._buffers = _TileBuffers(scratch, hidden, hidden.reshape(shape[0], -1, shape[-1]))
        return self._buffers


class Network:
    """The logits and their derivatives on one device, for any number of runs and neurons."""

    has_float32 = False  # whether `as_float32` can differ from this network
    use_float32 = False  # whether it computes in float32. Its arguments and results are float64.

    def __init__(
        self, table: np.ndarray, architecture: Architecture, loss: Loss, scale: float = 1.0
    ) -> None:
        """`table` (n, n) is the group's multiplication table, and `scale` multiplies the logits."""
        self.table = table
        self.architecture = architecture
        self.loss = loss
        self.scale = scale
        self.order = len(table)
        self.degree = architecture.degree
        self.is_nonsmooth = architecture.is_nonsmooth
        # The architecture's bound holds for a loss whose gradient is an average over logit gaps.
        self.force = scale * architecture.force if loss.asymptotic_form else math.inf
        self.functions: dict[str, Any] = {}  # setting → the `UserFunction` that it gives
        self._blocks_by_shape: dict[tuple[int, ...], list[Block]] = {}
        self._thread_buffers = _ThreadBuffers()

    def get_nan_message(self) -> str | None:
        """Return which user function has produced a NaN or an infinity, or None."""
        messages = (function.nonfinite_message for function in self.functions.values())
        return next(filter(None, messages), None)

    @property
    def as_float32(self) -> "Network":
        """The same network, in float32 if that is faster."""
        return self

    def replace_loss(self, loss: Any) -> Self:
        """Return this network with `loss`, another form of its loss such as the asymptotic one."""
        network = type(self)(self.table, self.architecture, loss, self.scale)
        network.force = self.force
        return network

    def get_full_block(self, weights: Array) -> Block:
        """Return the block of all pairs, for `weights` (runs, 3, n, m)."""
        key = (len(weights),)
        if (blocks := self._blocks_by_shape.get(key)) is None:
            blocks = [Block(self.table, slice(0, self.order), weights)]
            self._blocks_by_shape[key] = blocks
        return blocks[0]

    def map_logits[T](self, function: Callable[[Array, Block], T], weights: Array) -> list[T]:
        """Return `function(logits, block)` for each block, at `weights` (runs, 3, n, m).

        `function` may overwrite the block's logits (runs, answers, pairs).
        """

        def apply_to_block(block: Block) -> T:
            return function(self._compute_block_logits(weights, block), block)

        return list(self._map_blocks(apply_to_block, weights))

    def compute_gradient(
        self, weights: Array, log_mask: Array | None = None, offset: Array | None = None
    ) -> Gradient:
        """Return the losses and their gradient at `weights` (runs, 3, n, m).

        `log_mask` (runs, pairs) is 0 for a training pair and −∞ for the others. `offset` (runs,
        answers, pairs) is added to the logits, and then the result includes their residual.
        """

        def compute_block(block: Block) -> Gradient:
            logits = self._compute_block_logits(weights, block)
            if offset is not None:
                logits += offset[:, :, block.pairs]
            block_mask = None if log_mask is None else log_mask[:, block.pairs]
            lift, losses, residual = self.loss(logits, block.correct, block_mask)
            gradient = self._compute_block_vjp(weights, block, residual, len(block.tiles) == 1)
            return Gradient(gradient, losses, lift, None if offset is None else residual)

        blocks = self._get_blocks(weights)
        if len(blocks) == 1:
            return compute_block(blocks[0])
        return _merge_gradients(self._map_blocks(compute_block, weights))

    def compute_logits(self, weights: Array) -> Array:
        """Return the logits (runs, answers, pairs) at `weights` (runs, 3, n, m)."""
        blocks = self._map_blocks(lambda block: self._compute_block_logits(weights, block), weights)
        return namespace(weights).concatenate(list(blocks), axis=2)

    def compute_vjp(self, weights: Array, residual: Array) -> Array:
        """Return ∇⟨`residual` (runs, answers, pairs), logits⟩ at `weights` (runs, 3, n, m)."""

        def compute_block(block: Block) -> Array:
            return self._compute_block_vjp(weights, block, residual[:, :, block.pairs], False)

        return sum_arrays(self._map_blocks(compute_block, weights))

    def _get_blocks(self, weights: Array) -> list[Block]:
        """Return the blocks. Neither they nor the rounding depend on the number of cores."""
        if (blocks := self._blocks_by_shape.get(weights.shape)) is None:
            block_count = -(-self.order // self._choose_block_row_count(weights))
            edges = [self.order * k // block_count for k in range(block_count + 1)]
            blocks = [
                Block(self.table, rows, weights, self.architecture.derivative_scale)
                for rows in map(slice, edges, edges[1:])
            ]
            if len(self._blocks_by_shape) > _MAX_CACHED_SHAPES:
                self._blocks_by_shape.clear()
            self._blocks_by_shape[weights.shape] = blocks
        return blocks

    def _choose_block_row_count(self, weights: Array) -> int:
        run_count, _, order, width = weights.shape
        if self.loss.needs_all_pairs:
            return order
        if not is_on_host(weights):
            return max(1, _DEVICE_TILE_SIZE // (run_count * order * max(width, order)))
        if (
            order**2 <= _MIN_TILE_PAIRS
            and order**2 * width >= _MIN_PARALLEL_TILES * _HOST_TILE_SIZE
        ):
            return order  # the threads share the tiles, and have no gradients to sum
        min_row_count = min(-(-_MIN_TILE_PAIRS // order), -(-order // 2))
        return max(min_row_count, _HOST_TILE_SIZE // (order * max(width + LOSS_WIDTH, order)))

    def _map_blocks[T](self, function: Callable[[Block], T], weights: Array) -> Iterator[T]:
        return (parallel_map if is_on_host(weights) else map)(function, self._get_blocks(weights))

    def _compute_block_logits(self, weights: Array, block: Block) -> Array:
        def compute_tile(neurons: slice) -> Array:
            tile = weights[..., neurons]
            return tile[:, 2] @ self._compute_hidden(tile, block, False).hidden_by_pair.mT

        logits = sum_arrays(parallel_map(compute_tile, block.tiles))
        return logits if self.scale == 1 else logits * self.scale

    def _compute_hidden(self, tile: Array, block: Block, is_cached: bool) -> _TileBuffers:
        """Return this thread's buffers with the hidden layer, which `is_cached` there already."""
        run_count, _, order, width = tile.shape
        buffers = self._thread_buffers.get_buffers((run_count, block.row_count, order, width), tile)
        if not is_cached:
            u = tile[:, 0, block.rows, None]
            v = tile[:, 1, None]
            self.architecture.forward(u, v, buffers.scratch, buffers.hidden)
        return buffers

    def _compute_block_vjp(
        self, weights: Array, block: Block, residual: Array, is_hidden_cached: bool
    ) -> Array:
        xp = namespace(weights)
        gradient = xp.empty_like(weights)
        if self.scale != 1:
            residual = residual * self.scale
        if block.row_count < self.order:
            gradient[:, 0] = 0

        def compute_tile(neurons: slice) -> None:
            tile = weights[..., neurons]
            out = gradient[..., neurons]
            run_count, _, order, width = tile.shape
            buffers = self._compute_hidden(tile, block, is_hidden_cached)
            xp.matmul(residual, buffers.hidden_by_pair, out=out[:, 2])
            # The hidden layer is no longer needed, so its cotangent overwrites it.
            xp.matmul(residual.mT, tile[:, 2], out=buffers.hidden_by_pair)
            u_cotangent, v_cotangent = self.architecture.backward(
                buffers.hidden,
                tile[:, 0, block.rows, None],
                tile[:, 1, None],
                buffers.scratch,
                tile,
            )
            out[:, 0, block.rows] = block.sum_over_b @ u_cotangent
            v_gradient = block.sum_over_a @ v_cotangent.reshape(run_count, -1, order * width)
            out[:, 1] = v_gradient.reshape(run_count, order, -1)

        list(parallel_map(compute_tile, block.tiles))
        return gradient


def sum_arrays(arrays: Iterator[Array]) -> Array:
    """Return the sum of `arrays`, accumulated in the first of them."""
    total = next(arrays)
    for array in arrays:
        total += array
    return total


def _merge_gradients(block_results: Iterator[Gradient]) -> Gradient:
    """Merge `block_results` at the least of their lifts, with two gradients in memory at a time."""
    first = next(block_results)
    gradient = first.gradient
    lift = first.lift
    results = [first]
    xp = namespace(gradient)
    for result in block_results:
        block_gradient = result.gradient
        # Every lift is 0 until the network fits the table.
        if not (is_on_host(lift) and (lift == result.lift).all()):
            min_lift = xp.minimum(lift, result.lift)
            gradient *= xp.exp(min_lift - lift)[:, :, None, None]
            block_gradient *= xp.exp(min_lift - result.lift)[:, :, None, None]
            lift = min_lift
        gradient += block_gradient
        results.append(result._replace(gradient=None))
    scaled = [(result, xp.exp(lift - result.lift)) for result in results]
    losses = xp.concatenate([result.losses * factor for result, factor in scaled], axis=1)
    if first.residual is None:
        return Gradient(gradient, losses, lift, None)
    residuals = [result.residual * factor[:, None] for result, factor in scaled]
    return Gradient(gradient, losses, lift, xp.concatenate(residuals, axis=2))
