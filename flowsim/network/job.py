"""A job of network runs: their records go into the engine's loop, and come out updated."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from flowsim.engine.loop import BatchLimits, IntegrationLoop
from flowsim.engine.recorder import OBSERVED, RecordingLimits, Trajectory, TrajectoryRecorder
from flowsim.engine.state import BatchKey, BatchState
from flowsim.engine.status import Status
from flowsim.flow.cpu.loading import count_work
from flowsim.flow.dynamics import Dynamics, RunHistory
from flowsim.flow.status_messages import describe_termination
from flowsim.flow.stored_state import encode_state
from flowsim.measures.fourier import ALIGNMENT_NAMES, compute_alignments
from flowsim.models.compiled import CompiledNetwork
from flowsim.network.batching import create_batch, get_state_signature
from flowsim.network.cost_model import CostModel
from flowsim.network.description import format_loss
from flowsim.network.observers import UserObservables
from flowsim.network.resources import get_capacity, get_max_batch_rows
from flowsim.network.variables import LIMIT_VARIABLES
from flowsim.support.threads import configure_numerics
from flowsim.support.trees import map_arrays

if TYPE_CHECKING:
    from flowsim.network.run import Run

_TERMINAL_VARIABLES = (*ALIGNMENT_NAMES, *LIMIT_VARIABLES)  # only a terminated run has them
# Hidden-layer values in a batch below which a second thread would only wait for the interpreter.
_MIN_THREAD_WORK = 40_000


class NetworkJob:
    def __init__(self, records: Sequence[Run]) -> None:
        """Continue `records`, whose settings differ only in the seed and the initial weights."""
        settings = records[0].settings
        self._runs = list(records)
        self._settings = settings
        self._dynamics: Dynamics = settings.training
        self._dynamics.run_count = len(records)
        if CompiledNetwork.supports(self._dynamics.network):
            count_work(self._dynamics.estimate_work())
        self._cost_model = CostModel(settings)
        self._terminated_batch_count = 0  # of the loop's, whose runs are final in `_runs`
        self._observables = [UserObservables(run) for run in records if run.settings.observe]
        groups = defaultdict(list)
        for index, run in enumerate(records):
            groups[get_state_signature(run)].append(index)
        with configure_numerics():
            self._loop = IntegrationLoop(
                self._dynamics,
                (create_batch(self._dynamics, records, indices) for indices in groups.values()),
                self._create_recorder(),
                self._get_batch_limits,
                settings.log_horizon,
                settings.save_times,
            )

    def advance(self) -> bool:
        with configure_numerics():
            self._loop.advance()
        return bool(self._loop.running)

    def records(self) -> list[Run]:
        terminated = self._loop.terminated
        with configure_numerics():
            while self._terminated_batch_count < len(terminated):
                for index, run in self._build_runs(terminated[self._terminated_batch_count]):
                    self._runs[index] = run
                self._terminated_batch_count += 1
            runs = list(self._runs)
            for batch in self._loop.running:
                for index, run in self._build_runs(batch):
                    runs[index] = run
        return runs

    def progress(self) -> tuple[float, str]:
        """The slowest run stands for the job."""
        batches = self._loop.running or self._loop.terminated
        batch = min(batches, key=lambda batch: batch.time.min())
        row = int(batch.time.argmin())
        limit = getattr(batch.state, "limit", None)
        time = self._dynamics.format_time(float(self._loop.get_log_time(batch)[row]))
        text = f"{time}, loss {format_loss(batch.frame.log_loss[row])}"
        if limit:
            text = "settling the growing neurons"
        if len(self._runs) > 1:
            text += f", {sum(batch.run_count for batch in batches):,} runs left"
        fraction = self._cost_model.estimate_progress(
            float(batch.time[row]),
            float(batch.frame.margin[row]),
            int(batch.counters.evaluations[row]),
            float(batch.max_evaluations[row]),
            int(limit.evaluations[row]) if limit else None,
        )
        return fraction, text

    def _create_recorder(self) -> TrajectoryRecorder:
        settings = self._settings
        trajectories = []
        pinned_times = set(settings.save_times)
        for index, run in enumerate(self._runs):
            frames = {
                k: array for k, array in run.get_arrays_along("frame").items() if k in run.VARIABLES
            }
            if self._observables:
                frames[OBSERVED] = self._observables[index].stored_rows
            trajectories.append(Trajectory(frames, run.get_arrays_along("checkpoint")))
            for edit_time in run.edit_log_time.tolist():
                pinned_times |= {edit_time, math.nextafter(edit_time, math.inf)}
        capacity = get_capacity(settings)
        limits = RecordingLimits(capacity.frame_count, capacity.checkpoint_count, capacity.dtype)
        observables = self._observables
        observe = (lambda index, weights: observables[index](weights)) if observables else None
        return TrajectoryRecorder(trajectories, pinned_times, limits, settings.device, observe)

    def _get_batch_limits(self, key: BatchKey) -> BatchLimits:
        settings = self._settings
        order = settings.group.order
        rows_per_thread = _MIN_THREAD_WORK / (order**2 * max(key.neuron_count, order))
        if settings.device != "cpu":
            rows_per_thread = math.inf
        return BatchLimits(get_max_batch_rows(settings, key.neuron_count), rows_per_thread)

    def _build_runs(self, batch: BatchState) -> Iterator[tuple[int, Run]]:
        """Yield the index and the present record of each run of `batch`."""
        batch, trajectories = self._loop.snapshot(batch)
        indices = batch.constants.run_index.tolist()
        loosest = max(self._runs[k].statistics.get("loosest_tolerance", 0) for k in indices)
        history = RunHistory(
            self._loop.get_log_time(batch),
            np.array([trajectory.frames["norms"][0] for trajectory in trajectories]),
            np.array([trajectory.frames["norms"][-2:][0] for trajectory in trajectories]),
            max(loosest, self._settings.tolerance),
        )
        neuron_variables = self._dynamics.compute_neuron_variables(batch, history)
        for row, (index, trajectory) in enumerate(zip(indices, trajectories, strict=True)):
            single = batch
            if len(indices) > 1:
                single = map_arrays(lambda array, row=row: array[row : row + 1], batch)  # type: ignore[misc]
            variables = {name: array[row] for name, array in neuron_variables.items()}
            log_time = float(history.log_time[row])
            yield index, self._build_run(index, single, trajectory, variables, log_time)

    def _build_run(
        self,
        index: int,
        batch: BatchState,
        trajectory: Trajectory,
        neuron_variables: dict[str, np.ndarray],
        log_time: float,
    ) -> Run:
        dynamics = self._dynamics
        run = self._runs[index]
        batch = dynamics.prune_state(batch)
        neuron_variables, statistics = dynamics.summarise_run(batch, neuron_variables)
        frames = trajectory.frames
        if self._observables:
            observables = self._observables[index]
            frames |= observables.to_columns(frames.pop(OBSERVED))
            if observables.errors:
                statistics["observer_errors"] = dict(observables.errors)
        arrays = {
            name: array for name, array in run.arrays.items() if name not in _TERMINAL_VARIABLES
        }
        arrays |= frames | trajectory.checkpoints | neuron_variables
        status = run.status
        message = run.message
        if batch.status[0] != Status.RUNNING:
            status, message = describe_termination(
                dynamics, batch, log_time, frames["norms"][0], arrays["decayed"]
            )
            arrays |= compute_alignments(arrays["weights"][-1], run.group)
        counters = batch.counters._asdict()
        steps_by_method = {
            method: int(steps[0]) for method, steps in counters.pop("steps_by_method").items()
        }
        statistics |= {name: int(counts[0]) for name, counts in counters.items()}
        statistics["steps_by_method"] = {name: n for name, n in steps_by_method.items() if n}
        has_own_y = dynamics.get_weights(batch) is not batch.y
        return replace(
            run,
            arrays=arrays,
            status=status,
            message=message,
            statistics=run.statistics | statistics,
            state=encode_state(batch, dynamics.STORED_KEYS, has_own_y),
        )
