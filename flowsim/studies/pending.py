"""Finding the runs in a study's directory that need work, and the state that each resumes from."""

import math
from collections.abc import Iterator
from typing import Any

from flowsim.runs.experiment import Experiment
from flowsim.runs.identity import needs_work
from flowsim.runs.resuming import prepare_rerun
from flowsim.studies.batches import Batch
from flowsim.studies.outcome import SweepOutcome
from flowsim.studies.results import Cell, Results
from flowsim.studies.study import Study
from flowsim.support.errors import InvalidFileError, MissingFileError, StoreError
from flowsim.support.outputs import require_writable


def find_pending_batches(
    experiment: type[Experiment], study: Study, results: Results, outcome: SweepOutcome
) -> Iterator[Batch]:
    """Yield batches of the runs of `study` that need work, and add the others to `outcome`.

    `results` has the directories of the study's cells.
    """
    for cell, (settings, _) in zip(results.cells, study.cells.values(), strict=True):
        if seeds := [seed for seed in cell.seeds if _is_pending(cell, settings, seed, outcome)]:
            batch_count = math.ceil(len(seeds) / experiment.batch_size(settings))
            yield from Batch(cell, settings, seeds, experiment.cost(settings)).split(batch_count)


def _is_pending(cell: Cell, settings: Any, seed: int, outcome: SweepOutcome) -> bool:
    path = cell.path(seed)
    try:
        run = cell.load(seed)
        if is_pending := needs_work(run, settings):
            cell.load(seed, weights=True)  # detects damaged weights before the run is scheduled
            require_writable(path)
    except MissingFileError:
        return True
    except InvalidFileError:
        backup = path.rename(path.with_suffix(f".replaced-{path.stat().st_mtime_ns}"))
        outcome.notes.append(f"repeated a damaged or altered run; its file is now {backup}")
        return True
    except StoreError as error:  # the file may be intact, so the next sweep retries it
        outcome.add_run("failed", path, str(error))
        return False
    if is_pending:
        outcome.resumed += 1
        return True
    outcome.skipped += 1
    outcome.add_run(run.status, path, run.message)
    return False


def get_worker_input(experiment: type[Experiment], batch: Batch, seed: int) -> Any:
    """Return the record of `seed` in `batch` to continue, or its settings if it has not started."""
    if seed in batch.paused:
        return batch.paused[seed]
    try:
        stored = batch.cell.load(seed, weights=True)
    except MissingFileError:
        return batch.settings.replace(seed=seed)
    return prepare_rerun(experiment, stored, batch.settings)
