"""Saving a job's records, with their elapsed time and library versions."""

import dataclasses
import math
import platform
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

from flowsim.runs.experiment import Job
from flowsim.runs.record import Record
from flowsim.support import clock
from flowsim.support.threads import parallel_map

if TYPE_CHECKING:
    from flowsim.storage.writer import RunFile

# Smaller files are saved in parallel, since a save mostly waits for the disk. Larger ones are not,
# since each thread holds a whole file in memory.
_MAX_PARALLEL_BYTES = 10e6


class Checkpointer:
    """Tracks a job's wall-clock budget, and saves its records to `files` (one each, or none)."""

    def __init__(
        self, job: Job, records: Sequence[Record], files: Sequence["RunFile"], start_time: float
    ) -> None:
        self._job = job
        self._files = files
        self._start_time = start_time
        spent_seconds = max(record.get_spent("seconds") for record in records)
        self._budget_seconds = (records[0].settings.max_seconds or math.inf) - spent_seconds
        self._initial_statistics = [record.statistics for record in records]
        self._ended_records: dict[int, Any] = {}  # by index
        self._progress_fraction = 0.0
        self.last_save_seconds = 0.0  # since `start_time`

    @property
    def elapsed_seconds(self) -> float:
        return clock.get_time() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        return self._budget_seconds - self.elapsed_seconds

    def is_out_of_time(self) -> bool:
        """Return whether the budget `max_seconds` is exhausted."""
        return self.remaining_seconds < 0

    def save_records(self, is_out_of_time: bool = False) -> list[Any]:
        """Save and return the records. If `is_out_of_time`, unfinished ones get status `budget`."""
        self.last_save_seconds = self.elapsed_seconds
        self._progress_fraction = float(self._job.progress()[0])
        records = [
            self._ended_records.get(index) or self._add_metadata(index, record, is_out_of_time)
            for index, record in enumerate(self._job.records())
        ]
        if self._files:
            byte_count = sum(array.nbytes for array in records[0].arrays.values())
            map_function = parallel_map if byte_count < _MAX_PARALLEL_BYTES else map
            list(map_function(lambda k: self._files[k].save(records[k]), range(len(records))))
        return records

    def _add_metadata(self, index: int, record: Record, is_out_of_time: bool) -> Record:
        initial = self._initial_statistics[index]
        seconds = initial.get("seconds", 0) + self.last_save_seconds
        statistics = record.statistics | {"seconds": seconds}
        record = dataclasses.replace(record, statistics=statistics, versions=get_library_versions())
        if record.status == "unfinished" and is_out_of_time:
            record.status = "budget"
            advice = "`flowsim resume` grants it again"
            if statistics.get("steps") == initial.get("steps", 0):
                advice = "no step was completed, so resume with a larger `max_seconds`"
            record.message = (
                f"the budget of {record.settings.max_seconds:g} seconds ran out; {advice}"
            )
        statistics.pop("progress", None)
        if record.status == "unfinished":
            statistics["progress"] = self._progress_fraction
        else:
            self._ended_records[index] = record
        return record


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python, flowsim and the numerical libraries."""
    libraries = ("flowsim", "numpy", "scipy", "torch", "torchdiffeq", "h5py")
    return {"python": platform.python_version()} | {
        name: metadata.version(name) for name in libraries
    }
