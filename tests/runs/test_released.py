"""Files and sweep directories of commits 9840566 and c5b1e08. They must never be regenerated."""

import dataclasses
import shutil

import h5py
import numpy as np
import oracles
import pytest

import flowsim
from flowsim.runs.identity import compute_identity
from flowsim.studies.results import read_results
from flowsim.support.options import declare_option, make_integer_parser

RELEASED = oracles.DATA / "released"


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.h5")), ids=lambda path: path.stem)
def test_a_file_loads_completely(path):
    run = flowsim.load(path)
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 1
        for name in file.keys() & run.VARIABLES.keys():
            if file[name].dtype.kind != "O":
                np.testing.assert_array_equal(run.arrays[name], file[name])
    assert run.summary()["status"] == run.status and run.describe()


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("multistep", 1e-6), ("radau", 1e-5), ("tail", 5e-3), ("adam", 1e-13), ("surrogate", 1e-5)],
)
def test_a_network_resumes_as_if_uninterrupted(name, tolerance, tmp_path):
    path = shutil.copy(RELEASED / f"{name}.h5", tmp_path)
    stored = flowsim.load(path)
    flowsim.resume(path, max_evaluations=100_000)
    settings = stored.settings.to_dict() | {"max_evaluations": None}
    resumed = flowsim.load(path)
    uninterrupted = flowsim.simulate(**settings)
    assert (stored.status, resumed.status) == ("budget", uninterrupted.status)
    np.testing.assert_array_equal(resumed.shares[0], stored.shares[0])
    assert abs(resumed.shares[-1] - uninterrupted.shares[-1]).max() < tolerance


def test_a_transformer_resumes_with_its_optimizer(tmp_path):
    stored = flowsim.load(RELEASED / "transformer.h5")
    resumed = flowsim.resume(stored)
    assert (resumed.status, resumed.last_step) == ("horizon", 40)
    np.testing.assert_array_equal(resumed.train_pairs, stored.train_pairs)
    assert resumed.state.keys() == stored.state.keys()
    assert resumed.train_loss[-1] < stored.train_loss[-1]


def test_sweeps_are_reported_and_continued_but_not_recomputed(tmp_path):
    directory = shutil.copytree(RELEASED / "sweep", tmp_path / "network")
    assert "2 runs" in flowsim.report(directory, figures=False)
    cases = [{"until": 1}, {"dynamics": "gd", "until": 20}]
    outcome = flowsim.sweep({"group": "C3", "width": 3, "tau": 0.5, "case": cases}, directory, 1)
    assert (outcome.skipped, outcome.resumed, outcome.statuses) == (1, 1, {"horizon": 2})

    directory = shutil.copytree(RELEASED / "transformer-sweep", tmp_path / "transformer")
    study = {"kind": "transformer", "task": "addition", "modulus": 3, "embedding": 2, "heads": 1}
    assert flowsim.sweep(study | {"until": 2}, directory, 1).skipped == 1


def test_a_format_2_sweep_is_reported_and_continued_but_not_recomputed(tmp_path):
    directory = shutil.copytree(oracles.DATA / "format-2" / "sweep", tmp_path / "sweep")
    finished_path, paused_path = (cell.path(0) for cell in read_results(directory).cells)
    finished_bytes = finished_path.read_bytes()
    paused = flowsim.load(paused_path)
    assert paused.status == "budget"
    assert "2 runs" in flowsim.report(directory, figures=False)

    study = {"group": "C3", "width": 6, "case": [{"until": 1}, {"until": "10^1e4"}]}
    outcome = flowsim.sweep(study, directory, 1)
    assert (outcome.skipped, outcome.resumed, outcome.statuses) == (1, 1, {"horizon": 2})
    assert set(directory.glob("runs/*/*")) == {finished_path, paused_path}
    assert finished_path.read_bytes() == finished_bytes
    resumed = flowsim.load(paused_path)
    assert resumed.statistics["evaluations"] > paused.statistics["evaluations"]
    # The frame at the pause is at a step of the old run, so a recomputed run would lack it.
    (index,) = np.flatnonzero(resumed.log_time == paused.log_time[-1])
    np.testing.assert_array_equal(resumed.shares[index], paused.shares[-1])
    assert "2 runs" in flowsim.report(directory, figures=False)


def test_a_new_setting_changes_an_identity_only_away_from_its_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ExtendedSettings(flowsim.Settings):
        layers: int = declare_option(2, make_integer_parser(2), "a future setting")

        def __post_init__(self):
            flowsim.Settings.__mro__[1].__post_init__(self)

    assert (
        compute_identity(ExtendedSettings())
        == compute_identity(flowsim.Settings())
        != compute_identity(ExtendedSettings(layers=3))
    )
