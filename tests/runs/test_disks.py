"""Locks and syncs, also on disks that lack them."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
from contextlib import ExitStack

import pytest

import flowsim
from flowsim import StoreError
from flowsim.analysis.export import export_neurons
from flowsim.support.outputs import lock_for_writing, write_atomically

SETTINGS = {"width": 2, "until": 1}


def make_failing_call(error_number):
    def call(*_):
        raise OSError(error_number, os.strerror(error_number))

    return call


@pytest.mark.parametrize(
    ("call", "error_number"),
    [("fcntl.flock", n) for n in (37, 38, 95, 524)] + [("os.fsync", n) for n in (22, 95)],
)
def test_a_disk_without_locks_or_syncs_saves_for_one_writer(
    tmp_path, monkeypatch, call, error_number
):
    monkeypatch.setattr(call, make_failing_call(error_number))
    path = tmp_path / "run.h5"
    flowsim.simulate(out=path, **SETTINGS)
    with lock_for_writing(path), pytest.raises(StoreError, match="another process"):
        flowsim.resume(path, until=2)
    flowsim.resume(path, until=3)
    assert flowsim.load(path).settings.until == "3"
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_writer_does_not_block_a_disk_without_locks(tmp_path, monkeypatch):
    script = """
import fcntl, os, pathlib
from flowsim.support.outputs import lock_for_writing
def flock(*_): raise OSError(37, "")
fcntl.flock = flock
with lock_for_writing(pathlib.Path("run.h5").absolute()): os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / ".run.h5.owner").exists()
    monkeypatch.setattr(fcntl, "flock", make_failing_call(errno.ENOLCK))
    assert flowsim.simulate(out=tmp_path / "run.h5", **SETTINGS).status == "horizon"


def test_a_sync_that_fails_with_an_io_error_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", make_failing_call(errno.EIO))
    with pytest.raises(StoreError, match="Input/output error"):
        write_atomically(path, b"new")
    assert path.read_text() == "old"


def test_the_file_is_synced_before_its_rename_and_the_directory_after(tmp_path, monkeypatch):
    path = tmp_path / "file"
    syncs = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: syncs.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists()))
    )
    write_atomically(path, b"new")
    assert syncs == [(False, False), (True, True)]


def test_a_lock_file_that_was_removed_concurrently_admits_no_second_writer(tmp_path, monkeypatch):
    """Writer 2 opens the lock file, writer 1 unlocks, writer 3 locks, then writer 2 locks."""
    path = tmp_path / "run.h5"
    flock = fcntl.flock
    with ExitStack() as first, ExitStack() as third:

        def flock_after_handover(*arguments):
            monkeypatch.undo()
            first.close()
            third.enter_context(lock_for_writing(path))
            flock(*arguments)

        first.enter_context(lock_for_writing(path))
        monkeypatch.setattr(fcntl, "flock", flock_after_handover)
        with pytest.raises(StoreError, match="another process"), lock_for_writing(path):
            pass


@pytest.mark.parametrize("write", [export_neurons, flowsim.plots.plot])
def test_a_table_or_figure_does_not_replace_a_locked_run(tmp_path, write):
    run = flowsim.simulate(out=(path := tmp_path / "run.png"), **SETTINGS)
    with lock_for_writing(path), pytest.raises(StoreError, match="another process"):
        write(run, path, overwrite=True)
    assert flowsim.load(path).status == "horizon"
