"""A study as an xarray Dataset, with one labelled array for each quantity."""

import math
from collections.abc import Iterable
from os import PathLike
from typing import Any

import numpy as np
import pandas
import xarray

from flowsim.analysis.history import History, build_common_grid
from flowsim.studies.results import find_varying_settings, read_results
from flowsim.support.errors import InputError
from flowsim.support.machine import require_memory
from flowsim.support.options import (
    DEFAULT_DELTA,
    make_integer_parser,
    parse_purity_threshold,
    parse_setting,
)

type LabelIndices = dict[Any, int]  # label → index along a dimension


def load_study(
    folder: str | PathLike[str], delta: float = DEFAULT_DELTA, points: int = 200
) -> xarray.Dataset:
    """Return the curves of every run in the study directory `folder`, at `points` common times.

    The dimensions are the settings that vary, the seed, the time and the class. `delta` is the
    purity threshold. A value is NaN where its run, its class or its time is missing.
    """
    delta = parse_setting("delta", delta, parse_purity_threshold)
    points = parse_setting("points", points, make_integer_parser(2, 100_000))
    cells = read_results(folder).cells
    runs = [
        (cell.settings | {"seed": run.settings.seed}, History(run, delta))
        for cell in cells
        for run in cell.runs()
    ]
    if not runs:
        raise InputError(f"no run in {folder} has started yet; sweep it first")
    histories = [history for _, history in runs]
    axes = {
        name: _index_labels(cell.settings[name] for cell in cells)
        for name in find_varying_settings(cells)
    }
    axes["seed"] = _index_labels(seed for cell in cells for seed in cell.seeds)
    classes = _index_labels(name for history in histories for name in history.class_names)
    time_name = histories[0].clock
    times = build_common_grid(histories, points)
    shape = [len(axis) for axis in axes.values()]
    required_bytes = 8 * math.prod(shape) * points * (3 * len(classes) + 6)
    require_memory(required_bytes, f"the grid of the study in {folder}", "use fewer points")

    statuses = np.full(shape, "missing", "U10")
    end_times = np.full(shape, np.nan)
    data = {"status": ([*axes], statuses), "end": ([*axes], end_times)}
    for settings, history in runs:
        index = tuple(axis[_to_label(settings[name])] for name, axis in axes.items())
        statuses[index] = history.status
        end_times[index] = history.times[-1]
        for name, dimensions in history.dimensions.items():
            values = history.evaluate(times, name)
            if dimensions == ("class",):
                padded = np.full((points, len(classes)), np.nan)
                padded[:, [classes[class_name] for class_name in history.class_names]] = values
                values = padded
            if name not in data:
                missing = np.full([*shape, *values.shape], np.nan)
                data[name] = [*axes, time_name, *dimensions], missing
            data[name][1][index] = values
    labels = {name: pandas.Index(axis) for name, axis in (axes | {"class": classes}).items()}
    fixed = {k: v for k, v in cells[0].settings.items() if k not in axes and v is not None}
    return xarray.Dataset(data, labels | {time_name: times}, fixed | {"delta": delta})


def _to_label(value: Any) -> Any:
    """Return the coordinate label of a setting's `value`. None is "default", as in study files."""
    if value is None:
        return "default"
    return value if np.isscalar(value) else str(value)


def _index_labels(values: Iterable[Any]) -> LabelIndices:
    """Index the distinct `values`: numbers in ascending order, then strings in the given order."""
    labels = dict.fromkeys(map(_to_label, values))
    ordered = sorted(labels, key=lambda label: math.inf if isinstance(label, str) else label)
    return {label: index for index, label in enumerate(ordered)}
