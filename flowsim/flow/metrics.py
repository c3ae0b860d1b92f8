"""The variables of a frame, computed from the weights."""

from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from flowsim.backends.cpu.parameters import (
    FRAME_ACCURACY,
    FRAME_ENERGY,
    FRAME_LOG_LOSS,
    FRAME_MARGIN,
    FRAME_OVERLAPS,
    FRAME_TEST_COLUMNS,
    MetricParameters,
)
from flowsim.flow.cpu.field import can_compile
from flowsim.groups import Group
from flowsim.measures.purity import compute_shares_and_norms
from flowsim.measures.spectrum import compute_spectral_weights
from flowsim.models.activations import Quadratic
from flowsim.models.architectures import Additive
from flowsim.models.counts import absorb_counts
from flowsim.models.losses import take_correct
from flowsim.models.network import Block, Network
from flowsim.support.arrays import (
    Array,
    as_contiguous,
    copy_array,
    dot_rows,
    namespace,
    to_device_of,
    to_host,
)

_MIN_NORM = 1e-30  # ‖f‖² has degree six in the weights, so it underflows not far below this norm
_PARABOLIC_LIMIT = 1e-4 / 8  # for norms × β/8 below this, softplus is a parabola to 1e-8


class _BlockMetrics(NamedTuple):
    """The contribution of one block of pairs, on the host."""

    overlaps: np.ndarray  # see `compute_spectral_weights`
    energy: np.ndarray  # likewise
    gaps: np.ndarray  # (runs, pairs): the correct logit less the largest wrong one
    log_loss_sums: dict[str, np.ndarray]  # by the prefix of each split's variables


