"""The flow's two fields and the steppers' inner loops, for one run at a time.

They compute what `GradientField`, `FastField` and the steppers' array code do, and are tested
against those. States are flat float64 arrays. A method's coefficients are arguments.
"""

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
    compute_tile_vjp,
    fill_zeros,
    get_tile_scratch_size,
    pack_columns,
    pad_to_lanes,
    sum_tile_squares,
    unpack_columns,
)
from flowsim.backends.cpu.parameters import (
    LANES,
    MAX_LOG_TIME,
    NEURON_COUNT,
    NEURON_DAMPING,
    NEURON_LOG_SCALE,
    NEURON_PARAMETER_COUNT,
    NEURON_SCALE_RATE,
    RKC_ERROR_WEIGHT,
    RKC_LATEST_SLOPE,
    RKC_NODE,
    RKC_QUADRATURE_WEIGHT,
    RKC_RECENT_STAGES,
    RKC_START,
    RKC_START_SLOPE,
    FieldParameters,
)
from flowsim.backends.cpu.simd import BLOCK, fill, load, load_masked, store, store_masked
from flowsim.backends.cpu.vector_kernels import combine_arrays, compute_dot

_FLOAT32_SUM_LENGTH = 512  # neurons whose logits are summed before float64 takes the partial sum


class Workspace(NamedTuple):
    """Buffers for one run at a time. Those without a note have the precision of the field."""

    packed_logits: np.ndarray  # replaced by the residual during an evaluation
    tile_scratch: np.ndarray
    pair_sums: np.ndarray
    gains: np.ndarray
    logit_offset: np.ndarray  # packed; empty without slow neurons
    partial_logits: np.ndarray  # float64
    neurons: np.ndarray  # float64: the packed `FieldParameters.neurons`
    integrated_residual: np.ndarray  # like `logit_offset`
    terms: np.ndarray  # float64, flat (2 BLOCK, LANES): the inputs of `_combine_terms`
    term_sums: np.ndarray  # likewise its outputs
    scratch: np.ndarray  # (SCRATCH_ROWS, size of the packed weights)


@allocating_helper
def allocate_workspace(field: FieldParameters, scratch: np.ndarray) -> Workspace:
    """Return the buffers for `field`, at the precision of `scratch`."""
    n = field.model.order
    width = field.neurons.shape[2]
    logit_count = n * pad_to_lanes(n * n)
    offset_count = logit_count * (len(field.logit_offset) > 0)
    precision = scratch[0]
    return Workspace(
        allocate_zeros(logit_count, precision),
        allocate_zeros(get_tile_scratch_size(n), precision),
        allocate_zeros(PAIR_SUM_ROWS * pad_to_lanes(n * n), precision),
        allocate_zeros(pad_to_lanes(width), precision),
        allocate_zeros(offset_count, precision),
        allocate_zeros(logit_count * (width > _FLOAT32_SUM_LENGTH), field.offset_rate),
        allocate_zeros(NEURON_PARAMETER_COUNT * pad_to_lanes(width), field.offset_rate),
        allocate_zeros(offset_count, precision),
        allocate_zeros(2 * BLOCK * LANES, field.offset_rate),
        allocate_zeros(BLOCK * LANES, field.offset_rate),
        scratch,
    )


@helper
def load_run(field: FieldParameters, run: int, offset_factor: float, workspace: Workspace) -> None:
    """Pack the parameters of `run`, with its logit offset times `offset_factor`.

    This also clears any NaN that an earlier step left in the padding.
    """
    n = field.model.order
    fill_zeros(workspace.tile_scratch)
    fill_zeros(workspace.pair_sums)
    if len(field.logit_offset):
        offset = field.logit_offset[run]
        for c in range(n):
            for pair in range(0, n * n, LANES):
                logits = offset_factor * load_masked(offset, c * n * n + pair, n * n - pair)
                store(workspace.logit_offset, pair * n + c * LANES, logits)
    row_count = np.intp(NEURON_PARAMETER_COUNT)
    pack_columns(field.neurons[run], row_count, field.neurons.shape[2], workspace.neurons)


