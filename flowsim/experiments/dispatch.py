"""Loading and resuming a run whose experiment is known only from its `kind`."""

import os
from typing import Any

from flowsim.runs.experiment import Experiment
from flowsim.runs.launching import resume_run
from flowsim.runs.record import Record
from flowsim.support.registry import EXPERIMENTS


def get_experiment(kind: str) -> type[Experiment]:
    """Return the experiment that is registered as `kind`. Raise KeyError if there is none."""
    return EXPERIMENTS[kind]


def load(path: str | os.PathLike[str], weights: bool = True) -> Any:
    """Read the run at `path`, which may still be running. `weights=False` skips the weights."""
    from flowsim.storage.format import read_record  # imported lazily, since it loads h5py

    return read_record(path, lambda kind: get_experiment(kind).RECORD, weights)


def resume(run: str | os.PathLike[str] | Record, *, progress: bool = True, **changes: Any) -> Any:
    """Continue `run`: in place if it is a path, and as a new record if it is a record.

    `changes` may set a later `until`, a larger budget, another `device` or `tolerance`, or other
    `weights`. They must supply each user-defined function, since a file stores only its name.
    `progress` shows a progress bar.
    """
    record = run if isinstance(run, Record) else load(run, weights=False)
    return resume_run(get_experiment(record.KIND), run, changes, progress)