class MetricsEvaluator:
    def __init__(self, group: Group, network: Network, penalty: float = 0.0) -> None:
        """`penalty` is the λ of the term λ‖θ‖² in the loss."""
        self._group = group
        self._network = network
        self._penalty = penalty

    def __call__(
        self, weights: Array, log_mask: Array | None = None, counts: Array | None = None
    ) -> dict[str, np.ndarray]:
        """Return host arrays (runs, ...), named as in a run file.

        Args:
            weights: (runs, 3, n, m).
            log_mask: (runs, pairs), 0 for a training pair and −∞ for a test pair.
            counts: (runs, 1, 1, m), for weighted neurons.
        """
        if can_compile(self._network, weights):
            from flowsim.backends.cpu.metric_kernels import measure_frames

            run_count, _, order, width = weights.shape
            shares = np.empty((run_count, width, len(self._group.ranks)))
            norms = np.empty((run_count, width))
            scalars = np.empty((run_count, FRAME_OVERLAPS + order))
            flat = as_contiguous(weights).reshape(run_count, -1)
            parameters = self.get_kernel_parameters(width, log_mask, counts)
            if measure_frames(flat, parameters, shares, norms, scalars):
                return self.build_variables(shares, norms, scalars, log_mask is not None)
        return self._compute_with_arrays(weights, log_mask, counts)

    def get_kernel_parameters(
        self, width: int, log_mask: np.ndarray | None, counts: np.ndarray | None
    ) -> MetricParameters:
        """Return the kernels' parameters for `width` neurons. The arrays are as for a call."""
        log_masks = np.zeros((1, 1, self._group.order**2))
        if log_mask is not None:
            log_masks = np.stack([log_mask, np.where(log_mask == 0, -np.inf, 0)], axis=1)
        counts = (
            np.ones((1, width)) if counts is None else np.array(counts, float).reshape(-1, width)
        )
        return MetricParameters(*self._kernel_constants, log_masks, counts)  # type: ignore[call-arg]

    def build_variables(
        self, shares: np.ndarray, norms: np.ndarray, scalars: np.ndarray, has_test_pairs: bool
    ) -> dict[str, np.ndarray]:
        """Return the variables of the frames that a kernel has measured."""
        overlaps = scalars[:, FRAME_OVERLAPS:]
        variables = {
            "shares": shares,
            "norms": norms,
            "spectral_weights": compute_spectral_weights(
                overlaps, scalars[:, FRAME_ENERGY], self._group
            ),
            "log_loss": scalars[:, FRAME_LOG_LOSS],
            "accuracy": scalars[:, FRAME_ACCURACY],
            "margin": scalars[:, FRAME_MARGIN],
        }
        if has_test_pairs:
            variables["test_log_loss"] = scalars[:, FRAME_TEST_COLUMNS + FRAME_LOG_LOSS]
            variables["test_accuracy"] = scalars[:, FRAME_TEST_COLUMNS + FRAME_ACCURACY]
        return variables

    @cached_property
    def _kernel_constants(self) -> tuple[Any, ...]:
        network: Any = self._network
        group = self._group
        return (
            network.model_parameters,
            network.answer_index,
            float(network.degree),
            float(self._penalty),
            np.array(group.basis, float, order="C"),
            np.repeat(np.arange(len(group.ranks)), group.ranks),
            np.array(group.table[group.table.ravel()][:, group.inverses], int, order="C"),
        )

    def _compute_with_arrays(
        self, weights: Array, log_mask: Array | None, counts: Array | None
    ) -> dict[str, np.ndarray]:
        xp = namespace(weights)
        architecture = self._network.architecture
        splits = {"": log_mask}
        if log_mask is not None:
            splits["test_"] = xp.log(-xp.expm1(log_mask))
        shares, norms = map(to_host, compute_shares_and_norms(weights, self._group))
        max_norm = norms.max(axis=1)
        scale = None
        if max_norm.min() < _MIN_NORM:  # scaling up keeps the spectrum, the accuracy and the loss
            scale = np.where((max_norm > 0) & (max_norm < _MIN_NORM), max_norm / _MIN_NORM, 1)
            weights = weights / to_device_of(scale[:, None, None, None], weights)
        measure = partial(self._measure_block, splits)
        blocks = self._network.map_logits(measure, absorb_counts(weights, counts))
        overlaps = reduce(np.add, [block.overlaps for block in blocks])
        energy = reduce(np.add, [block.energy for block in blocks])
        gaps = np.concatenate([block.gaps for block in blocks], axis=1)
        if architecture.cubic_coefficient:
            is_parabolic = max_norm * architecture.cubic_coefficient < _PARABOLIC_LIMIT
            if is_parabolic.any():
                parabolic_overlaps = self._compute_parabolic_overlaps(weights)
                overlaps = np.where(is_parabolic[:, None], parabolic_overlaps, overlaps)
        metrics = {
            "shares": shares,
            "norms": norms,
            "spectral_weights": compute_spectral_weights(overlaps, energy, self._group),
        }
        for prefix, split_mask in splits.items():
            split_gaps = gaps
            is_correct = gaps > 0
            pair_count = gaps.shape[1]
            if split_mask is not None:
                is_included = to_host(split_mask == 0)
                split_gaps = np.where(is_included, gaps, np.inf)
                is_correct &= is_included
                pair_count = is_included.sum(axis=1)
            log_sum = reduce(np.logaddexp, [block.log_loss_sums[prefix] for block in blocks])
            metrics[prefix + "log_loss"] = log_sum - np.log(pair_count)
            metrics[prefix + "accuracy"] = is_correct.sum(axis=1) / pair_count
            if not prefix:
                metrics["margin"] = split_gaps.min(axis=1)
        if scale is not None:
            metrics["margin"] *= scale ** (architecture.degree or 1)
        if self._penalty:
            log_penalty = np.log(self._penalty * np.square(norms).sum(axis=1) + 1e-320)
            metrics["log_loss"] = np.logaddexp(metrics["log_loss"], log_penalty)
        return metrics

    def _compute_parabolic_overlaps(self, weights: Array) -> np.ndarray:
        """For tiny softplus neurons only the term x²/8 has overlaps, and rounding would hide it."""
        network = self._network
        scale = network.scale * network.architecture.cubic_coefficient
        quadratic = Network(network.table, Additive(Quadratic()), network.loss, scale)
        blocks = quadratic.map_logits(partial(self._measure_block, {}), weights)
        return reduce(np.add, [block.overlaps for block in blocks])

    def _measure_block(
        self, splits: dict[str, Array | None], logits: Array, block: Block
    ) -> _BlockMetrics:
        xp = namespace(logits)
        group = self._group
        centred = logits - xp.sum(logits, axis=1, keepdims=True) / group.order
        # For g = abc⁻¹ the answer is c = g⁻¹ab.
        answers = group.table[:, group.table[block.rows].ravel()][group.inverses]
        index = to_device_of(answers * answers.shape[1] + np.arange(answers.shape[1]), logits)
        overlaps = xp.sum(centred.reshape(len(logits), -1)[:, index], axis=2)
        log_loss_sums = {}
        for prefix, log_mask in splits.items():
            block_mask = None if log_mask is None else log_mask[:, block.pairs]
            lift, losses, _ = self._network.loss(copy_array(logits), block.correct, block_mask)
            log_loss_sums[prefix] = to_host(xp.log(xp.sum(losses, axis=1)) - lift[:, 0])
        gaps = take_correct(logits, block.correct) - xp.amax(logits, axis=1)
        energy = to_host(dot_rows(centred, centred))[:, 0]
        return _BlockMetrics(to_host(overlaps), energy, to_host(gaps), log_loss_sums)
