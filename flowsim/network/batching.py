"""Converting new or stored runs to a batch of the engine."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from flowsim.engine.state import BatchState, RunConstants, create_frame
from flowsim.engine.time_offset import to_solver_time
from flowsim.flow.dynamics import Dynamics
from flowsim.flow.stored_state import decode_states
from flowsim.network.weighted import estimate_field_sensitivity
from flowsim.solvers.counters import Counters
from flowsim.support.arrays import to_device

if TYPE_CHECKING:
    from flowsim.network.run import Run


def to_log_mask(train_pairs: np.ndarray) -> np.ndarray:
    """Return (runs, n²) with 0 for the pairs in `train_pairs` (runs, n, n), and −∞ elsewhere."""
    return np.where(train_pairs.reshape(len(train_pairs), -1), 0, -np.inf)


def get_state_signature(run: Run) -> Hashable:
    """Return a value that is equal for runs whose stored states have the same keys and shapes."""
    return tuple((key, array.shape) for key, array in run.state.items())


def create_batch(dynamics: Dynamics, records: Sequence[Run], indices: list[int]) -> BatchState:
    """Return the batch of the `records` at `indices`, which have one state signature."""
    runs = [records[index] for index in indices]
    first = runs[0]
    run_count = len(runs)
    device = first.settings.device
    stored = decode_states([run.state for run in runs], dynamics.STORED_KEYS, device)

    def stack_variable(name: str, entry: int | slice = slice(None)) -> np.ndarray:
        return np.array([run.arrays[name][entry] for run in runs])

    def stack_statistic(name: str) -> np.ndarray:
        return np.array([run.statistics.get(name, 0) for run in runs])

    edit_time = stored.get("constants", {}).get("edit_time")
    time = stack_variable("log_time", -1) if edit_time is None else np.zeros(run_count)
    time = stored.get("time", time)
    y = stored.get("y")
    if y is None:
        y = to_device(np.ascontiguousarray(stack_variable("weights", -1).mT), device)
    frame_names = (first.get_arrays_along("frame").keys() & first.VARIABLES.keys()) - {"log_time"}
    variables = {name: stack_variable(name, -1).astype(float) for name in sorted(frame_names)}

    methods = [run.statistics.get("steps_by_method", {}) for run in runs]
    counters = Counters(
        evaluations=stack_statistic("evaluations"),
        steps=stack_statistic("steps"),
        rejected_steps=stack_statistic("rejected_steps"),
        factorisations=stack_statistic("factorisations"),
        steps_by_method={
            name: np.array([steps.get(name, 0) for steps in methods])
            for name in dict.fromkeys(name for steps in methods for name in steps)
        },
    )
    spent = np.array([run.get_spent("evaluations") for run in runs])

    log_mask = None
    if "train_pairs" in first.arrays:
        log_mask = to_device(to_log_mask(stack_variable("train_pairs")), device)
    host_counts = stack_variable("counts").astype(float) if "counts" in first.arrays else None
    sensitivity = np.ones(run_count)
    if host_counts is not None:
        scale = dynamics.network.scale
        sensitivity = np.array([estimate_field_sensitivity(run, scale) for run in runs])
    constants = RunConstants(
        run_index=np.array(indices),
        seed=np.array([run.settings.seed for run in runs], object),
        log_mask=log_mask,
        counts=None if host_counts is None else to_device(host_counts[:, None, None], device),
        host_counts=host_counts,
        sensitivity=sensitivity,
        edit_time=edit_time,
    )
    batch = BatchState(
        time=time,
        end_time=to_solver_time(np.full(run_count, first.settings.log_horizon), edit_time),
        y=y,
        state=None,
        frame=create_frame(time, variables),
        change_since_frame=np.zeros(run_count),
        counters=counters,
        max_evaluations=counters.evaluations - spent + float(first.settings.evaluation_budget),
        status=np.zeros(run_count, int),
        status_value=np.zeros(run_count),
        constants=constants,
    )
    initial_weights = stack_variable("weights", 0 if edit_time is None else -1)
    return dynamics.create_state(batch, stored.get("state", {}), initial_weights)
