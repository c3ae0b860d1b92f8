"""Workers on a Dask cluster. They need flowsim installed, but no shared file system."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from flowsim.studies.pool import WorkerLost
from flowsim.support.errors import FlowsimError, InputError
from flowsim.support.machine import MemoryByDevice

CONNECT_SECONDS = 10


class DaskPool:
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("a scheduler needs Dask: pip install 'flowsim[cluster]'") from None
        self._address = address
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"no Dask scheduler answers at {address}; give its address as tcp://HOST:PORT"
            ) from None

    @contextmanager
    def _require_connection(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise OSError
            yield
        except OSError:
            raise FlowsimError(
                f"lost the scheduler at {self._address}; the same sweep continues from the files"
            ) from None

    def get_slot_count(self) -> int:
        with self._require_connection():
            return sum(self._client.nthreads().values())

    @cached_property
    def task_memory(self) -> float:
        """The minimum bytes per thread over all workers, since any of them may get any task."""
        with self._require_connection():
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        limits = (w["memory_limit"] / w["nthreads"] for w in workers if w["memory_limit"])
        return min(limits, default=math.inf)

    def has_memory_for(self, tasks: Sequence[MemoryByDevice]) -> bool:
        return all(task["cpu"] <= self.task_memory for task in tasks)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        # The arguments stay in the task, on the scheduler, which can therefore repeat it when a
        # worker dies. Scattered data would die with the worker.
        with self._require_connection(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            task = self._client.submit(_Task(function, arguments), pure=False)
        future: Future[Any] = Future()
        task.add_done_callback(lambda _: _copy_result(future, task))
        return future

    def request_stop(self) -> float:
        return 0.0

    def close(self) -> None:
        with suppress(OSError):
            self._client.close()


class _Task:
    """A call whose arguments Dask does not search for futures or rebuild."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.__name__ = f"flowsim-{function.__name__}"
        self._function = function
        self._arguments = arguments

    def __call__(self) -> Any:
        return self._function(*self._arguments)


def _copy_result(future: Future[Any], task: Any) -> None:
    from distributed import KilledWorker

    try:
        future.set_result(task.result())
    except KilledWorker as error:  # Dask has already retried the task
        crash_count = error.allowed_failures + 1
        future.set_exception(
            WorkerLost(f"{crash_count} workers died, perhaps for lack of memory", crash_count)
        )
    except BaseException as error:
        future.set_exception(
            WorkerLost("the cluster cancelled the task") if task.cancelled() else error
        )
    finally:
        task.release()
