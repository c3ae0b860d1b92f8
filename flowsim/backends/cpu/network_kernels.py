"""The network's logits, loss and gradient for small groups, in either precision.

They compute what `models.network` and `models.losses` do, and are tested against those. The work
proceeds by *tiles* of 16 neurons, each stored as (3n, 16) consecutive numbers. *Packed logits* have
the layout (pairs / 16, n, 16). Both are padded with zeros. `tile_scratch` holds a tile's
activities, and then its gradient. An array named `precision` is used only for its dtype.
"""

import math
from typing import Any

import numpy as np

from flowsim.backends.cpu import simd
from flowsim.backends.cpu.compiler import allocating_helper, compiled, helper
from flowsim.backends.cpu.parameters import LANES, ModelParameters
from flowsim.backends.cpu.simd import BLOCK, exp, fill, load, load_masked, store, store_masked

PAIR_SUM_ROWS = 4  # of the scratch array of `apply_softmax`


@helper
def pad_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of `LANES`."""
    return (count + LANES - 1) // LANES * LANES


@allocating_helper
def allocate_zeros(size: int, precision: np.ndarray) -> np.ndarray:
    """Return `size` zeros that start on a cache line."""
    memory = np.zeros(size + LANES, precision.dtype)
    start = -np.intp(memory.ctypes.data) % 64 // memory.itemsize
    return memory[start : start + size]


@helper
def get_tile_scratch_size(n: int) -> int:
    """Return the length of `tile_scratch` for a group of order `n`."""
    return (pad_to_lanes(n * n) + 3 * n + BLOCK) * LANES


@helper
def fill_zeros(array: np.ndarray) -> None:
    """Clear `array`, whose length is a multiple of `LANES`."""
    for k in range(0, len(array), LANES):
        store(array, k, 0.0)


@helper
def pack_tile(source: np.ndarray, row_count: int, width: int, first: int, out: np.ndarray) -> None:
    """Copy the 16 columns from `first` on of `source` (row_count, width) to `out`."""
    for row in range(row_count):
        store(out, row * LANES, load_masked(source, row * width + first, width - first))


@helper
def pack_columns(source: np.ndarray, row_count: int, width: int, out: np.ndarray) -> None:
    """Copy `source` (row_count, width) to `out`, in tiles of 16 columns."""
    for row in range(row_count):
        for first in range(0, width, LANES):
            values = load_masked(source, row * width + first, width - first)
            store(out, first * row_count + row * LANES, values)


@helper
def unpack_columns(source: np.ndarray, row_count: int, width: int, out: np.ndarray) -> None:
    """Undo `pack_columns`."""
    for row in range(row_count):
        for first in range(0, width, LANES):
            values = load(source, first * row_count + row * LANES)
            store_masked(out, row * width + first, width - first, values)


@helper
def sum_tile_squares(x: np.ndarray, start: int, n: int) -> Any:
    """Return the squared norms of the neurons of the tile at `start` of `x`."""
    sums = fill(x, 0.0)
    for k in range(start, start + 3 * n * LANES, LANES):
        sums += load(x, k) * load(x, k)
    return sums


@helper
def _compute_activities(x: np.ndarray, start: int, model: ModelParameters, out: np.ndarray) -> None:
    n = model.order
    is_relu = model.smoothing_width >= 0
    for a in range(n):
        u = load(x, start + a * LANES)
        row = a * n * LANES
        for b in range(0, n * LANES, LANES):
            v = load(x, start + n * LANES + b)
            if is_relu:
                store(out, row + b, max(u + v, 0.0))
            elif model.is_bilinear:
                store(out, row + b, u * v)
            else:
                store(out, row + b, (u + v) * (u + v))


@helper
def add_tile_logits(
    x: np.ndarray, start: int, neuron_count: int, factors: Any, model: ModelParameters,
    tile_scratch: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Add to the packed `logits` those of the tile at `start`, each neuron's times its factor."""
    n = model.order
    w_start = pad_to_lanes(n * n) * LANES
    transposed_start = w_start + n * LANES
    _compute_activities(x, start, model, tile_scratch)
    for c in range(n):
        w = load(x, start + (2 * n + c) * LANES)
        store(tile_scratch, w_start + c * LANES, w * (factors * model.logit_scale))
    for pair in range(0, n * n, LANES):
        for neuron in range(0, min(neuron_count, LANES), BLOCK):
            simd.transpose(tile_scratch, pair * LANES + neuron, transposed_start)
            for lane in range(0, min(LANES, n * n - pair), simd.get_register_size(x)):
                h = simd.load_rows(tile_scratch, transposed_start + lane)
                for c in range(0, n * LANES, LANES):
                    k = pair * n + c + lane
                    sums = simd.load_register(logits, k)
                    store(
                        logits,
                        k,
                        simd.add_weighted_sum(tile_scratch, w_start + c + neuron, h, sums),
                    )


