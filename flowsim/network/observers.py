"""The functions of the `observe` setting, which are evaluated for each frame of a run."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsim.network.resources import get_capacity
from flowsim.network.variables import get_observed_name
from flowsim.support.errors import InputError
from flowsim.support.machine import require_memory

if TYPE_CHECKING:
    from flowsim.network.run import Run

type ObservedRow = dict[str, np.ndarray]  # one frame's values, by variable name


class UserObservables:
    """A function that fails at the start stops the run. Later it only leaves NaN in that frame."""

    def __init__(self, run: Run) -> None:
        observe: Any = run.settings.observe
        self._functions = observe.value
        self._group = run.group
        self.errors: dict[str, str] = dict(run.statistics.get("observer_errors", {}))
        columns = {get_observed_name(name): values for name, values in run.observed.items()}
        for name in [name for name in self._functions if name not in run.observed]:
            columns[get_observed_name(name)] = self._start_column(name, run)
        self._missing_row = {
            key: np.full_like(column[0], np.nan) for key, column in columns.items()
        }
        # The values in the run's frames so far: an object array (frames,) of `ObservedRow`.
        self.stored_rows = np.empty(len(run.log_time), object)
        self.stored_rows[:] = [
            {key: column[index] for key, column in columns.items()}
            for index in range(len(run.log_time))
        ]
        if len(run.edit_log_time) and run.log_time[-2] == run.edit_log_time[-1]:
            last_row = self.stored_rows[-1]  # an edit leaves its frame's values missing
            for key, value in self(run.weights[-1]).items():
                if np.isnan(last_row[key]).all():
                    last_row[key] = value

    def __call__(self, weights: np.ndarray) -> ObservedRow:
        """Return the values for `weights` (3, m, n), with NaN for functions absent on resume."""
        row = {key: missing.copy() for key, missing in self._missing_row.items()}
        for name in self._functions:
            try:
                value = self._evaluate_observer(name, weights)
                target = row[get_observed_name(name)]
                if value.shape != target.shape:
                    raise ValueError(f"its shape changed from {target.shape} to {value.shape}")
                np.copyto(target, value)
            except Exception as error:
                if name not in self.errors:
                    self.errors[name] = _describe_error(error)
                    template = "the observer %r failed, and the run continues with NaN there: %s"
                    logging.getLogger("flowsim").warning(template, name, self.errors[name])
        return row

    def to_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the object array `rows` (frames,) as one array (frames, ...) for each variable."""
        return {key: np.array([row[key] for row in rows]) for key in self._missing_row}

    def _start_column(self, name: str, run: Run) -> np.ndarray:
        """Return a new function's values: NaN in all frames of `run` but the last."""
        try:
            value = self._evaluate_observer(name, run.weights[-1])
        except Exception as error:
            raise InputError(f"the observer {name!r} failed: {_describe_error(error)}") from error
        frame_count = max(get_capacity(run.settings).frame_count, len(run.log_time))
        require_memory(
            3 * frame_count * value.nbytes, f"observing {name!r}", "return fewer numbers"
        )
        column = np.full((len(run.log_time), *value.shape), np.nan, value.dtype)
        column[-1] = value
        return column

    def _evaluate_observer(self, name: str, weights: np.ndarray) -> np.ndarray:
        value = self._functions[name](weights.copy(), self._group)
        value = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if value.dtype.kind not in "biufc" or not value.size:
            raise TypeError("it must return a number or an array of numbers")
        return value.astype(np.result_type(value, float))


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
