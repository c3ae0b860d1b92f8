"""The wide model for a series of widths. Only k comes from the runs; nothing is fitted to ν."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from flowsim.analysis.wide_prediction import MAX_WIDTH
from flowsim.reports.conjecture.samples import Sample
from flowsim.support.threads import configure_numerics
from flowsim.wide.blocks import get_kinds
from flowsim.wide.estimates import Estimate, estimate_multiplicity
from flowsim.wide.growing import GrowingCounts, estimate_growing_counts
from flowsim.wide.scope import SMALL_GROWING_FRACTION, explain_unsupported_settings

_INTERVAL_TOLERANCE = 0.02  # how far outside the model's interval a measured mean may lie
# How far it may lie from the model's mean at the greatest width, since intervals can be wide.
_MEAN_TOLERANCE = 0.05


def has_model_curves(sample: Sample) -> bool:
    """Test whether figures show the model for `sample`. Width 1 is off their axis, 1/√(ln m)."""
    return is_in_scope(sample) and sample.width > 1


def is_in_scope(sample: Sample) -> bool:
    """Test whether the runs of `sample` follow the conjecture's flow to t = ∞."""
    return explain_unsupported_settings(sample.cell.settings) is None


class WideModel:
    """The model of one series. Arrays are (deltas, classes + 1); the last column is the total."""

    def __init__(self, series: Sequence[Sample]) -> None:
        first = series[0]
        measured = [sample for sample in series if sample.run_count]
        self.tau: float = first.cell.settings["tau"]
        self._group = first.group
        self._deltas = np.array(first.thresholds.deltas)
        self._growing_counts = [
            GrowingCounts(s.width, self.tau, s.arrays["growing_counts"].mean(axis=0), s.run_count)
            for s in measured
        ]
        # Narrower samples can neither confirm the model nor refute it.
        self.tested_samples = [
            sample
            for sample, counts in zip(measured, self._growing_counts, strict=True)
            if counts.growing.sum() <= SMALL_GROWING_FRACTION * sample.width
        ]
        self.limit = self.predict(math.inf).mean

    def predict_growing(self, width: float) -> np.ndarray:
        """Predict the number of growing neurons (classes,) at `width`."""
        return estimate_growing_counts(
            get_kinds(self._group), min(width, MAX_WIDTH), self.tau, self._growing_counts
        )

    def predict(self, width: float, seeds: int = 1) -> Estimate:
        """Predict ν at `width`, with its interval for the mean of `seeds` runs."""
        with configure_numerics():  # BLAS threads would double the CPU time of the model's tables
            return estimate_multiplicity(
                self._group, width, self.tau, self.predict_growing(width), self._deltas, seeds
            )

    @cached_property
    def _distances(self) -> np.ndarray:
        """(tested, 2, ...): each measured mean's distance from the model, and from its interval."""
        rows = []
        for sample in self.tested_samples:
            model = self.predict(sample.width, sample.run_count)
            mean = sample.arrays["pure"][:, 0].mean(0)
            rows.append([abs(mean - model.mean), np.maximum(model.low - mean, mean - model.high)])
        return np.array(rows) if rows else np.full((1, 2, *self.limit.shape), np.nan)

    @property
    def misfit(self) -> np.ndarray:
        """The largest distance of a measured mean from the model; NaN if no width tests it."""
        return self._distances[:, 0].max(axis=0)

    @property
    def is_followed(self) -> np.ndarray:
        """(deltas,): whether the model is tested, and holds for every class at every such width."""
        worst = self._distances.max(axis=-1)
        return (worst[:, 1].max(axis=0) <= _INTERVAL_TOLERANCE) & (worst[-1, 0] <= _MEAN_TOLERANCE)

    def describe_agreement(self, delta_index: int) -> str:
        """Describe how well the measured widths follow the model, at the δ of `delta_index`."""
        if not self.tested_samples:
            return (
                f"untested, since over {SMALL_GROWING_FRACTION:.0%} of the neurons grow "
                "at every finished width"
            )
        widths = ", ".join(f"{sample.width:,.7g}" for sample in self.tested_samples)
        verb = "followed to" if self.is_followed[delta_index] else "not followed: off by"
        return f"{verb} {self.misfit[delta_index].max():.3f} at m = {widths}"


def get_wide_model(series: Sequence[Sample]) -> WideModel:
    """Return the cached model of `series`, which tables, verdicts and figures share."""
    return _create_cached_model(tuple(series))


_create_cached_model = lru_cache(maxsize=256)(WideModel)
