"""The statistics that a report keeps from each run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flowsim.measures.commitment import find_pure_class
from flowsim.measures.fourier import ALIGNMENT_NAMES
from flowsim.measures.purity import is_pure
from flowsim.measures.spectrum import compute_spectral_count
from flowsim.network.run import Run
from flowsim.network.summary import get_decayed_mask, get_growing_mask
from flowsim.reports.conjecture.neighbour_statistics import compute_neighbour_statistics

DELTAS = (0.01, 0.05, 0.1, 0.2, 0.4)
BIN_COUNT = 10  # deciles of the initial share


@dataclass(frozen=True)
class Thresholds:
    """The purity threshold δ and the key threshold ε of a report."""

    delta: float
    epsilon: float

    @property
    def deltas(self) -> list[float]:
        return sorted({*DELTAS, self.delta})

    @property
    def delta_index(self) -> int:
        """The index of `delta` in `deltas`."""
        return self.deltas.index(self.delta)


def build_run_row(run: Run, thresholds: Thresholds) -> dict[str, Any]:
    """Build the row of `run` in runs.csv, at `thresholds`."""
    key_classes = run.key_set(thresholds.epsilon)
    growing = get_growing_mask(run)
    decayed = get_decayed_mask(run)
    row = {
        "log_time": run.log_time[-1],
        "log_loss": run.log_loss[-1],
        "accuracy": run.accuracy[-1],
        "pure_neurons": run.counts @ is_pure(run.shares[-1], thresholds.delta).any(axis=1),
        "growing_neurons": None if growing is None else run.counts @ growing,
        "settled_neurons": run.settled.sum() if "settled" in run.arrays else None,
        "weighted_grows": run.status == "limit" and bool((run.counts[run.growing] > 1).any()),
        "limit_margin": run.limit_margin,
        "decayed_neurons": None if decayed is None else decayed.sum(),
        "collapsed": bool(_get_decayed_mask(run).all()),
        "key_set": "{" + ", ".join(run.class_names[index] for index in key_classes) + "}",
        "spectral_count": int(compute_spectral_count(run.spectral_weights[-1], thresholds.delta)),
        "evaluations": run.statistics.get("evaluations"),
        "seconds": run.statistics.get("seconds"),
    }
    if "test_accuracy" in run.arrays:
        row["test_accuracy"] = run.test_accuracy[-1]
    row |= {
        name: np.average(run.arrays[name], weights=run.counts)
        for name in ALIGNMENT_NAMES
        if name in run.arrays
    }
    return row


def compute_run_statistics(run: Run, thresholds: Thresholds) -> dict[str, np.ndarray]:
    """Compute the arrays of `run` at `thresholds` that are averaged over seeds, for K classes.

    pure (3, deltas, K + 1): the last multiplicities, their lower bounds and their upper bounds.
        The last column is the fraction that is pure for any class.
    initial (deltas, K + 1): the same fractions at the start.
    live (deltas, K + 1): the same at the end, without the neurons that have decayed.
    energy (K,): the mean of the shares, each neuron weighted by its squared norm.
    growing (K + 1,): growing neurons that are pure for each class, and then for none.
    growing_counts (K,): growing neurons, each split among the classes by its shares.
    growing_by_class (K,), pure_growing_by_class (K,): the results of `Run.growing_by_class`.
    margin (): `Run.limit_margin`.
    leading (K,): non-zero neurons whose largest share is in each class.
    spectral_weight (K,)
    auc (K,), by_initial_share (BIN_COUNT, K): see `_compute_predictability`.
    """
    initial_shares = run.shares[0]
    final_shares = run.shares[-1]
    counts = run.counts
    live_shares = final_shares * ~_get_decayed_mask(run)[:, None]
    growing_by_class, pure_growing_by_class = run.growing_by_class(thresholds.delta)
    classes = find_pure_class(final_shares, thresholds.delta)
    class_count = final_shares.shape[1]
    norms = run.norms[-1].astype(float)
    energy = counts * np.square(norms / (norms.max() or 1)) @ final_shares
    is_nonzero = final_shares.any(axis=1)
    return {
        **compute_verdict_statistics(run, thresholds),
        "initial": _compute_pure_fractions(initial_shares, counts, thresholds.deltas),
        "live": _compute_pure_fractions(live_shares, counts, thresholds.deltas),
        "energy": energy / (energy.sum() or np.nan),
        "growing": np.bincount(classes[run.growing] % (class_count + 1), minlength=class_count + 1),
        "growing_by_class": growing_by_class,
        "pure_growing_by_class": pure_growing_by_class,
        "margin": np.array(run.limit_margin),
        "leading": np.bincount(final_shares[is_nonzero].argmax(axis=1), minlength=class_count),
        "spectral_weight": run.spectral_weights[-1],
        **_compute_predictability(initial_shares, classes, counts),
        **compute_neighbour_statistics(run, thresholds.deltas),
    }


def compute_verdict_statistics(run: Run, thresholds: Thresholds) -> dict[str, np.ndarray]:
    """Compute the part of `compute_run_statistics` that the verdicts and the wide model need."""
    final_shares = run.shares[-1]
    # The error of weighted neurons is part of the spread over seeds, so they have no bounds.
    bounds = (final_shares, final_shares) if run.settings.sample else run.share_range()
    pure = _compute_pure_fractions(np.stack([final_shares, *bounds]), run.counts, thresholds.deltas)
    pure[2] += [run.sampling_bias(delta, any_class=True) for delta in thresholds.deltas]
    return {"pure": np.minimum(pure, 1), "growing_counts": final_shares[run.growing].sum(axis=0)}


def _get_decayed_mask(run: Run) -> np.ndarray:
    return run.arrays.get("decayed", np.zeros(run.settings.neurons, bool))


def _compute_pure_fractions(
    shares: np.ndarray, counts: np.ndarray, deltas: list[float]
) -> np.ndarray:
    """Map `shares` (..., m, K) to pure fractions (..., deltas, K + 1), weighted by `counts`."""
    shares = np.ascontiguousarray(shares.swapaxes(-1, -2))
    shares = np.concatenate([shares, shares.max(axis=-2, keepdims=True)], axis=-2)
    return np.stack([is_pure(shares, delta) @ counts / counts.sum() for delta in deltas], axis=-2)


def _compute_predictability(
    initial: np.ndarray, classes: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Measure how well a neuron's `initial` share (m, K) predicts its final pure class.

    `auc` is the probability that a neuron that ends pure for a class began with a larger share of
    it than one that does not. `by_initial_share` is the fraction that ends pure, in each decile of
    the initial share.
    """
    width = counts.sum()
    class_count = initial.shape[1]
    order = np.argsort(initial, axis=0)
    weights = counts[order].astype(float)
    positives = weights * (classes[order] == np.arange(class_count))
    negatives = weights - positives
    pair_counts = positives.sum(axis=0) * negatives.sum(axis=0)
    concordant = (positives * negatives.cumsum(axis=0)).sum(axis=0)
    binned = np.full((BIN_COUNT, class_count), np.nan)
    if width >= BIN_COUNT:
        edges = np.arange(BIN_COUNT + 1) * width // BIN_COUNT
        cumulative = (
            np.pad(values.cumsum(axis=0), ((1, 0), (0, 0))).T for values in (weights, positives)
        )
        edge_values = [np.interp(edges, *values) for values in zip(*cumulative, strict=True)]
        binned = (np.diff(edge_values) / np.diff(edges)).T
    return {
        "auc": concordant / np.where(pair_counts > 0, pair_counts, np.nan),
        "by_initial_share": binned,
    }
