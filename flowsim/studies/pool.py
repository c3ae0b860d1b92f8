"""The interface of a sweep's workers, which are local or on a cluster."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from flowsim.support.errors import FlowsimError
from flowsim.support.machine import MemoryByDevice


class WorkerLost(FlowsimError):
    """A task's process died. `crash_count` includes the pool's own retries of the task."""

    def __init__(self, message: str, crash_count: int = 1) -> None:
        super().__init__(message)
        self.crash_count = crash_count


class Pool(Protocol):
    def get_slot_count(self) -> int:
        """Return how many tasks can currently run in parallel."""

    def has_memory_for(self, tasks: Sequence[MemoryByDevice]) -> bool:
        """Return whether tasks with the memory requirements `tasks` can run in parallel."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Schedule `function(*arguments)` on any worker."""

    def request_stop(self) -> float:
        """Ask the running tasks to return now. Return the seconds to wait for their results."""

    def close(self) -> None:
        """Discard the running tasks and release the workers."""