@helper
def _evaluate_packed(
    t: float, y: np.ndarray, out: np.ndarray, field: FieldParameters, run: int,
    workspace: Workspace,
) -> float:  # fmt: skip
    """Write dy/dt to `out`. The integrated residual's slope is the result × the packed logits."""
    logits, tile, pair_sums, gains, offset, partial_logits, neurons = workspace[:7]
    model = field.model
    n = model.order
    width = field.neurons.shape[2]
    degree = field.degree
    elapsed = t
    damping_factor = 1.0
    offset_factor = math.exp(degree * field.offset_rate[run] * t)
    if not field.is_asymptotic:
        reference_time = min(field.reference_time[run], MAX_LOG_TIME)
        elapsed = math.exp(reference_time) * math.expm1(min(t, MAX_LOG_TIME) - reference_time)
        damping_factor = math.exp(t) if field.has_decay else 0.0
    for k in range(0, len(logits), LANES):
        store(logits, k, offset_factor * load(offset, k) if len(offset) else fill(y, 0.0))

    squared_norm = fill(neurons, 0.0)
    for first in range(0, width, LANES):
        start = 3 * n * first
        parameters = NEURON_PARAMETER_COUNT * first
        log_scale = load(neurons, parameters + NEURON_LOG_SCALE * LANES)
        scale_rate = load(neurons, parameters + NEURON_SCALE_RATE * LANES)
        scale = simd.exp(log_scale + scale_rate * elapsed)
        gain = scale if degree == 3 else fill(neurons, 1.0)
        weight = load(neurons, parameters + NEURON_COUNT * LANES) * scale * scale
        if field.is_asymptotic:
            squared_norm += weight * sum_tile_squares(y, start, n)
        store(gains, first, weight * gain)  # the store rounds it to the field's precision
        add_tile_logits(y, start, width - first, load(gains, first), model, tile, logits)
        store(gains, first, gain * model.logit_scale)
        is_last = first + LANES >= width
        if len(partial_logits) and (is_last or (first + LANES) % _FLOAT32_SUM_LENGTH == 0):
            for k in range(0, len(logits), LANES):
                total = load(partial_logits, k) + load(logits, k)
                store(partial_logits, k, fill(partial_logits, 0.0) if is_last else total)
                store(logits, k, total if is_last else fill(partial_logits, 0.0))

    log_mask = field.log_mask[run % len(field.log_mask)]
    lift, overlap = apply_softmax(
        logits, n, field.answer_index, log_mask, field.is_asymptotic, pair_sums
    )
    if field.is_asymptotic:
        speed = simd.sum_lanes(squared_norm) / (degree * overlap)
    else:
        speed = -math.exp(t - lift) / n**2
    for first in range(0, width, LANES):
        start = 3 * n * first
        factor = load(gains, first) * (speed * field.gradient_factor)
        damping_index = NEURON_PARAMETER_COUNT * first + NEURON_DAMPING * LANES
        store(gains, first, load(neurons, damping_index) * damping_factor)
        damping = load(gains, first)
        gradient = compute_tile_vjp(y, start, width - first, model, logits, tile)
        for k in range(0, 3 * n * LANES, LANES):
            store(out, start + k, factor * load(tile, gradient + k) - damping * load(y, start + k))
    if not field.is_asymptotic:
        return 0.0
    return speed * math.exp((degree - 2) * field.offset_rate[run] * t)


@helper
def _add_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    for k in range(0, len(target), LANES):
        store(target, k, load(target, k) + factor * load(source, k))


@helper
def evaluate_run(
    t: float, y: np.ndarray, out: np.ndarray, field: FieldParameters, run: int, workspace: Workspace
) -> None:
    """Write the field at `t` and `y` to `out`, with the residual's slope if `out` holds it."""
    n = field.model.order
    width = field.neurons.shape[2]
    point = workspace.scratch[0]
    slope = workspace.scratch[1]
    pack_columns(y, 3 * n, width, point)
    factor = _evaluate_packed(t, point, slope, field, run, workspace)
    unpack_columns(slope, 3 * n, width, out)
    if len(out) > 3 * n * width:
        residual = workspace.integrated_residual
        fill_zeros(residual)
        _add_scaled(residual, factor, workspace.packed_logits)
        unpack_columns(residual, n, n * n, out[3 * n * width :])


