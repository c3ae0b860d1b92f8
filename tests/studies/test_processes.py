"""Killing workers and clients, locally and on a Dask cluster that listens on loopback only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from flowsim import FlowsimError, InputError, sweep
from flowsim.studies import batches, cluster
from flowsim.studies.results import read_runs

STUDY = {"width": 2, "seeds": 6, "until": 5}
SCRIPT = f"""
import flowsim.support.registry
flowsim.support.registry.EXPERIMENTS["network"] = "studies.stub:StubExperiment"
flowsim.sweep({STUDY}, "out", workers=2)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120  # a timeout for a broken test
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def wait_for_blocked_workers(control_directory):
    """Return the process ids of two workers, once both block after two steps."""
    wait_until(lambda: len(list(control_directory.glob("holding-*"))) == 2)
    return [int(path.name.split("-")[1]) for path in control_directory.glob("holding-*")]


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def read_step_counts(directory):
    return [(run.settings.seed, run.status, len(run.log_time) - 1) for run in read_runs(directory)]


FINISHED = [(seed, "horizon", 5) for seed in range(6)]


@pytest.fixture
def start_python(control_directory):
    """A function that starts an interpreter which can import the stub. Teardown kills it."""
    (control_directory / "hold").touch()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:

        def start(directory, *arguments):
            Path(directory).mkdir(exist_ok=True)
            process = subprocess.Popen([sys.executable, *arguments], cwd=directory, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_script_without_a_main_guard_can_be_stopped_and_resumed(
    control_directory, start_python, tmp_path, signal_number
):
    (tmp_path / "script.py").write_text(SCRIPT)
    client = start_python(tmp_path, "script.py")
    workers = wait_for_blocked_workers(control_directory)
    client.send_signal(signal_number)
    assert client.wait() != 0
    wait_until(lambda: all(map(has_ended, workers)))
    saved = (
        [] if signal_number == signal.SIGKILL else [(seed, "unfinished", 2) for seed in range(6)]
    )
    assert read_step_counts(tmp_path / "out") == saved
    (control_directory / "hold").unlink()
    assert sweep(STUDY, tmp_path / "out", workers=1).resumed == len(saved)
    assert read_step_counts(tmp_path / "out") == FINISHED


def sweep_and_kill_a_worker(control_directory, out, **options):
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(sweep, STUDY, out, **options)
        try:
            os.kill(wait_for_blocked_workers(control_directory)[0], signal.SIGKILL)
        finally:
            (control_directory / "hold").unlink()
    assert outcome.result().statuses == {"horizon": 6}
    assert read_step_counts(out) == FINISHED


def test_a_killed_local_worker_loses_no_run(control_directory, tmp_path):
    (control_directory / "hold").touch()
    sweep_and_kill_a_worker(control_directory, tmp_path / "out", workers=2)


def test_a_cluster_survives_the_loss_of_a_worker_but_not_of_its_scheduler(
    control_directory, start_python, tmp_path, monkeypatch
):
    distributed = pytest.importorskip("distributed")
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler_file = tmp_path / "scheduler.json"
    options = [*loopback, "--port", "0", "--scheduler-file", str(scheduler_file)]
    scheduler = start_python(
        tmp_path / "scheduler", "-m", "distributed.cli.dask_scheduler", *options
    )
    wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
    address = json.loads(scheduler_file.read_text())["address"]
    for name in ("first", "second"):
        options = [address, *loopback, "--nthreads", "1", "--no-nanny", "--local-directory", "."]
        start_python(tmp_path / name, "-m", "distributed.cli.dask_worker", *options)
    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)

    monkeypatch.setattr(batches, "SLICE_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)  # so that "out" names another directory on each worker
    sweep_and_kill_a_worker(control_directory, Path("out"), scheduler=address)
    assert {path.parents[2] for path in tmp_path.rglob("*.h5")} == {tmp_path / "out"}

    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 2)
    (control_directory / "hold").touch()
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(sweep, STUDY, "again", scheduler=address)
        try:
            wait_until(lambda: list(tmp_path.glob("again/runs/*/*.h5")))
        finally:
            scheduler.kill()
        with pytest.raises(FlowsimError, match="lost the scheduler"):
            outcome.result()
    assert {status for _, status, _ in read_step_counts("again")} == {"unfinished"}


def test_a_scheduler_that_does_not_answer_is_reported(control_directory, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed, pytest.raises(InputError, match="no Dask scheduler answers"):
        closed.bind(("127.0.0.1", 0))
        sweep(STUDY, tmp_path / "out", scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_dask_memory_limits_and_crash_counts_apply(control_directory, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, memory_limit=4e9, protocol="tcp", **options
    ) as workers:
        monkeypatch.setenv("STUB_BYTES", str(3 * 10**9))
        with pytest.raises(InputError, match=r"3\.0 GB .* Dask worker has 2\.0 GB"):
            sweep(STUDY, tmp_path / "out", scheduler=workers.scheduler_address)
        assert not (tmp_path / "out").exists()

        def raise_killed_worker(*_):
            attempts.append(None)
            raise distributed.KilledWorker("task", None, allowed_failures=3)

        attempts = []
        original_result = distributed.Future.result
        monkeypatch.setenv("STUB_BYTES", "0")
        monkeypatch.setattr(
            distributed.Future,
            "result",
            lambda f: (raise_killed_worker if "run_slice" in f.key else original_result)(f),
        )
        outcome = sweep({"width": 2, "until": 1}, tmp_path, scheduler=workers.scheduler_address)
    assert len(attempts) == 1 and "4 workers died" in outcome.failed[0]
