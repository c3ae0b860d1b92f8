"""The command that an error advises after a full disk completes the requested run."""

import errno
import itertools
import os
import re
import shlex
import stat
from contextlib import contextmanager

import numpy as np
import pytest

import flowsim
from flowsim.cli import main

SETTINGS = {"width": 4, "tau": 0.5, "until": 1}


@pytest.fixture
def path(tmp_path):
    return flowsim.simulate(**SETTINGS).save(tmp_path / "Ada's run.h5")


@contextmanager
def fill_disk(after_saves):
    """Expect the block to fail on a disk that is full after `after_saves` saves."""
    counter = itertools.count()

    def failing_fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(counter) >= after_saves:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", failing_fsync)
        with pytest.raises(flowsim.StoreError, match="No space left") as caught:
            yield caught


def run_advised_command(error):
    (command,) = re.findall("`flowsim (.*?)`", str(error))
    assert main(shlex.split(command)) == 0


@pytest.mark.parametrize("after_saves", [0, 1])
def test_the_advised_command_applies_each_change_once(path, tmp_path, after_saves):
    np.save(tmp_path / "edit.npy", flowsim.load(path).final_weights / 2)
    changes = {"until": 1e3, "tolerance": 1e-7, "save_at": [5, 50], "max_evaluations": 90_000}
    changes["weights"] = tmp_path / "edit.npy"
    expected = flowsim.resume(flowsim.load(path), **changes)
    with fill_disk(after_saves) as caught:
        flowsim.resume(path, **changes)
    run_advised_command(caught.value)
    run = flowsim.load(path)
    assert run.status == "horizon"
    assert run.settings.to_dict() == expected.settings.to_dict()
    np.testing.assert_array_equal(run.edit_log_time, expected.edit_log_time)
    np.testing.assert_allclose(run.final_weights, expected.final_weights, rtol=0, atol=1e-6)


def test_the_advised_command_keeps_the_device(path):
    with fill_disk(after_saves=1) as caught:
        flowsim.simulate(out=path, overwrite=True, device="cpu:0", **SETTINGS)
    run_advised_command(caught.value)
    run = flowsim.load(path)
    assert (run.status, run.settings.device) == ("horizon", "cpu:0")


def test_changes_without_a_command_line_form_are_listed(path):
    with fill_disk(after_saves=0) as caught:
        flowsim.resume(path, until=9, weights=flowsim.load(path).final_weights / 2)
    caught.match(r"flowsim\.resume\(.* with the same until, weights")


def test_a_run_that_was_to_be_overwritten_is_not_offered_for_resuming(path):
    with fill_disk(after_saves=0) as caught:
        flowsim.simulate(out=path, overwrite=True, seed=1, **SETTINGS)
    assert str(caught.value).endswith("device; once it can be written, repeat the command")


def test_a_sweep_continues_after_a_full_disk(tmp_path):
    study = SETTINGS | {"seeds": 2}
    with fill_disk(after_saves=2) as caught:  # the manifest and one run
        flowsim.sweep(study, tmp_path, workers=1)
    caught.match("the same sweep continues")
    assert flowsim.sweep(study, tmp_path, workers=1).skipped == 1
    assert [flowsim.load(path).status for path in tmp_path.rglob("*.h5")] == ["horizon"] * 2
