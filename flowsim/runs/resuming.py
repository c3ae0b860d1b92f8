"""Resuming a run of any experiment, possibly with changed settings or weights."""

import dataclasses
import os
from typing import Any

from flowsim.runs.advice import advise_continuation, advise_resume
from flowsim.runs.execution import run_job
from flowsim.runs.experiment import Experiment
from flowsim.runs.identity import CRASHED, RESOURCE_SETTINGS
from flowsim.runs.record import Record
from flowsim.support.errors import InputError, SaveError
from flowsim.support.options import require_known_keys
from flowsim.support.outputs import require_writable


def resume_run(
    experiment: type[Experiment],
    run: str | os.PathLike[str] | Record,
    changes: dict[str, Any],
    progress: bool,
) -> Any:
    """Continue `run` of `experiment` with `changes`, and return the record. A file is updated."""
    if isinstance(run, Record):
        record = prepare_resume(experiment, run, changes)
        return run if record is None else run_job(experiment, [record], progress=progress)[0]
    from flowsim.storage.writer import RunFile  # imported lazily, since it loads h5py

    with RunFile(run, overwrite=True) as file:
        stored = experiment.RECORD.load(file.path)
        record = prepare_resume(experiment, stored, changes)
        if record is None:
            return stored
        require_writable(file.path)
        try:
            return run_job(experiment, [record], [file], progress)[0]
        except SaveError as error:
            # The first checkpoint stores `changes`. After it, an edit must not be applied again.
            advice = advise_resume(file.path, changes)
            if file.has_saved:
                advice = advise_continuation([file.path], record.settings)
            raise SaveError(f"{error}; once it can be written, {advice}") from None


def prepare_rerun[R: Record](experiment: type[Experiment], stored: R, settings: Any) -> R:
    """Return the run `stored`, ready to continue with the device and budgets of `settings`."""
    if stored.statistics.pop(CRASHED, False):
        stored.status = "unfinished"
    names = [
        name for name in RESOURCE_SETTINGS if name in stored.RESUMABLE
    ] + settings.get_user_function_names()
    changes = {name: getattr(settings, name) for name in names}
    record = prepare_resume(experiment, stored, changes) or stored
    # The budget covers the whole run, so that repeating a request does not extend it.
    record.statistics.pop("budget_from", None)
    return record


def prepare_resume[R: Record](
    experiment: type[Experiment], record: R, changes: dict[str, Any]
) -> R | None:
    """Return `record` ready to continue with `changes`, or None if no work remains.

    The device is not inherited, so that a file from a GPU resumes anywhere. A run that exhausted
    its budget gets the same budget again, unless `changes` sets one.
    """
    require_known_keys(changes, [*record.settings.get_names(), "weights"])
    changes = dict(changes)
    weights = changes.pop("weights", None)
    for name in changes:
        if name not in (*record.RESUMABLE, *record.settings.get_user_function_names()):
            raise InputError(
                f"{name} cannot change during a run; only {', '.join(record.RESUMABLE)} can"
            )
    settings = record.merge_settings({"device": "cpu"} | changes)
    if record.is_done(settings) and weights is None:
        return None
    record.require_weights()
    experiment.check(settings)
    experiment.verify(record, settings)
    statistics = dict(record.statistics)
    if "tolerance" in changes:
        statistics["loosest_tolerance"] = max(
            statistics.get("loosest_tolerance", 0), record.settings.tolerance, settings.tolerance
        )
    if record.status != "unfinished":
        statistics["budget_from"] = {k: statistics.get(k, 0) for k in ("seconds", "evaluations")}
    record = dataclasses.replace(
        record,
        settings=settings,
        status="unfinished",
        message=Record.message,
        statistics=statistics,
    )
    return record if weights is None else experiment.edit(record, weights)
