"""A cell's runs as a statistical sample over seeds, and the grouping of samples into series."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowsim.measures.timeline import Timeline
from flowsim.network.outcomes import allows_inactive_neurons
from flowsim.network.run import Run
from flowsim.network.settings import Settings
from flowsim.reports.conjecture.run_statistics import (
    Thresholds,
    build_run_row,
    compute_run_statistics,
)
from flowsim.runs.identity import RESOURCE_SETTINGS
from flowsim.studies.results import Cell
from flowsim.studies.statistics import (
    ALPHA,
    BoundedMean,
    Interval,
    compute_bounded_fraction,
    compute_fraction_interval,
    compute_proportion_interval,
)
from flowsim.support.errors import StoreError
from flowsim.support.registry import DYNAMICS

CURVE_POINTS = 120


@dataclass(eq=False)
class Sample:
    """The runs of one cell. `arrays` has only the complete runs: those that reached their end."""

    cell: Cell
    thresholds: Thresholds
    rows: list[dict[str, Any]]  # one for each seed, complete or not
    arrays: dict[str, np.ndarray]  # the run statistics and "curves", with the seed as first axis
    settings: Settings | None = None  # None if no run has started
    mean_so_far: Any = None  # the mean last multiplicities of all started runs
    timeline: Any = None  # covers the complete runs

    @property
    def curve_times(self) -> np.ndarray:
        return self.timeline.build_grid(CURVE_POINTS)

    @property
    def width(self) -> int:
        return self.cell.settings["width"]

    @property
    def is_sampled(self) -> bool:
        return bool(self.cell.settings.get("sample"))

    @property
    def neuron_count(self) -> int:
        """The number of simulated neurons in a run, which limits the resolution of a fraction."""
        return self.settings.neurons if self.settings else self.width

    @property
    def group_name(self) -> str:
        return self.cell.settings["group"]

    @property
    def group(self) -> Any:
        return self.settings and self.settings.group

    @property
    def statuses(self) -> Counter[str]:
        return Counter(row["status"] for row in self.rows)

    @property
    def run_count(self) -> int:
        return sum(row["complete"] for row in self.rows)

    @property
    def incomplete_count(self) -> int:
        """The number of runs that started but are not complete. Unstarted runs add no bias."""
        return len(self.rows) - self.run_count - self.statuses["missing"]

    @property
    def dynamics_class(self) -> Any:
        """The class of the runs' dynamics."""
        return DYNAMICS[self.cell.settings["dynamics"]]

    @property
    def is_surrogate(self) -> bool:
        return self.dynamics_class.has_independent_neurons

    @property
    def has_decay(self) -> bool:
        return self.cell.settings["weight_decay"] > 0

    def _select_deltas(self, delta_index: Any) -> Any:
        return self.thresholds.delta_index if delta_index is None else delta_index

    def estimate_live(self, delta_index: Any = None) -> Interval:
        """Estimate ν (K + 1,) without decayed neurons, by class and in total, at `delta_index`."""
        index = self._select_deltas(delta_index)
        return compute_fraction_interval(self.arrays["live"][:, index], self.neuron_count)

    def get_multiplicities(self, delta_index: Any = None) -> np.ndarray:
        """Return ν and its bounds (seeds, 3, K). `delta_index` defaults to the report's δ."""
        return self.arrays["pure"][:, :, self._select_deltas(delta_index), :-1]

    def get_uncommitted(self, delta_index: Any = None) -> np.ndarray:
        """Return the fraction that is pure for no class at `delta_index`, and bounds (seeds, 3)."""
        pure = self.arrays["pure"][:, :, self._select_deltas(delta_index), -1]
        return 1 - pure[:, [0, 2, 1]]

    def get_between_thresholds(self) -> np.ndarray:
        """Return the fraction (seeds, 3) that is pure at the largest δ but not at the smallest."""
        return np.maximum(self.get_uncommitted(0) - self.get_uncommitted(-1)[:, [0, 2, 1]], 0)

    def estimate_mean(self, fractions: np.ndarray, alpha: float = ALPHA) -> BoundedMean:
        """Estimate the mean of `fractions` (seeds, 3, ...) at level `alpha`, with all bounds."""
        pooled = self.is_surrogate  # its neurons are independent by construction
        return compute_bounded_fraction(
            fractions, self.neuron_count, self.incomplete_count, alpha, pooled
        )

    def estimate_sampling_interval(self, fractions: np.ndarray) -> Interval:
        """Estimate the mean of `fractions` (seeds, 3, ...), with only the sampling error."""
        exact = fractions[:, [0, 0, 0]]
        return compute_bounded_fraction(exact, self.neuron_count, pooled=self.is_surrogate).interval

    def estimate_probability(self, count: int, total: int | None = None) -> Interval:
        """Estimate the probability of an event that occurs in `count` of `total` complete runs.

        `total` defaults to all of them. The limits allow either outcome in each incomplete run.
        """
        total = self.run_count if total is None else total
        low, high = (
            compute_proportion_interval(count + k, total + self.incomplete_count)
            for k in (0, self.incomplete_count)
        )
        return Interval(count / total if total else math.nan, low.low, high.high)


