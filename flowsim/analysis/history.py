"""A run's curves without its neurons, so that many runs fit in memory and can share a time grid."""

from collections.abc import Iterable
from functools import reduce
from operator import or_

import numpy as np

from flowsim.measures.timeline import Timeline, interpolate_frames
from flowsim.network.run import Run
from flowsim.runs.record import Record
from flowsim.support.options import DEFAULT_DELTA

_DIVERGING_VARIABLES = ("log_loss", "test_log_loss", "margin")  # these have no finite limit


class History:
    """The curves of `run`. `times` are in the unit of `clock`: log_time, or transformer steps."""

    def __init__(self, run: Record, delta: float = DEFAULT_DELTA) -> None:
        self.settings = run.settings
        self.status = run.status
        self.clock = run.TIME_VARIABLES["frame"]
        self.times = run.arrays[self.clock]
        self.class_names = run.arrays["class"].tolist()
        self.dimensions = {
            name: dimensions[1:]
            for name, (dimensions, *_) in run.variables.items()
            if dimensions[0] == "frame" and "neuron" not in dimensions and name != self.clock
            if name in run.VARIABLES or len(dimensions) == 1  # an observer's axes may be neurons
        }
        self._series = {name: run.arrays[name] for name in self.dimensions}
        if isinstance(run, Run):
            self.commitments = run.commitments(delta)
            self.timeline = Timeline.from_frames(run.log_time, run.log_loss)
            self._series["normalised_margin"] = run.normalised_margin
            self.dimensions |= dict.fromkeys(("multiplicity", "committed"), ("class",))
            self.dimensions["normalised_margin"] = ()

    def evaluate(self, grid: np.ndarray, name: str) -> np.ndarray:
        """Return the curve `name` (points, ...) at the times of `grid` (points,).

        It is nan after the end of the run, unless the variable has converged.
        """
        if name in self._series:
            values = interpolate_frames(self.times, self._series[name], grid)
        else:
            values = self.commitments.compute_curves(grid)[name == "committed"]
        has_finite_limit = self.status == "limit" and name not in _DIVERGING_VARIABLES
        if not (self.status == "stationary" or has_finite_limit):
            values[grid > self.times[-1]] = np.nan
        return values


def merge_timelines(histories: Iterable[History]) -> Timeline:
    """Return the time scale that covers all `histories`."""
    return reduce(or_, (history.timeline for history in histories))


def build_common_grid(histories: list[History], count: int) -> np.ndarray:
    """Return `count` times from 0 to the latest end of `histories`, equally spaced on an axis."""
    if histories[0].clock == "log_time":
        return merge_timelines(histories).build_grid(count)
    return np.linspace(0, max(history.times[-1] for history in histories), count)