@helper
def compute_tile_vjp(
    x: np.ndarray, start: int, neuron_count: int, model: ModelParameters, residual: np.ndarray,
    tile_scratch: np.ndarray,
) -> int:  # fmt: skip
    """Compute the tile's gradient of ⟨residual, logits⟩, without the logits' scale.

    Returns its start in `tile_scratch`. Lanes from `neuron_count` on must have zero weights.
    """
    n = model.order
    smoothing_width = model.smoothing_width
    out = pad_to_lanes(n * n) * LANES
    vector_size = n * LANES  # of each of u, v and w
    _compute_activities(x, start, model, tile_scratch)
    for k in range(out + vector_size, out + 3 * vector_size, LANES):
        store(tile_scratch, k, 0.0)
    for pair in range(0, n * n, BLOCK):
        residual_start = pair // LANES * vector_size + pair % LANES
        for lane in range(0, min(neuron_count, LANES), simd.get_register_size(x)):
            h = simd.load_rows(tile_scratch, pair * LANES + lane)
            cotangent = simd.create_zero_block(simd.load_register(x, start))
            for c in range(0, vector_size, LANES):
                k = 2 * vector_size + c + lane
                sums = simd.load_register(tile_scratch, out + k)
                sums = simd.add_weighted_sum(residual, residual_start + c, h, sums)
                w = simd.load_register(x, start + k)
                cotangent = simd.add_outer_product(residual, residual_start + c, w, cotangent)
                store(tile_scratch, out + k, sums)
            for j in range(BLOCK):  # the cotangents replace the activities
                store(tile_scratch, (pair + j) * LANES + lane, cotangent[j])

    steepness = fill(x, 0.0)
    if smoothing_width >= 0:
        tiny = 1e-300 if x.itemsize == 8 else 1e-30
        rms = simd.sqrt(sum_tile_squares(x, start, n) / (3 * n))
        steepness = 0.5 / (smoothing_width * rms + tiny)
    for a in range(0, vector_size, LANES):
        u = load(x, start + a)
        twice_u = u + u
        u_gradient = fill(x, 0.0)
        for b in range(0, vector_size, LANES):
            v = load(x, start + vector_size + b)
            pair_cotangent = load(tile_scratch, a * n + b)
            if smoothing_width >= 0:
                h_u = min(max((u + v) * steepness + (0.5 if smoothing_width else 0.0), 0.0), 1.0)
                h_v = h_u
            elif model.is_bilinear:
                h_u = v
                h_v = u
            else:
                h_u = 2.0 * v + twice_u
                h_v = h_u
            u_gradient += pair_cotangent * h_u
            k = out + vector_size + b
            store(tile_scratch, k, load(tile_scratch, k) + pair_cotangent * h_v)
        store(tile_scratch, out + a, u_gradient)
    return out


@helper
def apply_softmax(
    logits: np.ndarray, n: int, answer_index: np.ndarray, log_mask: np.ndarray,
    is_exponential: bool, pair_sums: np.ndarray,
) -> tuple[float, float]:  # fmt: skip
    """Replace the packed `logits` by the residual of `CrossEntropy`, or of `Exponential`.

    Returns the lift and, for the exponential loss, ⟨residual, logits⟩. A pair's lifted odds of a
    wrong answer are mass · e^excess. Those two stay in the first rows of `pair_sums`.
    """
    pair_count = pad_to_lanes(n * n)
    excess_start = pair_count
    correct_start = 2 * pair_count
    spare_start = 3 * pair_count
    for p in range(n * n, pair_count):
        pair_sums[correct_start + p] = np.inf
    for p in range(n * n):
        pair_sums[correct_start + p] = logits[answer_index[p]] - log_mask[p]
        logits[answer_index[p]] = -np.inf
    max_gaps = fill(logits, -np.inf)
    for p in range(0, pair_count, LANES):
        max_wrong = load(logits, p * n)
        for k in range(p * n + LANES, (p + LANES) * n, LANES):
            max_wrong = max(max_wrong, load(logits, k))
        store(pair_sums, excess_start + p, max_wrong - load(pair_sums, correct_start + p))
        max_gaps = max(max_gaps, load(pair_sums, excess_start + p))
    store(pair_sums, spare_start, max_gaps)
    max_gap = -1e300
    for k in range(spare_start, spare_start + LANES):
        max_gap = max(max_gap, pair_sums[k])
    lift = -max_gap if is_exponential else max(-max_gap, 0.0)
    inverse_lift_factor = 0.0 if is_exponential else math.exp(-min(lift, 50.0))
    overlap = fill(logits, 0.0)
    for p in range(0, pair_count, LANES):
        excess = max(load(pair_sums, excess_start + p) + lift, 0.0)
        mass = fill(logits, 0.0)
        correct = load(pair_sums, correct_start + p)
        shift = excess - lift
        for k in range(p * n, (p + LANES) * n, LANES):
            exponent = max(load(logits, k) - correct - shift, -1e3)
            odds = exp(exponent)
            mass += odds
            overlap += odds * (exponent - lift)
            store(logits, k, odds)
        store(pair_sums, p, mass)
        store(pair_sums, excess_start + p, excess)
        if not is_exponential:
            factor = 1.0 / (exp(0.0 - excess) + inverse_lift_factor * mass)
            mass *= factor
            for k in range(p * n, (p + LANES) * n, LANES):
                store(logits, k, load(logits, k) * factor)
        store(pair_sums, correct_start + p, mass)
    for p in range(n * n):
        logits[answer_index[p]] = -pair_sums[correct_start + p]
    return lift, simd.sum_lanes(overlap)