@compiled
def evaluate_field(
    t: np.ndarray, y: np.ndarray, out: np.ndarray, first_run: int, last_run: int,
    scratch: np.ndarray, field: FieldParameters,
) -> None:  # fmt: skip
    """Write the field at `t` (runs,) and `y` (runs, size) to `out`, for the given range of runs."""
    workspace = allocate_workspace(field, scratch)
    for run in range(first_run, last_run):
        load_run(field, run, 1.0, workspace)
        evaluate_run(t[run], y[run], out[run], field, run, workspace)


@helper
def run_power_iterations(
    t: float, y: np.ndarray, slope: np.ndarray, eigenvector: np.ndarray, iteration_count: int,
    relative_perturbation: float, image: np.ndarray, field: FieldParameters, run: int,
    workspace: Workspace,
) -> float:  # fmt: skip
    """Return the spectral radius, as `estimate_spectral_radius` does, and update `eigenvector`.

    `image` is scratch memory of the size of `eigenvector`.
    """
    size = len(eigenvector)
    perturbation_size = relative_perturbation * math.sqrt(compute_dot(y, y, size)) + 1e-150
    length = math.sqrt(compute_dot(eigenvector, eigenvector, size))
    image_length = 0.0
    for _ in range(iteration_count):
        combine_arrays(1.0, y, perturbation_size / (length + 1e-300), eigenvector, size, image)
        evaluate_run(t, image, image, field, run, workspace)
        combine_arrays(1.0, image, -1.0, slope, size, image)
        image_length = math.sqrt(compute_dot(image, image, size))
        if 0 < image_length < math.inf:
            combine_arrays(1 / image_length, image, 0.0, image, size, eigenvector)
            length = 1.0
    return image_length / perturbation_size if image_length < math.inf else 0.0


@helper
def run_chebyshev_stages(
    t: float, y: np.ndarray, slope: np.ndarray, h: float, tableau: np.ndarray, new_y: np.ndarray,
    new_slope: np.ndarray, error: np.ndarray, field: FieldParameters, run: int,
    workspace: Workspace,
) -> None:  # fmt: skip
    """Write y, f(y) and the local error after a step `h` with `tableau` (stages + 1, columns).

    The loop carries each stage's difference from y and from the previous stage, which rounding
    hardly affects. The integrated residual starts at zero, and is a quadrature without an error
    estimate. It follows the weights in `slope` and `new_y`.
    """
    n = field.model.order
    width = field.neurons.shape[2]
    weight_count = 3 * n * width
    start = workspace.scratch[0]
    start_slope = workspace.scratch[1]
    point = workspace.scratch[2]
    change = workspace.scratch[3]
    last_increment = workspace.scratch[4]
    packed_error = workspace.scratch[5]
    latest_slope = workspace.scratch[6]
    residual = workspace.integrated_residual
    pack_columns(y, 3 * n, width, start)
    pack_columns(slope, 3 * n, width, start_slope)
    fill_zeros(change)
    fill_zeros(last_increment)
    fill_zeros(packed_error)
    fill_zeros(latest_slope)
    fill_zeros(residual)
    for j in range(1, len(tableau)):
        change_weight = -tableau[j, RKC_START]
        start_weight = h * tableau[j, RKC_START_SLOPE]
        increment_weight = -tableau[j, RKC_RECENT_STAGES + j % 2]
        latest_weight = h * tableau[j, RKC_LATEST_SLOPE]
        for k in range(0, len(point), LANES):
            increment = (
                change_weight * load(change, k)
                + start_weight * load(start_slope, k)
                + increment_weight * load(last_increment, k)
                + latest_weight * load(latest_slope, k)
            )
            new_change = load(change, k) + increment
            store(last_increment, k, increment)
            store(change, k, new_change)
            store(point, k, load(start, k) + new_change)
        stage_time = t + h * tableau[j, RKC_NODE]
        factor = _evaluate_packed(stage_time, point, latest_slope, field, run, workspace)
        _add_scaled(
            residual, h * tableau[j, RKC_QUADRATURE_WEIGHT] * factor, workspace.packed_logits
        )
        if tableau[j, RKC_ERROR_WEIGHT]:
            _add_scaled(packed_error, tableau[j, RKC_ERROR_WEIGHT], change)
    unpack_columns(change, 3 * n, width, new_y)
    unpack_columns(latest_slope, 3 * n, width, new_slope)
    unpack_columns(packed_error, 3 * n, width, error)
    combine_arrays(1.0, new_y, 1.0, y, weight_count, new_y)
    # The last slope has no weight in the error estimate, but a NaN in it must reject the step.
    error[0] += 0 * compute_dot(new_slope, new_slope, weight_count)
    if len(residual):
        integral = new_y[weight_count:]
        first_weight = h * tableau[0, RKC_QUADRATURE_WEIGHT]
        unpack_columns(residual, n, n * n, integral)
        combine_arrays(1.0, integral, first_weight, slope[weight_count:], n**3, integral)


