"""Run work on several cores without the stalls of a spinning thread pool.

BLAS and OpenMP threads wait for each other by spinning, which slows small products a hundredfold
once another process takes a core. So BLAS runs on one thread, and flowsim's own threads, which
block instead of spinning, take coarse tasks from a queue.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from flowsim.support.machine import count_cores


class _ThreadState(threading.local):
    is_in_task = False  # whether this thread is processing an item of `parallel_map`
    should_stop: Callable[[], bool] | None = None


_local = _ThreadState()


class Cancelled(BaseException):
    """Raised between two items of a `parallel_map` when the condition of `cancel_when` holds."""


@cache
def _find_blas_libraries(has_scipy: bool) -> Any:
    """Return the loaded BLAS libraries. `has_scipy` is a cache key: SciPy has its own BLAS."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _get_pool(process_id: int, worker_count: int) -> ThreadPoolExecutor:
    """Return the thread pool. `process_id` is a cache key, since threads do not survive a fork."""
    return ThreadPoolExecutor(worker_count, "flowsim")


@contextmanager
def _configure_numpy() -> Iterator[None]:
    """Suppress the warnings of trial steps that overflow and are then rejected."""
    with np.errstate(all="ignore"):
        np.setbufsize(1024)  # broadcasts are a little faster when their buffers fit the L1 cache
        yield


@contextmanager
def configure_numerics() -> Iterator[None]:
    """Limit BLAS to one thread and suppress floating-point warnings, within this block."""
    # Not threadpoolctl's `limit`, whose bookkeeping takes as long as a small gradient.
    thread_counts = [
        (blas, blas.get_num_threads())
        for blas in _find_blas_libraries("scipy.linalg" in sys.modules)
    ]
    try:
        for blas, _ in thread_counts:
            blas.set_num_threads(1)
        with _configure_numpy():
            yield
    finally:
        for blas, thread_count in thread_counts:
            blas.set_num_threads(thread_count)


@contextmanager
def cancel_when(should_stop: Callable[[], bool] | None) -> Iterator[None]:
    """Make each `parallel_map` in this block raise `Cancelled` between items if `should_stop()`.

    Every block of a field goes through `parallel_map`, so this can interrupt any step. A stepper
    must therefore keep its run in a valid state whenever it evaluates the field.
    """
    previous_condition = _local.should_stop
    _local.should_stop = should_stop
    try:
        yield
    finally:
        _local.should_stop = previous_condition


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if the condition of `cancel_when` holds. Use it outside `parallel_map`."""
    if _local.should_stop and _local.should_stop():
        raise Cancelled


def parallel_map[T](function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Yield `function(item)` for `items`, in order, using all cores. A nested call is serial."""
    should_stop = _local.should_stop
    if len(items) == 1 or _local.is_in_task or (worker_count := count_cores() - 1) == 0:
        for item in items:
            raise_if_cancelled()
            yield function(item)
        return

    def run_task(item: Any) -> T:
        _local.is_in_task = True
        try:
            with _configure_numpy(), cancel_when(should_stop):
                return next(parallel_map(function, [item]))
        finally:
            _local.is_in_task = False

    # While this thread waits for a result, it runs items that no worker has started.
    pool = _get_pool(os.getpid(), worker_count)
    futures = {index: pool.submit(run_task, items[index]) for index in range(1, len(items))}
    try:
        local_results = {0: run_task(items[0])}
        next_index = 1
        for index in range(len(items)):
            while (
                index not in local_results and not futures[index].done() and next_index < len(items)
            ):
                if next_index >= index and futures[next_index].cancel():
                    del futures[next_index]
                    local_results[next_index] = run_task(items[next_index])
                next_index += 1
            yield (
                local_results.pop(index) if index in local_results else futures.pop(index).result()
            )
    finally:
        if futures:  # after an error, no work may outlive the call
            wait([future for future in futures.values() if not future.cancel()])
