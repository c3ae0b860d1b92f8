"""The training loop of transformer runs: measurement schedule and termination."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowsim.grokking.run import GrokRun
from flowsim.grokking.settings import STOP_ACCURACY
from flowsim.grokking.training import Trainer, use_torch_settings
from flowsim.support.arrays import synchronise_device


class GrokJob:
    """Steps its runs in turn. One run saturates a core, so batching them would gain nothing."""

    def __init__(self, records: Sequence[GrokRun]) -> None:
        self._threads = records[0].settings.threads
        with use_torch_settings(self._threads):
            self._loops = [_TrainingLoop(record) for record in records]

    def advance(self) -> bool:
        with use_torch_settings(self._threads):
            for loop in self._loops:
                if loop.final_record is None:
                    loop.advance()
        return any(loop.final_record is None for loop in self._loops)

    def records(self) -> list[GrokRun]:
        return [loop.final_record or loop.build_record() for loop in self._loops]

    def progress(self) -> tuple[float, str]:
        return min(loop.get_progress() for loop in self._loops)


class _TrainingLoop:
    """The trainer and the measurements of one run."""

    def __init__(self, run: GrokRun) -> None:
        self._run = run
        self._settings = run.settings
        self._trainer = Trainer(run)
        self._seconds = run.statistics.get("training_seconds", 0.0)
        self._budget_end = (
            run.last_step - run.get_spent("evaluations") + run.settings.evaluation_budget
        )
        # A run is also measured at its last step. Dropping those rows makes a resumed run equal to
        # an uninterrupted one.
        self._frames = self._read_rows("step", run.settings.measure_every)
        self._probes = self._read_rows("probe_step", run.settings.probe_every)
        self._grokked_step = min(map(_get_step_if_grokked, self._frames), default=math.inf)
        self.final_record: GrokRun | None = None
        if not self._frames:
            self._measure_frame()
        if (
            termination := self._check_termination()
        ):  # a limit was lowered to the current step or below
            self.final_record = dataclasses.replace(run, **termination)

    def advance(self) -> None:
        start_time = time.perf_counter()
        self._trainer.train()
        synchronise_device(self._run.settings.device)
        self._seconds += time.perf_counter() - start_time
        self._measure_frame()
        if termination := self._check_termination():
            self._measure_frame(is_last=True)
            self.final_record = dataclasses.replace(self.build_record(), **termination)

    def build_record(self) -> GrokRun:
        weights, state = self._trainer.copy_state()
        columns = {
            name: np.array([row[name] for row in rows])
            for rows in (self._frames, self._probes)
            for name in rows[0]
        }
        statistics = {"evaluations": self._trainer.step, "training_seconds": self._seconds}
        return dataclasses.replace(
            self._run,
            arrays=self._run.arrays | columns | weights,
            state=state,
            statistics=self._run.statistics | statistics,
        )

    def get_progress(self) -> tuple[float, str]:
        step = self._trainer.step
        frame = self._frames[-1]
        # The grokking step cannot be predicted, so until then assume the whole budget.
        end = min(self._budget_end, self._settings.last_step)
        if self._settings.until == "grokked":
            end = min(end, self._grokked_step + self._settings.patience)
        return step / max(end, 1), (
            f"step {step:,}, loss {frame['train_loss']:.3g}, validation "
            f"{frame['validation_accuracy']:.0%}"
        )

    def _read_rows(self, step_variable: str, interval: int) -> list[dict[str, Any]]:
        """Read the stored rows along `step_variable` whose steps are multiples of `interval`."""
        arrays = self._run.get_arrays_along(self._run.VARIABLES[step_variable].dimensions[0])
        return [
            {name: arrays[name][index] for name in arrays}
            for index, step in enumerate(arrays.get(step_variable, ()))
            if step % interval == 0
        ]

    def _measure_frame(self, is_last: bool = False) -> None:
        """Take the measurements that are scheduled for this step, or if `is_last` the others."""
        step = self._trainer.step
        if (step % self._settings.measure_every == 0) != is_last:
            self._frames.append({"step": step, "seconds": self._seconds} | self._trainer.evaluate())
            if not is_last:
                self._grokked_step = min(self._grokked_step, _get_step_if_grokked(self._frames[-1]))
        if (step % self._settings.probe_every == 0) != is_last:
            self._probes.append({"probe_step": step} | self._trainer.probe())

    def _check_termination(self) -> dict[str, Any]:
        """Return the status and message if the run has ended, and otherwise an empty dict."""
        step = self._trainer.step
        settings = self._settings
        if not math.isfinite(self._frames[-1]["train_loss"]):
            status = "failed"
            message = f"the loss overflowed by step {step}; lower learning_rate"
        elif step >= settings.last_step:
            status = "horizon"
            message = f"reached step {step:,}"
        elif settings.until == "grokked" and step >= self._grokked_step + settings.patience:
            status = "horizon"
            message = (
                f"stopped {step - self._grokked_step:,} steps after validation accuracy reached "
                f"{STOP_ACCURACY}"
            )
        elif step >= self._budget_end:
            status = "budget"
            message = (
                f"the budget of {settings.evaluation_budget:,} steps ran out; "
                "`flowsim resume` grants it again"
            )
        else:
            return {}
        return {"status": status, "message": message}


def _get_step_if_grokked(frame: dict[str, Any]) -> float:
    return frame["step"] if frame["validation_accuracy"] >= STOP_ACCURACY else math.inf
