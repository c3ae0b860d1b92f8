"""The data, the size and the command of a page, without a browser."""

import sys
import tempfile
import webbrowser
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from explorer.pages import (
    DATA,
    SAMPLE,
    decode_page,
    make_grokked_run,
    make_large_run,
    write_small_study,
)

import flowsim
from flowsim.cli import main
from flowsim.explorer import study, study_runs
from flowsim.explorer.neurons import to_fixed_point

STORED_RUNS = [
    *(f"format-2/{name}.h5" for name in ("adam", "decay", "softplus", "surrogate", "weighted")),
    *("released/version-1-early.h5", "released/multistep.h5"),
]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return write_small_study(tmp_path_factory.mktemp("study"))


@pytest.mark.parametrize("name", STORED_RUNS)
def test_curves_of_stored_runs_equal_the_api(name):
    run = flowsim.load(DATA / name)
    data = decode_page(run.view(delta=0.3))
    index = data["deltas"].index(0.3)
    weights = [weight for weight, _ in data["weights"]]
    assert weights == ["count", "energy", "logit"][: 2 if "softplus" in name else 3]
    for weight, curves in zip(weights, data["multiplicities"][index], strict=False):
        np.testing.assert_allclose(curves[:-1].T, run.multiplicity(0.3, weight=weight), atol=1e-7)
    np.testing.assert_array_equal(data["bounds"][index, :, :-1], run.multiplicity_bounds(0.3))
    np.testing.assert_array_equal(
        data["neurons"]["shares"], to_fixed_point(np.moveaxis(run.shares, 0, 2))
    )


def test_frames_around_an_edit_show_the_weights_before_and_after_it():
    run = flowsim.simulate("C2", width=3, until=10)
    run = flowsim.resume(run, weights=2 * run.final_weights, until=1000)
    checkpoints = decode_page(run.view())["neurons"]["checkpoints"]
    last_before = run.log_time.searchsorted(run.edit_log_time[0])
    np.testing.assert_allclose(run.norms[last_before + 1], 2 * run.norms[last_before])
    for frame in (last_before, last_before + 1):
        index = checkpoints["nearest"][frame]
        weights = checkpoints["weights"][:, index] / 32767 * checkpoints["scales"][:, [index], None]
        np.testing.assert_allclose(np.linalg.matrix_norm(weights), run.norms[frame], rtol=1e-4)


@pytest.mark.parametrize(
    ("group", "width", "frame_count", "checkpoint_count"),
    [("S3", 100_000, 3, 2), ("C113", 100, 400, 24)],
)
def test_large_run_gives_a_small_page_with_curves_of_all_neurons(
    group, width, frame_count, checkpoint_count
):
    run = make_large_run(group, width, frame_count, checkpoint_count)
    page = run.view(neuron=7)
    data = decode_page(page)
    indices = data["neurons"]["indices"]
    assert len(page.html.encode()) < 15e6
    assert {7, run.norms[-1].argmax()} <= set(indices)
    assert f"a sample of {len(indices):,} of the {width:,} neurons" in data["notes"][0]
    curves = data["multiplicities"][data["deltas"].index(0.05), 0, :-1].T
    np.testing.assert_allclose(curves, run.multiplicity(), atol=1e-7)


def test_failed_run_and_run_without_weights_give_pages():
    run = flowsim.load(DATA / "format-2/early.h5")
    arrays = {name: run.arrays[name].copy() for name in ("norms", "shares", "weights", "log_loss")}
    for values in arrays.values():
        values[-1] = np.nan
    failed = replace(run, arrays=run.arrays | arrays, status="failed")
    assert decode_page(failed.view())["status"].startswith("The run failed")
    assert decode_page(flowsim.load(SAMPLE, weights=False).view())["neurons"]["checkpoints"] is None


