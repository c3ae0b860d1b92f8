"""The variables of a frame, in float64. They are tested against `flow.metrics`' array code."""

import math
from typing import NamedTuple

import numpy as np

from flowsim.backends.cpu import simd
from flowsim.backends.cpu.compiler import allocating_helper, compiled, helper
from flowsim.backends.cpu.network_kernels import (
    PAIR_SUM_ROWS,
    add_tile_logits,
    allocate_zeros,
    apply_softmax,
    fill_zeros,
    get_pair_loss,
    get_tile_scratch_size,
    pack_tile,
    pad_to_lanes,
    sum_tile_squares,
)
from flowsim.backends.cpu.parameters import (
    FRAME_ACCURACY,
    FRAME_ENERGY,
    FRAME_LOG_LOSS,
    FRAME_MARGIN,
    FRAME_MAX_NORM,
    FRAME_NORM_POWER_SUM,
    FRAME_OVERLAPS,
    FRAME_TEST_COLUMNS,
    LANES,
    MIN_CENTRED_FRACTION,
    MetricParameters,
    ModelParameters,
)
from flowsim.backends.cpu.simd import fill, load, load_masked, store, store_masked
from flowsim.backends.cpu.vector_kernels import copy_values

# Outside these limits the array code scales the weights, so that no square under- or overflows.
_MIN_NORM = 1e-100
_MIN_MAX_NORM = 1e-30
_MAX_NORM = 1e100


class LogitWorkspace(NamedTuple):
    packed_logits: np.ndarray
    residual: np.ndarray  # packed
    tile: np.ndarray
    tile_scratch: np.ndarray
    pair_sums: np.ndarray
    class_energies: np.ndarray  # (n, LANES), flat


@allocating_helper
def allocate_logit_workspace(n: int) -> LogitWorkspace:
    """Return the float64 buffers for a group of order `n`."""
    precision = np.empty(0)
    logit_count = n * pad_to_lanes(n * n)
    return LogitWorkspace(
        allocate_zeros(logit_count, precision),
        allocate_zeros(logit_count, precision),
        allocate_zeros(3 * n * LANES, precision),
        allocate_zeros(get_tile_scratch_size(n), precision),
        allocate_zeros(PAIR_SUM_ROWS * pad_to_lanes(n * n), precision),
        allocate_zeros(n * LANES, precision),
    )


@helper
def add_logits(
    weights: np.ndarray, counts: np.ndarray, model: ModelParameters, workspace: LogitWorkspace
) -> None:
    """Add the logits of the flat `weights`, with `counts` (m,), to the workspace's."""
    width = len(counts)
    fill_zeros(workspace.tile_scratch)
    for first in range(0, width, LANES):
        pack_tile(weights, 3 * model.order, width, first, workspace.tile)
        add_tile_logits(
            workspace.tile, np.intp(0), width - first, load_masked(counts, first, width - first),
            model, workspace.tile_scratch, workspace.packed_logits,
        )  # fmt: skip


@helper
def compute_log_loss(
    n: int, answer_index: np.ndarray, log_mask: np.ndarray, workspace: LogitWorkspace
) -> float:
    """Return ln of the mean cross-entropy of the workspace's logits, masked by `log_mask`."""
    copy_values(workspace.packed_logits, len(workspace.residual), workspace.residual)
    lift, _ = apply_softmax(
        workspace.residual, n, answer_index, log_mask, np.bool_(False), workspace.pair_sums
    )
    inverse_lift_factor = math.exp(-lift)
    total = 0.0
    pair_count = 0
    for pair in range(n * n):
        if log_mask[pair] == 0:
            total += get_pair_loss(workspace.pair_sums, n, pair, inverse_lift_factor)
            pair_count += 1
    return math.log(total / pair_count) - lift


@helper
def _measure_neurons(
    weights: np.ndarray, metrics: MetricParameters, workspace: LogitWorkspace, shares: np.ndarray,
    norms: np.ndarray,
) -> None:  # fmt: skip
    """Write `shares` (m, classes) and `norms` (m,)."""
    n = metrics.model.order
    width, class_count = shares.shape
    tile = workspace.tile
    energies = workspace.class_energies
    for first in range(0, width, LANES):
        pack_tile(weights, 3 * n, width, first, tile)
        store_masked(norms, first, width - first, simd.sqrt(sum_tile_squares(tile, np.intp(0), n)))
        fill_zeros(energies)
        for row in range(n - 1):
            u = fill(tile, 0.0)
            v = u
            w = u
            for element in range(n):
                coefficient = metrics.basis[row, element]
                u += coefficient * load(tile, element * LANES)
                v += coefficient * load(tile, (n + element) * LANES)
                w += coefficient * load(tile, (2 * n + element) * LANES)
            k = metrics.basis_class[row] * LANES
            store(energies, k, load(energies, k) + u * u + v * v + w * w)
        for lane in range(min(LANES, width - first)):
            centred = 0.0
            for index in range(class_count):
                centred += energies[index * LANES + lane]
            is_alive = centred > MIN_CENTRED_FRACTION * norms[first + lane] ** 2
            factor = 1 / centred if is_alive else 0.0
            for index in range(class_count):
                shares[first + lane, index] = factor * energies[index * LANES + lane]


