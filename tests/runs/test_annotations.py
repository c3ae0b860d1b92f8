"""What a user adds to a run file survives every save of that run."""

import shutil

import h5py
import numpy as np
import oracles
import pytest
import xarray

import flowsim
from flowsim.storage.format import read_annotations
from flowsim.storage.writer import RunFile

SETTINGS = {"width": 4, "tau": 0.5, "until": 1}
RELEASED_FILES = sorted((oracles.DATA / "released").glob("*.h5"))


@pytest.fixture
def path(tmp_path):
    flowsim.simulate(out=tmp_path / "run.h5", **SETTINGS)
    return tmp_path / "run.h5"


def annotate(path):
    with h5py.File(path, "r+") as file:
        file.attrs["note"] = "für τ"
        file["shares"].attrs["units"] = np.bytes_("1")
        file["neuron"].attrs["order"] = [3, 1]
        file["resume"].attrs["checked_by"] = "me"
        file.create_dataset("analysis/fit", data=np.arange(5.0), compression="gzip")
        file["analysis"].attrs["version"] = 2
        file["analysis/fit"].attrs["labels"] = ["a", "b"]


def assert_annotated(path):
    with h5py.File(path) as file:
        assert file.attrs["note"] == "für τ"
        assert file["shares"].attrs["units"] == b"1"
        assert list(file["neuron"].attrs["order"]) == [3, 1]
        assert file["resume"].attrs["checked_by"] == "me"
        assert file["analysis"].attrs["version"] == 2
        assert file["analysis/fit"].compression == "gzip"
        assert list(file["analysis/fit"].attrs["labels"]) == ["a", "b"]
        np.testing.assert_array_equal(file["analysis/fit"], np.arange(5.0))


def test_resume_keeps_annotations(path):
    annotate(path)
    for until in (10, 100):
        run = flowsim.resume(path, until=until)
        assert_annotated(path)
        np.testing.assert_equal(flowsim.load(path).arrays, run.arrays)


def test_a_continued_ensemble_keeps_annotations(tmp_path):
    settings = SETTINGS | {"until": 1e6, "seeds": 2, "out": tmp_path}
    assert flowsim.ensemble(max_evaluations=20, **settings)[1].status == "budget"
    annotate(tmp_path / "seed-1.h5")
    assert flowsim.ensemble(**settings)[1].status == "horizon"
    assert_annotated(tmp_path / "seed-1.h5")


def test_a_continued_sweep_keeps_annotations_and_read_only_runs(tmp_path):
    study = SETTINGS | {"until": 1e6, "seeds": 2}
    flowsim.sweep(study | {"max_evaluations": 20}, tmp_path, workers=1)
    annotated, read_only = sorted(tmp_path.rglob("*.h5"))
    annotate(annotated)
    read_only.chmod(0o444)
    outcome = flowsim.sweep(study, tmp_path, workers=1)
    assert [flowsim.load(each).status for each in (annotated, read_only)] == ["horizon", "budget"]
    assert "read-only" in outcome.describe()
    assert_annotated(annotated)


def test_saving_a_continuation_keeps_annotations_and_another_run_does_not(path):
    annotate(path)
    flowsim.resume(flowsim.load(path), until=10).save(path, overwrite=True)
    assert_annotated(path)
    flowsim.simulate(seed=1, **SETTINGS).save(path, overwrite=True)
    assert read_annotations(path, flowsim.Run) is None
    annotate(path)
    flowsim.simulate(out=path, overwrite=True, **SETTINGS)
    assert read_annotations(path, flowsim.Run) is None


def test_annotations_made_between_checkpoints_are_kept(path):
    with RunFile(path, overwrite=True) as file:
        file.save(flowsim.load(path))
        annotate(path)
        file.save(flowsim.load(path))
    assert_annotated(path)


@pytest.mark.parametrize("source", RELEASED_FILES, ids=lambda source: source.stem)
def test_nothing_in_a_released_file_counts_as_an_annotation(source):
    assert read_annotations(source, type(flowsim.load(source))) is None


def test_a_version_1_file_keeps_annotations(tmp_path):
    path = shutil.copy(oracles.DATA / "released" / "version-1-early.h5", tmp_path / "run.h5")
    annotate(path)
    flowsim.resume(path, max_evaluations=20)
    assert_annotated(path)