@helper
def get_pair_loss(pair_sums: np.ndarray, n: int, pair: int, inverse_lift_factor: float) -> float:
    """Return the lifted loss of `pair` after `apply_softmax`.

    `inverse_lift_factor` is e^(−lift) for the cross-entropy, and 0 for the exponential loss.
    """
    mass = pair_sums[pair]
    excess = pair_sums[pad_to_lanes(n * n) + pair]
    if excess > 0 and inverse_lift_factor:
        return excess + math.log(math.exp(-excess) + mass)
    odds = inverse_lift_factor * mass
    return math.log1p(odds) / inverse_lift_factor if odds > 1e-17 else mass


@compiled
def compute_logits(
    x: np.ndarray,
    first_neuron: int,
    last_neuron: int,
    model: ModelParameters,
    precision: np.ndarray,
) -> np.ndarray:
    """Return each run's packed logits of a range of the neurons of `x` (runs, 3, n, m)."""
    run_count, _, n, width = x.shape
    size = n * pad_to_lanes(n * n)
    tile_scratch = allocate_zeros(get_tile_scratch_size(n), precision)
    tile = allocate_zeros(3 * n * LANES, precision)
    logits = allocate_zeros(run_count * size, precision)
    for run in range(run_count):
        for first in range(first_neuron, last_neuron, LANES):
            pack_tile(x[run], 3 * n, width, first, tile)
            add_tile_logits(
                tile, np.intp(0), last_neuron - first, fill(precision, 1.0), model, tile_scratch,
                logits[run * size :],
            )  # fmt: skip
    return logits


@compiled
def compute_vjp(
    x: np.ndarray, first_neuron: int, last_neuron: int, model: ModelParameters,
    residual: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Write to `out` the gradient of ⟨`residual`, logits⟩ by a range of the neurons of `x`."""
    run_count, _, n, width = x.shape
    tile_scratch = allocate_zeros(get_tile_scratch_size(n), residual)
    tile = allocate_zeros(3 * n * LANES, residual)
    for run in range(run_count):
        fill_zeros(tile_scratch)  # a run that is not finite leaves NaN in the padding
        run_residual = residual[run * n * pad_to_lanes(n * n) :]
        for first in range(first_neuron, last_neuron, LANES):
            pack_tile(x[run], 3 * n, width, first, tile)
            start = compute_tile_vjp(
                tile, np.intp(0), width - first, model, run_residual, tile_scratch
            )
            for row in range(3 * n):
                gradient = load(tile_scratch, start + row * LANES) * fill(out, model.logit_scale)
                store_masked(out[run], row * width + first, width - first, gradient)


@compiled
def compute_losses(
    logits: np.ndarray, n: int, answer_index: np.ndarray, log_mask: np.ndarray, is_exponential: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lifted losses (runs, pairs) and lift (runs, 1). `logits` becomes the residual."""
    size = n * pad_to_lanes(n * n)
    run_count = len(logits) // size
    pair_sums = allocate_zeros(PAIR_SUM_ROWS * pad_to_lanes(n * n), logits)
    losses = np.empty((run_count, n * n))
    lifts = np.empty((run_count, 1))
    for run in range(run_count):
        run_mask = log_mask[run % len(log_mask)]
        lift, _ = apply_softmax(
            logits[run * size :], n, answer_index, run_mask, is_exponential, pair_sums
        )
        lifts[run, 0] = lift
        inverse_lift_factor = 0.0 if is_exponential else math.exp(-lift)
        for pair in range(n * n):
            losses[run, pair] = get_pair_loss(pair_sums, n, pair, inverse_lift_factor)
    return losses, lifts
