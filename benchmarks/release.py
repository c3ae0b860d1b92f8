"""This checkout against the last release, which is extracted from the checkout's git history.

Each version runs in its own worker process, with its kernels loaded, and the two are interleaved.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import (
    Row,
    build_speedup_row,
    describe_size,
    format_duration,
    time_call,
    time_interleaved,
)

_RELEASE = "c5b1e08"
_ROOT = Path(__file__).resolve().parents[1]
_SMALL_NETWORKS = {"S3": 256, "Q8": 128, "D4": 64}  # group → width
_HORIZONS = ("1e9", "limit")
_SINGLE_RUN_COUNT = 4  # a run's cost depends on its seed, so single runs are averaged
_JOB_BUDGET = 2.0  # seconds, within which a job is repeated
_WARM_UP_EVALUATIONS = 300  # enough to load the kernels that are specific to a job
_SKIPPED_JOBS = ("256-Q8-limit", "256-D4-limit")  # each would take minutes
_README_JOB = "readme"
# Reads one job per line, and replies with the statuses of its runs.
_WORKER = """
import json, sys, flowsim
flowsim.ensemble("S3", width=300, seeds=2, progress=False)  # loads the kernels of every phase
for line in sys.stdin:
    settings, seed_count, is_ensemble = json.loads(line)
    if is_ensemble:
        runs = flowsim.ensemble(**settings, seeds=seed_count, progress=False)
    else:
        runs = [flowsim.simulate(**settings, seed=k, progress=False) for k in range(seed_count)]
    statuses = [run.status for run in runs]
    del runs
    print(json.dumps(statuses), flush=True)
"""


class Job(NamedTuple):
    """Runs of `seed_count` seeds, as one ensemble or one after another."""

    settings: dict[str, Any]
    seed_count: int
    is_ensemble: bool


def _list_jobs() -> Iterator[tuple[str, Job]]:
    for kind, seed_count in (("single", _SINGLE_RUN_COUNT), ("32", 32), ("256", 256)):
        for until in _HORIZONS:
            for group, width in _SMALL_NETWORKS.items():
                settings = {"group": group, "width": width, "until": until}
                if (name := f"{kind}-{group}-{until}") not in _SKIPPED_JOBS:
                    yield name, Job(settings, seed_count, kind != "single")
    for width in (1, 2, 4):
        # These cannot fit the table, and become stiff and slow at later times.
        yield f"narrow-{width}", Job({"group": "S3", "width": width, "until": "1e6"}, 16, True)
    yield "large", Job({"group": "S4", "width": 256, "until": "limit"}, 1, False)


_JOBS = dict(_list_jobs())
JOB_NAMES = (*_JOBS, _README_JOB)


def select_jobs(patterns: Sequence[str]) -> list[str]:
    """Return the job names that match any of the shell `patterns`."""
    return [name for name in JOB_NAMES if any(fnmatchcase(name, p) for p in patterns)]


class Worker:
    """A process that runs jobs with one version of flowsim."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.statuses: Counter[str] = Counter()  # of the last job

    def run_job(self, job: Job) -> None:
        """Send `job` to the process, and wait for its statuses."""
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError(f"the worker exited with code {self._process.wait()} during {job}")
        self.statuses = Counter(json.loads(reply))

    def format_statuses(self) -> str:
        """Return the number of runs with each status in the last job."""
        return ", ".join(f"{count} {status}" for status, count in sorted(self.statuses.items()))


@contextmanager
def _start_worker(source_directory: Path) -> Iterator[Worker]:
    """The working directory is first on `sys.path`, so it selects the version of flowsim."""
    with subprocess.Popen(
        [sys.executable, "-c", _WORKER],
        cwd=source_directory,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Worker(process)


def _extract_release(directory: Path) -> None:
    archive = subprocess.check_output(["git", "archive", _RELEASE, "flowsim"], cwd=_ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=directory, check=True)
    # The release imports tomli for study files. No job reads one, so tomllib can replace it.
    (directory / "tomli.py").write_text("from tomllib import *\n", encoding="ascii")


def _compare_job(name: str, workers: Sequence[Worker]) -> Row:
    job = _JOBS[name]
    settings = job.settings
    warm_up = Job(settings | {"max_evaluations": _WARM_UP_EVALUATIONS}, 2, job.is_ensemble)
    for worker in workers:
        worker.run_job(warm_up)
    seconds, release_seconds = time_interleaved(
        *(partial(worker.run_job, job) for worker in workers), budget=_JOB_BUDGET
    )
    call_count = 1 if job.is_ensemble else job.seed_count
    size = describe_size(settings["group"], settings["width"], job.seed_count // call_count)
    horizon = "the limit" if settings["until"] == "limit" else f"t = {settings['until']}"
    statuses, release_statuses = (worker.format_statuses() for worker in workers)
    check = statuses if statuses == release_statuses else f"{statuses}; release: {release_statuses}"
    return build_speedup_row(
        f"{size}, to {horizon}", seconds / call_count, _RELEASE, release_seconds / call_count, check
    )


def _compare_readme_run(release_directory: Path) -> Row:
    command = [sys.executable, "-m", "flowsim", "run", "--group", "S3", "--width", "256"]
    command += ["--overwrite", "--out", str(release_directory / "run.h5")]

    def run_command(source_directory: Path, **environment: str) -> None:
        subprocess.check_output(command, cwd=source_directory, env=os.environ | environment)

    calls = [partial(run_command, directory) for directory in (_ROOT, release_directory)]
    for call in calls:
        call()  # fills the kernel cache
    seconds, release_seconds = time_interleaved(*calls)
    empty_cache = str(release_directory / "empty-cache")
    cold_seconds, _ = time_call(partial(run_command, _ROOT, NUMBA_CACHE_DIR=empty_cache))
    work = "S3, m = 256, to the limit, whole process"
    check = f"with an empty kernel cache: {format_duration(cold_seconds)}"
    return build_speedup_row(work, seconds, _RELEASE, release_seconds, check)


def compare_with_release(patterns: Sequence[str] = ("*",)) -> Iterator[Row]:
    """Yield a row for each job whose name matches any of the shell `patterns`."""
    with ExitStack() as stack:
        release_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _extract_release(release_directory)
        workers: list[Worker] = []
        for name in select_jobs(patterns):
            if name == _README_JOB:
                yield _compare_readme_run(release_directory)
                continue
            workers = workers or [
                stack.enter_context(_start_worker(directory))
                for directory in (_ROOT, release_directory)
            ]
            yield _compare_job(name, workers)