@helper
def _measure_logits(
    metrics: MetricParameters, log_masks: np.ndarray, workspace: LogitWorkspace, scalars: np.ndarray
) -> None:
    n = metrics.model.order
    logits = workspace.packed_logits
    for k in range(len(scalars)):
        scalars[k] = 0.0
    for split in range(len(log_masks)):
        column = split * FRAME_TEST_COLUMNS
        log_loss = compute_log_loss(n, metrics.answer_index, log_masks[split], workspace)
        scalars[column + FRAME_LOG_LOSS] = log_loss
        scalars[column + FRAME_MARGIN] = math.inf
    energy = 0.0
    training_count = 0
    for pair in range(n * n):
        start = pair // LANES * n * LANES + pair % LANES
        mean = 0.0
        max_wrong = -math.inf
        for k in range(start, start + n * LANES, LANES):
            mean += logits[k]
            if k != metrics.answer_index[pair]:
                max_wrong = max(max_wrong, logits[k])
        mean /= n
        for c in range(n):
            centred = logits[start + c * LANES] - mean
            energy += centred * centred
            scalars[FRAME_OVERLAPS + metrics.quotient_index[pair, c]] += centred
        gap = logits[metrics.answer_index[pair]] - max_wrong
        is_training = log_masks[0, pair] == 0
        training_count += is_training
        column = 0 if is_training else FRAME_TEST_COLUMNS
        scalars[column + FRAME_MARGIN] = min(scalars[column + FRAME_MARGIN], gap)
        scalars[column + FRAME_ACCURACY] += gap > 0
    scalars[FRAME_ENERGY] = energy
    scalars[FRAME_ACCURACY] /= training_count
    scalars[FRAME_TEST_COLUMNS + FRAME_ACCURACY] /= n * n - training_count


@helper
def measure_frame(
    weights: np.ndarray, metrics: MetricParameters, run: int, workspace: LogitWorkspace,
    shares: np.ndarray, norms: np.ndarray, scalars: np.ndarray,
) -> bool:  # fmt: skip
    """Write the frame of the flat `weights` of `run`. Return False if it needs the array code."""
    counts = metrics.counts[run % len(metrics.counts)]
    width = len(norms)
    _measure_neurons(weights, metrics, workspace, shares, norms)
    fill_zeros(workspace.packed_logits)
    add_logits(weights, counts, metrics.model, workspace)
    _measure_logits(metrics, metrics.log_masks[run % len(metrics.log_masks)], workspace, scalars)
    squared_norm = 0.0
    for neuron in range(width):
        norm = norms[neuron]
        if not norm < _MAX_NORM:
            return False
        if norm < _MIN_NORM:
            for k in range(neuron, len(weights), width):
                if weights[k] != 0:
                    return False
        squared_norm += norm * norm
        scalars[FRAME_MAX_NORM] = max(scalars[FRAME_MAX_NORM], norm)
        power = norm * norm * (norm if metrics.degree == 3 else 1.0)
        scalars[FRAME_NORM_POWER_SUM] += counts[neuron] * power
    if metrics.penalty:
        log_penalty = math.log(metrics.penalty * squared_norm + 1e-320)
        scalars[FRAME_LOG_LOSS] = np.logaddexp(scalars[FRAME_LOG_LOSS], log_penalty)
    return scalars[FRAME_MAX_NORM] >= _MIN_MAX_NORM


@compiled
def measure_frames(
    weights: np.ndarray, metrics: MetricParameters, shares: np.ndarray, norms: np.ndarray,
    scalars: np.ndarray,
) -> bool:  # fmt: skip
    """Write the frames of `weights` (runs, size). Return False if one needs the array code."""
    workspace = allocate_logit_workspace(metrics.model.order)
    for run in range(len(weights)):
        if not measure_frame(
            weights[run], metrics, run, workspace, shares[run], norms[run], scalars[run]
        ):
            return False
    return True
