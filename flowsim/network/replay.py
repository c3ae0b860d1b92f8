"""Going back into a run: its weights at any time, and an edit of the last ones."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from flowsim.network.editing import apply_edit
from flowsim.network.frames import frame_of
from flowsim.network.job import NetworkJob
from flowsim.support.errors import FlowsimError, InputError
from flowsim.support.times import LN10

if TYPE_CHECKING:
    from flowsim.network.run import Run

_ENLARGED = 1.01e-100  # a checkpoint shows smaller neurons too large, so no replay starts from it


def recompute_weights(run: Run, time: float) -> np.ndarray:
    """Train again, from the latest checkpoint that says all there is to know, up to ln(1 + t)."""
    dynamics, times = run.settings.training, run.checkpoint_log_time
    edits = run.edit_log_time[run.edit_log_time < time]
    after = [int(np.searchsorted(times, each, "right")) for each in edits]
    if dynamics.is_discrete:  # a checkpoint lacks an optimizer's moments
        if not math.isclose(count := math.expm1(time), round(count)):
            name = run.settings.dynamics
            raise InputError(f"t counts the updates of {name}, so give a whole number")
        replay = _from_checkpoint(run, 0)
        for each, index in zip(edits, after, strict=True):
            replay = apply_edit(_carried(replay, each), run.weights[index])
        return _carried(replay, time).final_weights
    index = int(np.searchsorted(times, time)) - 1
    while index > max(after, default=0) and _has_enlarged(run.weights[index]):
        index -= 1
    replay = _from_checkpoint(run, index)
    if after:
        replay = replace(replay, state=dynamics.get_state_after_edit({}, float(times[index])))
    return _carried(replay, time).final_weights


def _has_enlarged(weights: np.ndarray) -> bool:
    norms = np.linalg.norm(weights, axis=(0, 2))
    return bool(((norms > 0) & (norms < _ENLARGED)).any())


def _from_checkpoint(run: Run, index: int) -> Run:
    """The run as it was then, without its past or anything that it need not record."""
    budgets = {"max_seconds": None, "max_evaluations": 2**62}
    settings = run.settings.replace(save_at=None, observe=None, device="cpu", **budgets)
    timed = ("frame", "checkpoint", "edit")
    arrays = {k: run.arrays[k] for k, v in run.variables.items() if v.dimensions[0] not in timed}
    time, weights = run.checkpoint_log_time[index : index + 1], run.weights[index]
    arrays |= {"log_time": time, "checkpoint_log_time": time, "weights": weights[None]}
    return type(run)(settings, arrays | frame_of(settings.training, weights, arrays))


def _carried(run: Run, time: float) -> Run:
    if time <= run.log_time[-1]:
        return run
    until = repr(math.expm1(time)) if time < 690 else f"10^{time / LN10!r}"
    if run.settings.training.is_discrete:
        until = str(round(float(until)))
    job = NetworkJob([replace(run, settings=run.settings.replace(until=until))])
    while job.advance():
        pass
    (run,) = job.records()
    if run.status == "failed":
        raise FlowsimError(f"these weights could not be computed again: {run.message}")
    return run
