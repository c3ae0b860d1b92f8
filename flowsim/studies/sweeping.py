"""The entry point of a sweep: check the study, start the workers, and dispatch the pending runs."""

from contextlib import closing
from os import PathLike
from pathlib import Path

from flowsim.experiments.dispatch import get_experiment
from flowsim.runs.experiment import Experiment
from flowsim.studies.cluster import DaskPool
from flowsim.studies.dispatcher import Dispatcher, create_directory, format_error
from flowsim.studies.local import LocalPool
from flowsim.studies.outcome import SweepOutcome
from flowsim.studies.pending import find_pending_batches
from flowsim.studies.pool import Pool
from flowsim.studies.progress import SweepProgress
from flowsim.studies.results import MANIFEST, parse_study_for_directory, write_manifest
from flowsim.studies.study import Study, StudySpec
from flowsim.support.errors import FlowsimError, InputError
from flowsim.support.machine import count_cores
from flowsim.support.options import make_integer_parser, parse_setting
from flowsim.support.outputs import lock_for_writing
from flowsim.support.progress import ProgressState, show_progress


def sweep(
    study: StudySpec,
    out: str | PathLike[str],
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> SweepOutcome:
    """Complete every run of `study` in the directory `out`, and reuse the runs already there.

    `study` is a TOML file or the same as a dictionary. The runs go to `workers` local processes (by
    default one per core, or one per GPU), or to the Dask scheduler at the address `scheduler`.
    `progress` shows a progress bar.
    """
    if workers is not None and scheduler is not None:
        raise InputError("workers and scheduler are both given; a cluster has its own workers")
    outcome = SweepOutcome(Path(out).expanduser())
    with show_progress("reading the study", progress, log=True) as progress_state:
        parsed = parse_study_for_directory(study, out)
        experiment = get_experiment(parsed.kind)
        if parsed.former_defaults:
            values = ", ".join(f"{k} = {value}" for k, value in parsed.former_defaults.items())
            outcome.notes.append(
                f"this directory keeps the defaults of its first sweep ({values}); "
                "a new directory would get today's"
            )
        pool = (
            LocalPool(get_worker_count(workers, parsed))
            if scheduler is None
            else DaskPool(scheduler)
        )
        with closing(pool):
            progress_state.text = f"checking {len(parsed.cells):,} cells"
            if isinstance(pool, LocalPool):
                _check_resources(experiment, parsed)
            else:
                _check_cluster_resources(experiment, parsed, pool, progress_state)
            _run_pending(experiment, parsed, pool, outcome, progress_state)
    return outcome


def _run_pending(
    experiment: type[Experiment],
    study: Study,
    pool: Pool,
    outcome: SweepOutcome,
    progress_state: ProgressState,
) -> None:
    create_directory(outcome.directory)
    with lock_for_writing(outcome.directory / MANIFEST):
        progress_state.text = f"looking for earlier runs in {outcome.directory}"
        results = write_manifest(outcome.directory, study)
        if pending := list(find_pending_batches(experiment, study, results, outcome)):
            progress = SweepProgress(experiment, pending, progress_state)
            Dispatcher(experiment, pool, outcome, progress).run_batches(pending)


def get_worker_count(workers: int | None, study: Study) -> int:
    """Return `workers`; by default the number of cores, or of GPUs if `study` uses only those."""
    if workers is not None:
        return parse_setting("workers", workers, make_integer_parser(1, 1024))
    devices = {settings.device for settings, _ in study.cells.values()}
    return len(devices) if all(device.startswith("cuda") for device in devices) else count_cores()


def _check_resources(experiment: type[Experiment], study: Study) -> None:
    """Require that a single run of each cell fits. A batch that does not fit is split later."""
    for settings, _ in study.cells.values():
        experiment.check(settings)


def _check_cluster_resources(
    experiment: type[Experiment], study: Study, pool: DaskPool, progress_state: ProgressState
) -> None:
    """Check `study` against the memory and devices of the workers, not those of the client."""
    if not pool.get_slot_count():
        progress_state.text = "waiting for the cluster's first worker"
    try:
        pool.submit(_check_resources, experiment, study).result()
    except FlowsimError:
        raise
    except Exception as error:
        raise InputError(
            f"the cluster cannot run the study ({format_error(error)}); install this version of "
            "flowsim on the scheduler and on every worker"
        ) from None
    required = max(experiment.memory(settings)["cpu"] for settings, _ in study.cells.values())
    if required > pool.task_memory:
        raise InputError(
            f"the largest run needs about {required / 1e9:,.1f} GB of memory, and a Dask worker "
            f"has {pool.task_memory / 1e9:,.1f} GB per thread; raise the workers' memory limit"
        )
