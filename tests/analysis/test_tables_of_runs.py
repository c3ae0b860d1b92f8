"""Runs and studies as xarray and pandas objects."""

import numpy as np
import pytest
import xarray
from analysis.synthetic import make_five_neuron_run
from studies.synthetic import make_run, write_study

import flowsim
from flowsim.measures.timeline import interpolate_frames
from flowsim.studies.results import read_runs


def test_a_saved_run_has_time_as_a_coordinate_and_keeps_the_users_variables(tmp_path):
    custom = np.arange(15.0).reshape(5, 3)
    run = make_five_neuron_run(arrays={"custom": custom, "log_time": np.array([0, 1, 2, 2, 9.0])})
    run.arrays["vector"] = np.array(["u", "v", "w"])
    loaded = flowsim.load(path := run.save(tmp_path / "a.h5"))
    np.testing.assert_equal(loaded.arrays, run.arrays)
    with xarray.open_dataset(path, engine="h5netcdf") as data:
        np.testing.assert_array_equal(data.shares.coords["log_time"], run.log_time)
        assert "checkpoint_log_time" in data.weights.coords
        stored = data.custom.swap_dims(frame="log_time").sel(log_time=2)
        np.testing.assert_array_equal(stored, custom[2:4])
    np.testing.assert_array_equal(run.to_xarray().custom.sel(log_time=9), custom[4])
    rows = run.to_pandas(delta=0.2).set_index("class").loc["standard"]
    np.testing.assert_array_equal(rows.multiplicity, (run.shares[..., 1] >= 0.8).mean(axis=1))
    np.testing.assert_array_equal(rows[["log_time", "margin"]].T, [run.log_time, run.margin])
    with pytest.raises(flowsim.InputError, match="exists"):
        run.save(path)
    with pytest.raises(flowsim.InputError, match="without its weights"):
        flowsim.load(path, weights=False).save(path, overwrite=True)


def test_an_edit_is_a_jump_between_two_frames_of_one_time():
    times = np.array([0, 2, 2, 4, 4.0])
    values = np.array([0, 2, 10, 20, 7.0])
    assert interpolate_frames(times, values, np.arange(6.0)).tolist() == [0, 1, 10, 15, 7, 7]


def test_a_study_aligns_seeds_by_time_and_classes_by_name(tmp_path):
    def make_study_run(settings):
        if (settings.width, settings.seed) == (20, 2):
            return None
        class_count = len(settings.group.class_names)
        run = make_run(settings, [0.8 / class_count] * class_count, frames=8 + 5 * settings.seed)
        if settings.seed == 1:
            run.status = "budget"
            run.arrays["log_time"] = run.log_time / 1e10
        run.arrays["log_loss"] = -run.log_time
        return run

    write_study(tmp_path, {"group": ["S3", "D4"], "width": [40, 20], "seeds": 3}, make_study_run)
    data = flowsim.load_study(tmp_path, points=50)
    assert data.multiplicity.dims == ("group", "width", "seed", "log_time", "class")
    assert data.status.sel(group="D4", width=20).values.tolist() == ["limit", "budget", "missing"]
    for run in read_runs(tmp_path):
        selection = data.sel(group=run.group.name, width=run.settings.width, seed=run.settings.seed)
        reached = selection.log_time <= run.log_time[-1]
        np.testing.assert_allclose(selection.log_loss[reached], -selection.log_time[reached])
        assert selection.log_loss[~reached].isnull().all()
        endpoints = selection.multiplicity.sel({"class": run.class_names})[[0, -1]]
        expected = run.multiplicity()[[0, -1]] * [[1], [1 if run.status == "limit" else np.nan]]
        np.testing.assert_array_equal(endpoints, expected)
    assert data.multiplicity.sel({"group": "D4", "class": "standard"}).isnull().all()
