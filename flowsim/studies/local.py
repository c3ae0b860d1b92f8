"""Worker processes on this machine.

They are fresh interpreters that communicate over pipes, since `multiprocessing` imports the
caller's script. With loky 3.7, one crash fails every worker's task, and workers outlive a killed
client. Fixing both takes an executor and a watchdog for each worker, which is most of this file.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from flowsim.studies.pool import WorkerLost
from flowsim.support.errors import FlowsimError
from flowsim.support.machine import MemoryByDevice, get_memory_limit

_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")
}
_PROCESS_BYTES = 100_000_000  # an interpreter with numpy and SciPy
_STOP_TIMEOUT_SECONDS = 10.0  # for a worker to cancel its step and return its records


class LocalPool:
    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self._threads = ThreadPoolExecutor(worker_count)  # each waits on one process
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._is_stopping = False

    def get_slot_count(self) -> int:
        return self._worker_count

    def has_memory_for(self, tasks: Sequence[MemoryByDevice]) -> bool:
        total = Counter(cpu=(len(tasks) + 1) * _PROCESS_BYTES)
        for task in tasks:
            total.update(task)
        return all(required <= get_memory_limit(device) for device, required in total.items())

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._execute_task, (function, arguments))

    def _execute_task(self, task: Any) -> Any:
        process: Any = self._get_process()
        try:
            pickle.dump(task, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            _kill_process(process)
            raise WorkerLost(
                f"a worker died with exit code {process.returncode}, perhaps for lack of memory"
            ) from None
        if error:
            raise error
        return result

    def _get_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_stopping:
                raise WorkerLost("the sweep is stopping")
            process = self._processes.get(threading.get_ident())
            if process is None or process.poll() is not None:
                environment = os.environ | _SINGLE_THREAD_ENVIRONMENT
                environment["PYTHONPATH"] = os.pathsep.join(sys.path)
                process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-c",
                        f"from {__name__} import serve_tasks; serve_tasks()",
                    ],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=environment,
                    process_group=0,  # Ctrl-C goes to the client alone, which forwards it
                )
                self._processes[threading.get_ident()] = process
            return process

    def request_stop(self) -> float:
        with self._lock:
            self._is_stopping = True
        for process in self._processes.values():
            process.terminate()
        return _STOP_TIMEOUT_SECONDS

    def close(self) -> None:
        self.request_stop()
        for process in self._processes.values():
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            _kill_process(process)


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes and waits
        pass


def serve_tasks() -> None:
    """Execute the tasks that arrive on standard input, until it is closed."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # printed output must not corrupt the replies
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read_tasks() -> None:
        try:
            while True:
                tasks.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)  # the client has exited, so stop even during a task

    threading.Thread(target=read_tasks, daemon=True).start()
    while True:
        function, arguments = tasks.get()
        try:
            reply: tuple[Any, Exception | None] = (function(*arguments), None)
        except FlowsimError as error:
            reply = (None, error)
        except Exception as error:  # its type may not be picklable
            reply = (None, RuntimeError(f"{type(error).__name__}: {error}"))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
