"""The data of the page of a study, or of several runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.explorer.description import WEIGHT_LABELS, describe_settings, format_value
from flowsim.explorer.figures import make_time_axis, thin_indices
from flowsim.explorer.neurons import to_fixed_point
from flowsim.explorer.study_runs import (
    TRANSFORMER_QUANTITIES,
    RunSource,
    RunSummary,
    summarise_runs,
)
from flowsim.explorer.theory import describe_verdicts, predict_samples
from flowsim.measures.weighting import WEIGHT_NAMES
from flowsim.plots.style import FOREGROUND, get_class_colours
from flowsim.reports.conjecture.run_statistics import Thresholds
from flowsim.reports.conjecture.samples import Sample, predict_by_dimension
from flowsim.studies.results import Cell, find_varying_settings, format_label
from flowsim.studies.statistics import compute_mean_interval
from flowsim.support.errors import InputError
from flowsim.support.times import format_time

_MAX_CURVE_VALUES = 2_500_000  # of two bytes each, so that the page stays below 15 MB
_MIN_CURVE_POINTS = 24  # rather than fewer points, the curves are stored for only one δ

type CellRuns = tuple[Cell, list[RunSummary]]


def build_study_data(
    title: str, sources: Sequence[RunSource], thresholds: Thresholds
) -> dict[str, Any]:
    """Build the data for assets/study.js from `sources`, at `thresholds`, with `title`."""
    summaries = summarise_runs(sources, thresholds)
    if not (started := [run for run in summaries if run.kind]):
        raise InputError(f"no run in {title} has a readable checkpoint yet; sweep it first")
    if len({run.kind for run in started}) > 1:
        raise InputError("networks and transformers cannot share a page; view them separately")
    is_network = started[0].kind == "network"
    cells = _group_into_cells(sources, summaries)
    varying = find_varying_settings([cell for cell, _ in cells])
    fixed = {name: value for name, value in cells[0][0].settings.items() if name not in varying}
    statuses = Counter(run.status for run in summaries).most_common()
    data: dict[str, Any] = {
        "title": title,
        "status": f"{len(summaries):,} runs at {len(cells):,} settings: "
        + ", ".join(f"{count:,} {status}" for status, count in statuses)
        + ".",
        "notes": [],
        "settings": describe_settings(type(started[0].settings), fixed),
        "deltas": thresholds.deltas,
        "delta": thresholds.delta,
        "axes": [_describe_axis(name, [cell for cell, _ in cells]) for name in varying],
    }
    data |= _describe_networks(cells, thresholds) if is_network else _describe_transformers(cells)
    curves = _build_curves(started, thresholds.delta_index)
    for entry, (cell, runs) in zip(data["cells"], cells, strict=True):
        entry["label"] = format_label(cell.settings, varying) or "all runs"
        entry["settings"] = {name: format_value(cell.settings[name]) for name in varying}
        entry["complete_count"] = sum(run.is_complete for run in runs)
    data["runs"] = [
        {"cell": index, "name": run.name, "seed": str(run.seed), "status": run.status}
        | {"message": run.message, "final": run.arrays.get("final"), "curves": curves.get(run)}
        for index, (_, runs) in enumerate(cells)
        for run in runs
    ]
    if is_network:
        timeline = reduce(or_, (run.timeline for run in started))
        labels = {run.settings.training.time_label for run in started}
        data["time_axis"] = make_time_axis(timeline, " or ".join(sorted(labels)))
    for run_curves in curves.values():
        times = run_curves["times"]
        run_curves["positions"] = (
            timeline.get_position(times) if is_network else times.astype(float)
        )
        run_curves["times"] = [
            f"t = {format_time(time)}" if is_network else f"step {time:,}"
            for time in times.tolist()
        ]
    return data


def _group_into_cells(
    sources: Sequence[RunSource], summaries: Sequence[RunSummary]
) -> list[CellRuns]:
    """Group the runs that differ only in the seed. Those of one study keep its cells.

    An edited run, or one that repeats a seed, is no further seed. It gets a cell of its own, and
    its name as the setting "variant".
    """
    groups: dict[Any, list[RunSummary]] = defaultdict(list)
    if all(isinstance(source.location, Cell) for source in sources):
        for source, run in zip(sources, summaries, strict=True):
            groups[source.location].append(run)
        return list(groups.items())
    seen = set()
    for run in summaries:
        if run.kind:
            is_variant = run.is_edited or (run.identity, run.seed) in seen
            groups[run.identity, run.name if is_variant else None].append(run)
            if not is_variant:
                seen.add((run.identity, run.seed))
    cells = []
    for (_, variant), runs in groups.items():
        settings = runs[0].settings.to_dict() | {"variant": variant}
        del settings["seed"]
        cells.append((Cell(Path(), settings, [run.seed for run in runs]), runs))
    return cells


def _describe_axis(name: str, cells: Sequence[Cell]) -> dict[str, Any]:
    """Return the distinct values of the setting `name` in `cells`, and the type of its axis."""
    values = list(dict.fromkeys(cell.settings[name] for cell in cells))
    axis_type = "category"
    if all(type(value) in (int, float) for value in values):
        values.sort()
        axis_type = "log" if 0 < 4 * values[0] <= values[-1] else "linear"
    return {"name": name, "type": axis_type, "values": list(map(format_value, values))}


def _describe_networks(cells: Sequence[CellRuns], thresholds: Thresholds) -> dict[str, Any]:
    samples = [_build_sample(cell, runs, thresholds) for cell, runs in cells]
    predictions = predict_samples(samples)
    entries: list[dict[str, Any]] = []
    for sample, (_, runs) in zip(samples, cells, strict=True):
        if sample.settings is None:
            entries.append({"columns": [], "colours": []})
            continue
        intervals = _estimate_intervals(runs).clip(0, 1)
        # By count, these are the report's intervals, which include the bounds of each run.
        by_count = sample.estimate_mean(sample.arrays["pure"]).interval
        intervals[:, 0] = np.stack(np.broadcast_arrays(*by_count), axis=-1).clip(0, 1)
        names = sample.group.class_names
        entries.append(
            {
                "columns": [*names, "any class"],
                "colours": [*get_class_colours(len(names)), FOREGROUND],
                "intervals": intervals.astype(np.float32),
                "rank_fractions": np.append(predict_by_dimension(sample)["rank"], 1),
                "model": predictions.get(sample),
            }
        )
    return {
        "is_network": True,
        "quantities": [[name, WEIGHT_LABELS[name]] for name in WEIGHT_NAMES],
        "cells": entries,
        "verdicts": describe_verdicts(samples),
    }


def _describe_transformers(cells: Sequence[CellRuns]) -> dict[str, Any]:
    entries: list[dict[str, Any]] = []
    for _, runs in cells:
        entries.append({"columns": [], "colours": []})
        if any(run.kind for run in runs):
            upper_limits = np.array([1, 1, np.inf])[:, None, None]  # two fractions and a step
            intervals = _estimate_intervals(runs).clip(0, upper_limits)
            entries[-1] = {"columns": ["mean"], "colours": [FOREGROUND], "intervals": intervals}
    return {
        "is_network": False,
        "quantities": TRANSFORMER_QUANTITIES,
        "cells": entries,
        "verdicts": [],
        "time_axis": {"title": {"text": "step"}},
        "curve_columns": {"columns": ["train", "validation"], "colours": get_class_colours(2)},
    }


def _build_sample(cell: Cell, runs: Sequence[RunSummary], thresholds: Thresholds) -> Sample:
    """Build as much of the report's sample of `runs` as its intervals and verdicts need."""
    rows = [{"status": run.status, "complete": run.is_complete} for run in runs]
    sample = Sample(cell, thresholds, rows, {})
    if started := [run for run in runs if run.kind]:
        sample.settings = started[0].settings
        is_complete = [run.is_complete for run in started]
        sample.arrays = {
            name: np.array([run.arrays[name] for run in started])[is_complete]
            for name in ("pure", "growing_counts")
        }
    return sample