def test_observed_arrays_and_edits_are_not_annotations(tmp_path):
    path = tmp_path / "run.h5"
    observe = {"corner": lambda weights: weights[:, :2]}
    run = flowsim.simulate(out=path, observe=observe, train_fraction=0.8, **SETTINGS)
    flowsim.resume(path, until=2, weights=run.final_weights / 2, observe=observe)
    assert read_annotations(path, flowsim.Run) is None


def test_attributes_outlast_a_checkpoint_that_lacks_their_array(path):
    with h5py.File(path, "r+") as file:
        file["alignment"].attrs["note"] = "kept"
    run = flowsim.load(path)
    del run.arrays["alignment"]
    for _ in range(2):
        run.save(path, overwrite=True)
    flowsim.resume(path, until=10)
    with h5py.File(path) as file:
        assert file["alignment"].attrs["note"] == "kept"
        assert "detached_attributes" not in file


def test_a_name_that_the_run_comes_to_need_gets_a_suffix(path):
    with h5py.File(path, "r+") as file:
        file["edit"] = [7, 8, 9]
    flowsim.resume(path, until=2, weights=flowsim.load(path).final_weights / 2)
    with h5py.File(path) as file:
        assert list(file["edit_user"]) == [7, 8, 9]
        assert len(file["edit"]) == 1


def test_a_dataset_named_like_an_absent_variable_stays_the_users(path):
    with h5py.File(path, "r+") as file:
        file["counts"] = [7, 8]
    assert list(flowsim.resume(path, until=2).counts) == [1, 1, 1, 1]
    with h5py.File(path) as file:
        assert list(file["counts"]) == [7, 8]


def test_links_references_and_unusual_types_are_kept(path):
    pair = np.dtype([("index", int), ("target", h5py.ref_dtype)])
    with h5py.File(path, "r+", libver="latest") as file:
        file["alias"] = h5py.SoftLink("/shares")
        file["elsewhere"] = h5py.ExternalLink("missing.h5", "/x")
        file["text"] = ["a", "β"]
        file["type"] = np.dtype("f4")
        file["resume/extra"] = 1j
        file["pairs"] = np.array([(1, file["text"].ref), (2, h5py.Reference())], pair)
        file.attrs["source"] = file["norms"].ref
        file.attrs["region"] = file["table"].regionref[1:3]
        file.attrs["empty"] = h5py.Empty("f8")
        file.attrs["flag"] = True
        file.attrs["large"] = np.arange(20_000)
    flowsim.resume(path, until=10)
    with h5py.File(path) as file:
        assert file["alias"] == file["shares"]
        assert file.get("elsewhere", getlink=True).filename == "missing.h5"
        assert list(file[file["pairs"][0]["target"]].asstr()) == ["a", "β"]
        assert not file["pairs"][1]["target"]
        assert file["type"].dtype == "f4"
        assert file["resume/extra"][()] == 1j
        assert file[file.attrs["source"]] == file["norms"]
        np.testing.assert_array_equal(file["table"][file.attrs["region"]], file["table"][1:3])
        assert file.attrs["empty"] == h5py.Empty("f8")
        assert file.attrs["flag"] is np.True_
        np.testing.assert_array_equal(file.attrs["large"], np.arange(20_000))


def test_variables_that_xarray_appended_keep_their_dimensions(path):
    frame_count = len(flowsim.load(path).log_time)
    added = xarray.Dataset(
        {
            "score": (("neuron", "trial"), np.arange(8.0).reshape(4, 2)),
            "smoothed": ("frame", np.ones(frame_count)),
        }
    )
    added.to_netcdf(path, mode="a", engine="h5netcdf")
    for until in (100, 1e4):
        run = flowsim.resume(path, until=until)
        with xarray.open_dataset(path, engine="h5netcdf") as data:
            assert data.score.dims == ("neuron", "trial")
            assert data.smoothed.dims == (f"frame_{frame_count}",)
            assert data.shares.dims == ("frame", "neuron", "class")
            np.testing.assert_array_equal(data.score, added.score)
            np.testing.assert_array_equal(data.shares, run.shares)


def test_a_damaged_annotation_leaves_the_file_unchanged(path):
    with h5py.File(path, "r+", libver="v110") as file:
        address = h5py.h5o.get_info(file.create_dataset("mine", data=[1]).id).addr
    damaged = bytearray(path.read_bytes())
    damaged[address + 12] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(flowsim.StoreError, match="cannot copy the objects that were added"):
        flowsim.resume(path, until=10)
    assert path.read_bytes() == damaged