Series = Sequence[Sample]  # samples that differ only in the width, sorted by it


def _load_run(cell: Cell, seed: int) -> Run | dict[str, str]:
    """Load the run of `seed`, or return the status and message that explain its absence."""
    if not cell.path(seed).exists():
        return {"status": "missing", "message": "not started"}
    try:
        return cell.load(seed, weights=allows_inactive_neurons(cell.settings["activation"]))
    except StoreError as error:
        return {"status": "unreadable", "message": str(error)}


def read_sample(cell: Cell, thresholds: Thresholds) -> Sample:
    """Compute the statistics of the runs of `cell` at `thresholds`, loading one run at a time."""
    sample = Sample(cell, thresholds, [], {})
    run_statistics = []
    histories = []
    is_complete = []
    for seed in cell.seeds:
        row: dict[str, Any] = {"seed": seed, "status": "", "complete": False, "message": ""}
        sample.rows.append(row)
        if isinstance(run := _load_run(cell, seed), dict):
            row |= run
            continue
        sample.settings = run.settings
        row |= {"status": run.status, "message": run.message}
        row["complete"] = is_run_complete(run, cell.settings["max_evaluations"])
        row |= build_run_row(run, thresholds)
        run_statistics.append(compute_run_statistics(run, thresholds))
        is_complete.append(row["complete"])
        if row["complete"]:
            histories.append(run.commitments(thresholds.delta))
            timeline = Timeline.from_frames(run.log_time, run.log_loss)
            sample.timeline = timeline | (sample.timeline or timeline)
    if not run_statistics:
        return sample
    stacked = {
        name: np.array([statistics[name] for statistics in run_statistics])
        for name in run_statistics[0]
    }
    sample.mean_so_far = stacked["pure"][:, 0].mean(axis=0)
    sample.arrays = {name: values[is_complete] for name, values in stacked.items()}
    if histories:
        # A complete run that ends early is stationary, so its curve is extended as a constant.
        grid = sample.curve_times
        sample.arrays["curves"] = np.array([history.compute_curves(grid) for history in histories])
    return sample


def is_run_complete(run: Run, max_evaluations: int | None) -> bool:
    """Test `run` for a final status. An optimizer may also end at the budget `max_evaluations`."""
    if run.status == "budget" and run.settings.training.is_complete_at_budget:
        budget = run.settings.replace(max_evaluations=max_evaluations)
        return abs(math.expm1(run.log_time[-1]) - budget.evaluation_budget) < 1.5
    return run.status in ("limit", "stationary", "horizon")


def include_sample_setting(names: Sequence[str]) -> tuple[str, ...]:
    """Add "sample" to the setting `names` if they include "width", with which it varies."""
    return (*names, *["sample"] * ("width" in names))


def group_samples(samples: Iterable[Sample], *free_settings: str) -> list[list[Sample]]:
    """Group the `samples` that differ only in `free_settings`, and sort each set by width.

    The sets are sorted by their text settings, in the study's order, and then by the numeric ones.
    """
    free_settings = include_sample_setting(free_settings)
    groups: dict[tuple[Any, ...], list[Sample]] = {}
    for sample in samples:
        key = tuple(
            v
            for k, v in sample.cell.settings.items()
            if k not in (*free_settings, *RESOURCE_SETTINGS)
        )
        groups.setdefault(key, []).append(sample)
    text_values = list(
        dict.fromkeys(v for key in groups for v in key if not isinstance(v, int | float))
    )

    def get_sort_key(key: tuple[Any, ...]) -> list[float]:
        numbers = [value for value in key if isinstance(value, int | float)]
        return [*(text_values.index(value) for value in key if value in text_values), *numbers]

    return [
        sorted(groups[key], key=lambda s: (s.width, not s.is_sampled))
        for key in sorted(groups, key=get_sort_key)
    ]


def predict_by_dimension(sample: Sample) -> dict[str, np.ndarray]:
    """Return the fractions (K,) ∝ d² and ∝ d³ for `sample`. A complex pair counts twice."""
    ranks = sample.group.ranks
    cubes = sample.group.ranks * sample.group.dimensions
    return {"rank": ranks / ranks.sum(), "cube": cubes / cubes.sum()}


def find_surrogate(sample: Sample, samples: Sequence[Sample]) -> Sample | None:
    """Find in `samples` the largest converged surrogate on the group of `sample`."""
    candidates = [
        other
        for other in samples
        if other.is_surrogate
        and other.run_count
        and other.cell.settings["until"] == "limit"
        and other.group_name == sample.group_name
    ]
    return max(candidates, key=lambda other: other.width * other.run_count, default=None)
