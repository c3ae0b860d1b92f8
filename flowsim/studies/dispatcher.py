"""Scheduling batches on a pool. Workers advance records; only the client writes files."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path

from flowsim.runs.execution import Interrupted
from flowsim.runs.experiment import Experiment
from flowsim.runs.identity import CRASHED
from flowsim.runs.record import Record
from flowsim.runs.signals import defer_signals
from flowsim.storage.writer import RunFile
from flowsim.studies.batches import (
    Batch,
    balance_batches,
    prioritize_unpredictable_cells,
    run_slice,
)
from flowsim.studies.outcome import SweepOutcome
from flowsim.studies.pending import get_worker_input
from flowsim.studies.pool import Pool, WorkerLost
from flowsim.studies.progress import SweepProgress
from flowsim.support.errors import InputError, SaveError, StoreError

_MAX_CRASHES = 3  # consecutive worker crashes, after which the batch counts as their cause
_MAX_DEFERRED_BYTES = 3e8  # of the records that queued batches keep in memory
_POLL_SECONDS = 0.5  # between checks for signals and for new workers


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents, or raise InputError."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the directory {directory}: {error.strerror}; choose another"
        ) from None


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line, or its type if it has none."""
    return " ".join(str(error).split()) or type(error).__name__


class Dispatcher:
    """Keeps every worker busy. Each run is in exactly one state: queued, running or ended."""

    def __init__(
        self,
        experiment: type[Experiment],
        pool: Pool,
        outcome: SweepOutcome,
        progress: SweepProgress,
    ) -> None:
        self._experiment = experiment
        self._pool = pool
        self._outcome = outcome
        self._progress = progress
        self._queue: deque[Batch] = deque()
        self._running: dict[Future[list[Record]], Batch] = {}

    def run_batches(self, pending: Sequence[Batch]) -> None:
        """Run the `pending` batches to their end. On a signal, save them and raise Interrupted."""
        batches = balance_batches(pending, max(self._pool.get_slot_count(), 1))
        self._queue.extend(prioritize_unpredictable_cells(self._experiment, batches))
        with defer_signals() as signals:
            while (self._queue or self._running) and not signals:
                self._fill_slots()
                for future in wait(self._running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    self._collect_result(future, is_stopping=bool(signals))
            if signals and (self._queue or self._running):
                for future in wait(self._running, self._pool.request_stop()).done:
                    self._collect_result(future, is_stopping=True)
                raise Interrupted(signals[0], "interrupted; the same sweep continues from here")

    def _fill_slots(self) -> None:
        worker_count = self._pool.get_slot_count()
        slot_count = max(worker_count, 1)  # a cluster may have no workers yet
        idle_count = slot_count - len(self._running)
        if 0 < len(self._queue) < idle_count:
            self._queue = deque(balance_batches(self._queue, idle_count))
        while self._queue and len(self._running) < slot_count:
            batch = self._queue[0]
            if len(batch.seeds) > 1 and not self._fit_in_memory([batch]):
                self._queue.extendleft(self._queue.popleft().split(2))
            elif self._running and not self._fit_in_memory([batch, *self._running.values()]):
                break  # until a running batch frees its memory
            else:
                self._submit_batch(self._queue.popleft())
        self._progress.update_meter(worker_count)

    def _fit_in_memory(self, batches: Sequence[Batch]) -> bool:
        tasks = [self._experiment.memory(batch.settings, len(batch.seeds)) for batch in batches]
        return self._pool.has_memory_for(tasks)

    def _submit_batch(self, batch: Batch) -> None:
        inputs = {}
        for seed in batch.seeds:
            try:
                inputs[seed] = get_worker_input(self._experiment, batch, seed)
            except StoreError as error:
                self._record_end(batch, seed, "failed", str(error))
        if inputs:
            runs = list(inputs.values())
            future = self._pool.submit(run_slice, self._experiment, runs, batch.slice_seconds)
            self._running[future] = dataclasses.replace(batch, seeds=list(inputs))

    def _collect_result(self, future: Future[list[Record]], is_stopping: bool) -> None:
        batch = self._running.pop(future)
        if error := future.exception():
            if not is_stopping:
                self._retry_batch(batch, error)
            return
        records = dict(zip(batch.seeds, future.result(), strict=True))
        for seed, record in records.items():
            self._progress.record_slice(batch, seed, record)
        if paused := {seed: run for seed, run in records.items() if run.status == "unfinished"}:
            self._requeue_batch(
                dataclasses.replace(batch, seeds=list(paused), paused=paused, crash_count=0)
            )
        try:
            if not is_stopping:
                self._fill_slots()  # before saving, so that no worker waits for the disk
        finally:
            for seed, record in records.items():
                self._save_run(batch, seed, record)

    def _requeue_batch(self, batch: Batch) -> None:
        """Queue a paused `batch` first. A long one goes last once, so that short ones end early."""
        if batch.is_long and not batch.was_deferred:
            byte_count = sum(queued.byte_count for queued in (batch, *self._queue))
            if byte_count < _MAX_DEFERRED_BYTES:
                self._queue.append(dataclasses.replace(batch, was_deferred=True))
                return
        self._queue.appendleft(batch)

    def _retry_batch(self, batch: Batch, error: BaseException) -> None:
        """Requeue `batch` after `error`, and bisect it until the failing run is isolated."""
        if isinstance(error, WorkerLost):
            crash_count = batch.crash_count + error.crash_count
            if crash_count < _MAX_CRASHES:
                self._queue.appendleft(dataclasses.replace(batch, crash_count=crash_count))
                return
        if len(batch.seeds) > 1:
            self._queue.extendleft(batch.split(2))
        else:
            self._mark_failed(batch, f"{format_error(error)}; the next sweep tries again")

    def _mark_failed(self, batch: Batch, message: str) -> None:
        (seed,) = batch.seeds
        record = None
        with suppress(Exception):  # creating the record may be the step that fails
            run = get_worker_input(self._experiment, batch, seed)
            record = run if isinstance(run, Record) else self._experiment.start(run)
        if record is None:
            self._record_end(batch, seed, "failed", message)
            return
        record.status = "failed"
        record.message = message
        record.statistics[CRASHED] = True
        self._save_run(batch, seed, record)

    def _save_run(self, batch: Batch, seed: int, record: Record) -> None:
        path = batch.cell.path(seed)
        create_directory(path.parent)
        try:
            with RunFile(path, overwrite=True) as file:
                file.save(record)
        except SaveError as error:
            raise SaveError(f"{error}; once it can be written, the same sweep continues") from None
        if record.status != "unfinished":
            self._record_end(batch, seed, record.status, record.message)

    def _record_end(self, batch: Batch, seed: int, status: str, message: str) -> None:
        self._outcome.add_run(status, batch.cell.path(seed), message)
        self._progress.record_end(batch, seed, has_failed=status == "failed")
