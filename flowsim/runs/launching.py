"""Starting runs of any experiment, in memory or with files."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from flowsim.runs.advice import advise_continuation
from flowsim.runs.execution import run_job
from flowsim.runs.experiment import Experiment
from flowsim.runs.identity import compute_identity, matches_identity, needs_work
from flowsim.runs.resuming import prepare_rerun
from flowsim.storage.errors import WrongKind
from flowsim.support.errors import InputError, InvalidFileError, MissingFileError, SaveError
from flowsim.support.machine import raise_open_file_limit
from flowsim.support.outputs import require_writable

if TYPE_CHECKING:
    from flowsim.storage.writer import RunFile

type PathLike = str | os.PathLike[str]


def launch_runs(
    experiment: type[Experiment],
    run_settings: Sequence[Any],
    paths: Sequence[PathLike],
    overwrite: bool,
    progress: bool,
    reuse_existing: bool = False,
) -> list[Any]:
    """Run `experiment` once for each of `run_settings`, and return the records.

    `paths` has a file for each run, or is empty. All are locked before any work. An existing file
    is replaced if `overwrite` is set. With `reuse_existing`, its run is kept, and continued if it
    has not ended. `progress` shows a progress bar.
    """
    if not paths:
        records = map(experiment.start, run_settings)
        return run_job(experiment, records, progress=progress, new_settings=run_settings)
    from flowsim.storage.writer import RunFile  # imported lazily, since it loads h5py

    raise_open_file_limit(len(paths))  # each holds a lock
    with ExitStack() as stack:
        files = [
            stack.enter_context(
                RunFile(path, overwrite or reuse_existing, is_new_run=not reuse_existing)
            )
            for path in paths
        ]
        stored = [
            _load_existing(experiment, file.path, settings) if reuse_existing else None
            for file, settings in zip(files, run_settings, strict=True)
        ]
        return _complete_runs(experiment, run_settings, stored, files, progress)


def _complete_runs(
    experiment: type[Experiment],
    run_settings: Sequence[Any],
    stored: Sequence[Any],
    files: Sequence["RunFile"],
    progress: bool,
) -> list[Any]:
    """Return all runs, after starting those that are None in `stored` and continuing the others."""
    pending = [k for k, run in enumerate(stored) if not run or needs_work(run, run_settings[k])]
    if not pending:
        return list(stored)
    pending_files = [files[k] for k in pending]
    for file in pending_files:
        require_writable(file.path)
    records = (
        prepare_rerun(experiment, stored[k], run_settings[k])
        if stored[k]
        else experiment.start(run_settings[k])
        for k in pending
    )
    new_settings = [run_settings[k] for k in pending if not stored[k]]
    try:
        ended = run_job(experiment, records, pending_files, progress, new_settings=new_settings)
    except SaveError as error:
        advice = "repeat the command"
        if all(file.has_saved for file in pending_files):
            advice = advise_continuation([file.path for file in files], run_settings[0])
        raise SaveError(f"{error}; once it can be written, {advice}") from None
    ended_by_index = dict(zip(pending, ended, strict=True))
    return [ended_by_index.get(index, run) for index, run in enumerate(stored)]


def _load_existing(experiment: type[Experiment], path: PathLike, settings: Any) -> Any:
    """Return the run at `path`, which must have `settings`, or None if there is no file."""
    try:
        run = experiment.RECORD.load(path)
    except MissingFileError:
        return None
    except WrongKind:
        run = None
    except InvalidFileError:
        raise InputError(
            f"{path} exists, but is not a valid run file; remove it to repeat that seed"
        ) from None
    if run is None or not matches_identity(run, compute_identity(settings), settings.seed):
        raise InputError(
            f"{path} exists with other settings or edited weights; choose another directory, or "
            "pass --overwrite"
        )
    experiment.verify(run, settings)
    return run