@helper
def _combine_terms(
    matrix: np.ndarray, first_column: int, terms: np.ndarray, term_count: int, out: np.ndarray
) -> None:
    """Write `BLOCK` linear combinations of the rows of `terms` (`term_count`, LANES) to `out`.

    Their coefficients are the columns of `matrix` from `first_column` on.
    """
    for lane in range(0, LANES, simd.get_register_size(terms)):
        sums = simd.create_zero_block(simd.load_register(terms, lane))
        for j in range(term_count):
            term = simd.load_register(terms, j * LANES + lane)
            sums = simd.add_outer_product(matrix, j * matrix.shape[1] + first_column, term, sums)
        for j in range(BLOCK):
            store(out, j * LANES + lane, sums[j])


@helper
def run_multistep_substeps(
    history: np.ndarray, matrix: np.ndarray, times: np.ndarray, new_history: np.ndarray,
    extras: np.ndarray, field: FieldParameters, run: int,
    workspace: Workspace,
) -> None:  # fmt: skip
    """Advance `history` (7, size) by `BLOCK` substeps that end at `times`.

    `matrix` is the transpose of a scheme's. `extras` (4, size) receives the two error rows, and the
    last substep's y and slope.
    """
    n = field.model.order
    width = field.neurons.shape[2]
    weight_count = 3 * n * width
    term_count = len(history)
    scratch = workspace.scratch
    terms = workspace.terms
    sums = workspace.term_sums
    point = scratch[BLOCK]
    size = len(point)
    # Until a slope is known, its scratch row holds the history's part of that substep's y.
    for row in range(3 * n):
        for first in range(0, width, LANES):
            for j in range(term_count):
                term = load_masked(history, j * weight_count + row * width + first, width - first)
                store(terms, j * LANES, term)
            _combine_terms(matrix, np.intp(0), terms, term_count, sums)
            for j in range(BLOCK):
                store(scratch, j * size + 3 * n * first + row * LANES, load(sums, j * LANES))
    for j in range(BLOCK):
        for k in range(0, size, LANES):
            value = load(scratch, j * size + k)
            for i in range(j):
                value += matrix[term_count + i, j] * load(scratch, i * size + k)
            store(point, k, value)
        _evaluate_packed(times[j], point, scratch[j], field, run, workspace)
    for row in range(3 * n):
        for first in range(0, width, LANES):
            index = row * width + first
            packed_index = 3 * n * first + row * LANES
            count = width - first
            alternating_error = fill(extras, 0.0)
            term = alternating_error
            for j in range(term_count + BLOCK):
                if j < term_count:
                    term = load_masked(history, j * weight_count + index, count)
                else:
                    term = fill(extras, 0.0) + load(scratch, (j - term_count) * size + packed_index)
                store(terms, j * LANES, term)
                alternating_error += matrix[j, 2 * BLOCK] * term
            # The new history, and then the mean error.
            _combine_terms(matrix, np.intp(BLOCK), terms, term_count + BLOCK, sums)
            for j in range(BLOCK - 1):
                store_masked(new_history, j * weight_count + index, count, load(sums, j * LANES))
            store_masked(extras, index, count, load(sums, (BLOCK - 1) * LANES))
            store_masked(extras, weight_count + index, count, alternating_error)
            store_masked(extras, 2 * weight_count + index, count, load(point, packed_index))
            store_masked(extras, 3 * weight_count + index, count, term)
