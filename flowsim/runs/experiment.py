"""The interface through which an experiment's runs are started, resumed, estimated and swept."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from flowsim.runs.record import Record
from flowsim.support.errors import InputError
from flowsim.support.machine import MemoryByDevice


class Job(Protocol):
    """Runs in progress. A job does not handle files, signals or the wall-clock budget."""

    def advance(self) -> bool:
        """Take one step. Return False once every run has ended.

        After this raises `threads.Cancelled`, only `records` and `progress` are called.
        """

    def records(self) -> Sequence[Record]:
        """Return each run's current record. That of an ended run is the same object every time."""

    def progress(self) -> tuple[float, str]:
        """Return the estimated fraction of the job's time that has passed, and a status text."""


class Experiment(ABC):
    """A stateless class that is listed in `registry.EXPERIMENTS` under its record's `KIND`."""

    RECORD: ClassVar[type[Record]]

    @classmethod
    def create_settings(cls, values: Mapping[str, Any]) -> Any:
        """Return the checked settings for the user's `values`, and read any file that they name."""
        return cls.RECORD.SETTINGS.from_dict(values)

    @staticmethod
    @abstractmethod
    def start(settings: Any) -> Any:
        """Return the record of a run with `settings`, before its first step."""

    @staticmethod
    @abstractmethod
    def job(records: Sequence[Any]) -> Job:
        """Return a job that continues `records` without modifying them. Only their seeds differ."""

    @staticmethod
    @abstractmethod
    def check(settings: Any, runs: int = 1) -> None:
        """Raise InputError if this machine lacks the resources for `runs` runs with `settings`."""

    @staticmethod
    @abstractmethod
    def memory(settings: Any, runs: int = 1) -> MemoryByDevice:
        """Return the bytes, by device, that a job of `runs` runs with `settings` requires."""

    @staticmethod
    @abstractmethod
    def cost(settings: Any) -> float:
        """Return the relative cost of a run with `settings`, for scheduling and time estimates."""

    @staticmethod
    @abstractmethod
    def file_bytes(settings: Any) -> float:
        """Return the expected file size of a finished run with `settings`."""

    @staticmethod
    def is_predictable(settings: Any) -> bool:
        """Return whether the progress of a job with `settings` extrapolates to its end time."""
        return True

    @staticmethod
    def make_proxy_settings(settings: Any) -> Any:
        """Return settings like `settings` whose run is cheap enough to time in a probe."""
        return settings

    @staticmethod
    def batch_size(settings: Any) -> int:
        """Return the most efficient number of seeds for one job with `settings`."""
        return 1

    @staticmethod
    def verify(record: Any, settings: Any, /) -> None:
        """Raise InputError if a function in `settings` is not the one that `record` used."""
        return

    @staticmethod
    def edit(record: Any, weights: Any, /) -> Any:
        """Return `record` with `weights` in place of its last weights."""
        raise InputError(f"the weights of a {record.KIND} cannot be edited; leave weights out")
