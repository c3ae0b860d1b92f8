"""Writing, reading and resuming run files."""

import dataclasses
import json
import resource
import runpy
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import oracles
import pytest
import xarray

import flowsim
from flowsim import StoreError
from flowsim.cli import main
from flowsim.network.experiment import NetworkExperiment
from flowsim.runs.execution import run_job
from flowsim.storage.writer import RunFile

ROOT = Path(__file__).parents[2]
SMALL = {"width": 8, "tau": 0.5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run é.h5"


@pytest.fixture
def writer(path):
    """The process of a long run, which has written its first checkpoint."""
    command = ["run", "--group", "S4", "--width", "128", "--out"]
    with subprocess.Popen(
        [sys.executable, "-m", "flowsim", *command, path], stderr=subprocess.PIPE, text=True
    ) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        yield process
        process.kill()


def test_a_file_holds_the_whole_run(path):
    run = flowsim.simulate("D4", until=1e4, train_fraction=0.8, out=path, **SMALL)
    loaded = flowsim.load(path)
    for field in dataclasses.fields(run):
        expected = getattr(run, field.name)
        actual = getattr(loaded, field.name)
        if field.name == "settings":
            expected = expected.to_dict()
            actual = actual.to_dict()
        np.testing.assert_equal(actual, expected)
    assert loaded.growing.dtype == bool
    assert [p.name for p in path.parent.iterdir()] == [path.name]


def test_files_of_one_shape_each_hold_their_own_run(tmp_path):
    for name in ("D4", "Q8"):
        settings = {"seeds": 3, "until": 3, "dynamics": "adam", "out": tmp_path, "overwrite": True}
        for seed, run in enumerate(flowsim.ensemble(name, **settings, **SMALL)):
            loaded = flowsim.load(tmp_path / f"seed-{seed}.h5")
            np.testing.assert_equal((loaded.arrays, loaded.state), (run.arrays, run.state))
            assert (loaded.settings.seed, loaded.group.name) == (seed, name)


def test_h5py_and_xarray_read_it(path):
    run = flowsim.simulate("S3", until=1e4, seed=3, out=path, **SMALL)
    with h5py.File(path) as file:
        assert (file.attrs["status"], file.attrs["seed"]) == ("horizon", 3)
        assert json.loads(file.attrs["settings"])["width"] == 8
        assert "torch" in json.loads(file.attrs["versions"])
    with xarray.open_dataset(path, engine="h5netcdf") as data:
        assert data.shares.dims == ("frame", "neuron", "class")
        np.testing.assert_array_equal(data.shares.sel({"class": "sign"}), run.shares[..., 0])
        np.testing.assert_array_equal(data.weights.sel(vector="w")[-1], run.final_weights[2])


def test_a_version_1_file_loads_completely_and_resumes():
    """This file represents users' files, so it must never be regenerated."""
    stored = oracles.DATA / "released" / "version-1.h5"
    run = flowsim.load(stored)
    with h5py.File(stored) as file:
        for name in ("log_time", "shares", "norms", "weights", "table", "share_error"):
            np.testing.assert_array_equal(run.arrays[name], file[name])
    resumed = flowsim.resume(run, until="1e20000")
    uninterrupted = flowsim.simulate(run.group, init=run.initial_weights, until="1e20000")
    assert abs(resumed.shares[-1] - uninterrupted.shares[-1]).max() < 5e-3


def test_a_file_from_before_the_multistep_method_resumes():
    """Release 0.1.0 wrote this file, which must never be regenerated."""
    run = flowsim.resume(
        flowsim.load(oracles.DATA / "released" / "version-1-early.h5"), max_evaluations=5000
    )
    uninterrupted = flowsim.simulate(run.group, init=run.initial_weights, until=1e9)
    assert oracles.compute_neuron_error(run.final_weights, uninterrupted.final_weights) < 1e-6


def test_a_file_is_not_overwritten_by_default(path):
    path.write_text("existing")
    with pytest.raises(flowsim.InputError, match="exists"):
        flowsim.simulate("S3", until=1, out=path, **SMALL)
    assert path.read_text() == "existing"
    flowsim.simulate("S3", until=1, out=path, overwrite=True, **SMALL)
    assert flowsim.load(path).status == "horizon"


def test_repeating_an_ensemble_continues_it(tmp_path):
    settings = {"until": 1e3, **SMALL}
    uninterrupted = flowsim.ensemble(seeds=3, **settings)
    flowsim.ensemble(seeds=[0], out=tmp_path, **settings)
    finished_bytes = (tmp_path / "seed-0.h5").read_bytes()
    with RunFile(tmp_path / "seed-1.h5") as file:
        (paused,) = run_job(
            NetworkExperiment, [NetworkExperiment.start(uninterrupted[1].settings)], pause_after=0
        )
        paused.statistics["seconds"] = 1000.0
        file.save(paused)
    runs = flowsim.ensemble(seeds=3, out=tmp_path, **settings)
    for seed, run in enumerate(runs):
        assert flowsim.load(tmp_path / f"seed-{seed}.h5").status == "horizon"
        assert (
            oracles.compute_neuron_error(run.final_weights, uninterrupted[seed].final_weights)
            < 1e-6
        )
    assert runs[1].statistics["seconds"] > 1000
    with pytest.raises(flowsim.InputError, match="exists with other settings"):
        flowsim.ensemble(seeds=4, out=tmp_path, **settings | {"tau": 0.4})
    assert (tmp_path / "seed-0.h5").read_bytes() == finished_bytes
    assert len(list(tmp_path.iterdir())) == 3


def test_extending_a_run_equals_an_uninterrupted_one(path):
    first = flowsim.simulate("S3", until=50, out=path, **SMALL)
    flowsim.resume(path, until=1e9)
    run = flowsim.load(path)
    uninterrupted = flowsim.simulate("S3", until=1e9, **SMALL)
    assert oracles.compute_neuron_error(run.final_weights, uninterrupted.final_weights) < 1e-6
    np.testing.assert_array_equal(run.shares[: len(first.shares)], first.shares)
    before = path.read_bytes()
    flowsim.resume(path)
    for changes, message in (({"until": 10}, "earlier"), ({"width": 9}, "cannot change")):
        with pytest.raises(flowsim.InputError, match=message):
            flowsim.resume(path, **changes)
    assert path.read_bytes() == before


def test_files_that_are_not_runs_are_diagnosed(path):
    flowsim.simulate("S3", until=1, out=path, **SMALL)
    intact = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    newer = path.read_bytes()
    with h5py.File(path, "w") as file:
        file["x"] = 1
    cases = {
        newer: "upgrade",
        path.read_bytes(): "not a flowsim run",
        intact[: len(intact) // 2]: "truncated",
        b"": "not an HDF5 file",
    }
    for contents, message in cases.items():
        path.write_bytes(contents)
        for action in (flowsim.load, flowsim.resume):
            with pytest.raises(StoreError, match=message):
                action(path)


def test_a_run_without_one_of_its_arrays_is_damaged(path):
    flowsim.simulate("S3", until=1, out=path, **SMALL)
    with h5py.File(path, "r+") as file:
        del file["shares"]
    with pytest.raises(StoreError, match="damaged"):
        flowsim.load(path)


def test_readers_are_allowed_and_a_second_writer_is_refused(path, writer):
    with h5py.File(path) as reader:
        assert flowsim.load(path).status == "unfinished"
        with pytest.raises(StoreError, match="another process"), RunFile(path, overwrite=True):
            pass
        writer.terminate()
        assert writer.wait() == 128 + signal.SIGTERM
        assert len(reader["log_time"]) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_first(path, writer, signal_number):
    time.sleep(0.5)
    writer.send_signal(signal_number)
    assert writer.wait() == 128 + signal_number
    assert "flowsim resume" in writer.stderr.read()
    run = flowsim.load(path)
    assert run.status == "unfinished"
    assert run.statistics["evaluations"] > 1


def test_kills_at_random_times_lose_no_checkpoint(tmp_path):
    check_kills = runpy.run_path(str(ROOT / "scripts" / "check_kills.py"))["check_kills"]
    assert check_kills(5, tmp_path)[1] < 5e-3


def test_a_full_disk_keeps_the_last_checkpoint(path):
    flowsim.simulate("S3", until=1, out=path, width=64)
    size_limit = path.stat().st_size + 4096
    result = subprocess.run(
        [sys.executable, "-m", "flowsim", "resume", path, "--until", "1e9"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "checkpoint is intact" in result.stderr and "Traceback" not in result.stderr
    assert main(shlex.split(result.stderr.split("`")[1])[1:]) == 0
    assert flowsim.load(path).log_time[-1] == pytest.approx(np.log1p(1e9))
    assert [p.name for p in path.parent.iterdir()] == [path.name]


def test_the_home_directory_works_for_writing_reading_and_resuming(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    flowsim.simulate(until=1, out="~/run.h5", **SMALL)
    assert flowsim.resume("~/run.h5", until=2).status == "horizon"
    with pytest.raises(flowsim.InputError, match="without its weights"):
        flowsim.resume(flowsim.load("~/run.h5", weights=False), until=3)


def test_an_ensemble_may_exceed_the_soft_limit_on_open_files(tmp_path):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    command = shlex.split("-m flowsim ensemble --group C2 --width 1 --until 1e-3 --seeds 110 --out")
    subprocess.run(
        [sys.executable, *command, tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard_limit)),
        check=True,
    )
    assert len(list(tmp_path.iterdir())) == 110


def test_a_run_of_another_kind_is_refused_as_a_start_and_in_an_ensemble(tmp_path):
    path = tmp_path / "seed-0.h5"
    path.write_bytes((oracles.DATA / "released" / "transformer.h5").read_bytes())
    with pytest.raises(flowsim.InputError, match="no weights u, v, w"):
        flowsim.simulate(init=path, until=1)
    with pytest.raises(flowsim.InputError, match="exists with other settings"):
        flowsim.ensemble(seeds=1, until=1, out=tmp_path, **SMALL)