def test_study_with_a_damaged_file_and_too_many_curves(tmp_path, monkeypatch):
    first, *_ = sorted(write_small_study(tmp_path).glob("runs/*/seed-0.h5"))
    first.write_text("damaged")
    monkeypatch.setattr(study, "_MAX_CURVE_VALUES", 500)
    data = decode_page(flowsim.view(tmp_path, delta=0.2))
    (damaged,) = [run for run in data["runs"] if run["status"] == "unreadable"]
    assert str(tmp_path) not in damaged["message"]
    runs = [run for run in data["runs"] if run["curves"]]
    assert sum(run["curves"]["values"].size for run in runs) <= 500
    expected = flowsim.load(tmp_path / runs[0]["name"]).multiplicity(0.2)[[0, -1]]
    np.testing.assert_array_equal(
        runs[0]["curves"]["values"][0, 0, :-1][:, [0, -1]], to_fixed_point(expected.T)
    )


def test_workers_give_the_same_study_page(study_directory, monkeypatch):
    expected = flowsim.view(study_directory).html
    monkeypatch.setattr(study_runs, "count_cores", lambda: 2)
    monkeypatch.setattr(study_runs, "_RUNS_PER_PROCESS", 2)
    monkeypatch.setattr(study_runs, "_BATCH_SIZE", 5)
    is_equal = flowsim.view(study_directory).html == expected  # pytest would diff megabytes
    assert is_equal


def test_edited_and_repeated_runs_do_not_count_as_seeds():
    run = flowsim.load(DATA / "format-2/early.h5")
    other_seed = replace(run, settings=run.settings.replace(seed=1))
    edited = replace(run, arrays=run.arrays | {"edit_log_time": run.log_time[-1:]})
    data = decode_page(flowsim.view([edited, run, other_seed, run]))
    assert [entry["cell"] for entry in data["runs"]] == [0, 1, 1, 2]
    assert data["axes"][0]["values"] == ["run 0", "default", "run 3"]


def test_mean_grokking_point_omits_censored_runs():
    run = make_grokked_run()
    censored = replace(
        run,
        settings=run.settings.replace(seed=1),
        arrays=run.arrays | {"validation_accuracy": run.validation_accuracy / 2},
    )
    data = decode_page(flowsim.view([run, censored]))
    means = data["cells"][0]["intervals"][data["deltas"].index(data["delta"]), :, 0, 0]
    fraction = run.summary()["single_frequency_fraction"]
    np.testing.assert_allclose(means, [fraction, 0.75, run.metrics().point])
    accuracy = data["runs"][1]["curves"]["values"][0, 0, 1]
    np.testing.assert_array_equal(accuracy, to_fixed_point(censored.validation_accuracy))


@pytest.mark.parametrize("has_desktop", [False, True])
def test_command_prints_the_path_and_opens_a_browser_on_a_desktop(
    has_desktop, tmp_path, monkeypatch, capsys
):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    if has_desktop:
        monkeypatch.setenv("DISPLAY", ":0")
    assert main(["view", str(SAMPLE)]) == 0
    path = Path(capsys.readouterr().out.strip())
    assert path.read_bytes().startswith(b"<!doctype html>")
    assert main(["view", str(SAMPLE), "--out", str(tmp_path / "run.html")]) == 0
    assert (tmp_path / "run.html").stat().st_size == path.stat().st_size
    assert opened == [path.as_uri()] * has_desktop


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["notes.txt"], "is not a flowsim run"),
        (["absent.h5"], "there is no run file"),
        (["."], "there is no run to view"),
        ([SAMPLE, "--neuron", "32"], "neuron must be an integer from 0 to 31"),
        ([SAMPLE, SAMPLE, "--neuron", "0"], "only for one run"),
        ([SAMPLE, "--delta", "0.5"], "delta must be"),
        ([SAMPLE, "--out", "notes.txt"], "exists"),
        (["notes.txt", "--out", "notes.txt", "--overwrite"], "is an input"),
        ([SAMPLE, DATA / "format-2/transformer.h5"], "cannot share a page"),
    ],
)
def test_bad_input_gives_a_one_line_error(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("no run")
    assert main(["view", *map(str, arguments)]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