def _estimate_intervals(runs: Sequence[RunSummary]) -> np.ndarray:
    """Return Student's intervals (deltas, quantities, columns, 3) over the complete `runs`.

    For each quantity, only the runs in which it is defined count.
    """
    started = [run for run in runs if run.kind]
    values = np.array([run.arrays["final"] for run in started])
    values = values[[run.is_complete for run in started]]
    intervals = [
        np.stack(compute_mean_interval(quantity[~np.isnan(quantity).any(axis=(1, 2))]), axis=-1)
        for quantity in np.moveaxis(values, 2, 0)
    ]
    return np.stack(intervals, axis=1)


def _build_curves(runs: Sequence[RunSummary], delta_index: int) -> dict[RunSummary, dict[str, Any]]:
    """Return the times and curves of `runs`. If they are too large, only for `delta_index`."""

    def count_points(deltas: slice) -> int:
        curve_count = sum(math.prod(run.arrays["curves"][deltas].shape[:-1]) for run in runs)
        return max(_MAX_CURVE_VALUES // curve_count, 2)

    deltas = slice(None)
    if count_points(deltas) < _MIN_CURVE_POINTS and len(runs[0].arrays["curves"]) > 1:
        deltas = slice(delta_index, delta_index + 1)
    max_points = count_points(deltas)
    curves = {}
    for run in runs:
        points = thin_indices(len(run.arrays["times"]), max_points)
        values = to_fixed_point(run.arrays["curves"][deltas][..., points])
        curves[run] = {"times": run.arrays["times"][points], "values": values}
    return curves
