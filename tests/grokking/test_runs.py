import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import flowsim
from flowsim.grokking import GrokRun, GrokSettings, grok
from flowsim.grokking.experiment import GrokExperiment
from flowsim.plots import grokking as plots
from flowsim.runs.execution import run_job

TINY = {"modulus": 11, "embedding": 16, "batch_size": 20, "measure_every": 4, "probe_every": 10}


@pytest.fixture(scope="module")
def grokked():
    return grok(
        task="addition",
        modulus=23,
        train_fraction=0.8,
        embedding=32,
        optimizer="muon",
        learning_rate=0.01,
        patience=40,
    )


def assert_runs_equal(run, other):
    assert run.arrays.keys() == other.arrays.keys()
    for name in run.arrays.keys() - {"seconds"}:
        np.testing.assert_array_equal(run.arrays[name], other.arrays[name], err_msg=name)


def test_a_small_task_groks_and_stops(grokked):
    assert grokked.status == "horizon"
    assert grokked.last_step == grokked.step[grokked.validation_accuracy >= 0.99][0] + 40
    summary = json.loads(json.dumps(grokked.summary(), allow_nan=False))
    assert summary["grokking_point_tokens"] == summary["grokking_point"] * 423 * 4
    assert summary["single_frequency_fraction"] == (grokked.neuron_share[-1] > 0.85).mean() > 0
    assert "grokking point" in grokked.describe()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "muon", "rank_cap": 3},
        {"architecture": "nanda", "modulus": None, "group": "D4"},
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(settings, tmp_path):
    settings = TINY | settings
    path = tmp_path / "run.h5"
    expected = grok(until=25, **settings)
    assert grok(until=25, max_evaluations=7, out=path, **settings).status == "budget"
    assert flowsim.resume(path).step.tolist() == [0, 4, 8, 12, 14]
    assert flowsim.resume(path, until=20).status == "horizon"
    flowsim.resume(path, until=25)
    assert_runs_equal(flowsim.load(path), expected)
    with pytest.raises(flowsim.InputError, match="earlier than"):
        flowsim.resume(path, until=5)


def test_resuming_a_timed_out_run_does_not_modify_it():
    paused = grok(until=9, max_seconds=1e-9, **TINY)
    assert (paused.status, paused.last_step) == ("budget", 1)
    json.dumps(paused.summary(), allow_nan=False)
    for _ in range(2):
        assert_runs_equal(flowsim.resume(paused, max_seconds=1e6), grok(until=9, **TINY))


def test_a_grokked_run_continues_only_if_patience_is_raised(grokked):
    assert flowsim.resume(grokked) is grokked
    assert flowsim.resume(grokked, patience=45).last_step == grokked.last_step + 5


def test_seeds_in_one_job_equal_single_runs():
    starts = [GrokExperiment.start(GrokSettings(seed=seed, until=5, **TINY)) for seed in (3, 4)]
    assert_runs_equal(run_job(GrokExperiment, starts)[1], grok(seed=4, until=5, **TINY))


def test_the_cap_bounds_the_recorded_rank():
    capped, uncapped = (
        grok(optimizer="muon", rank_cap=cap, until=10, **TINY) for cap in (2, "full")
    )
    assert capped.update_rank[-1].max() < 2.001 < uncapped.update_rank[-1, 2:].min() / 2
    # There is one query, whose input is the same for all pairs.
    assert uncapped.gradient_rank[-1, 0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"optimizer": "muon", "rank_cap": 2}])
def test_an_overflow_is_reported(settings):
    run = grok(learning_rate=1e6, **TINY, **settings)
    assert run.status == "failed"
    assert "lower learning_rate" in run.message
    assert json.loads(json.dumps(run.summary(), allow_nan=False))["grokking_point"] is None


def test_global_torch_settings_are_ignored_and_preserved():
    expected = grok(until=3, **TINY)
    threads = torch.get_num_threads()
    generator = torch.get_rng_state()
    torch.set_num_threads(3)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            assert_runs_equal(grok(until=3, **TINY), expected)
            assert not torch.is_grad_enabled()
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), generator)


def test_reading_a_run_does_not_load_torch(tmp_path):
    grok(until=1, out=tmp_path / "run.h5", **TINY)
    code = (
        "import sys, flowsim; run = flowsim.load('run.h5'); run.summary(); run.describe();"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_commitment_needs_the_same_class_to_the_end():
    arrays = {
        "class": np.array(["a", "b"]),
        "neuron_class": np.array([[0, 0, 1], [0, 1, 1], [0, 1, 1]]),
        "neuron_share": np.array([[0.9, 0.9, 0.9], [0.8, 0.9, 0.9], [0.9, 0.9, 0.85]]),
    }
    run = GrokRun(GrokSettings(), arrays)
    assert run.single_frequency().tolist() == [[2, 1], [0, 2], [1, 1]]
    assert run.committed().tolist() == [[0, 0, 0], [0, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize("kind", plots.KINDS)
def test_figures_mark_the_start_and_the_point(grokked, kind):
    lines = flowsim.plots.plot(grokked, kind=kind).axes[0].lines
    marked_steps = [
        line.get_xdata()[0] for line in lines if line.get_label().startswith("grokking")
    ]
    assert marked_steps == [grokked.metrics().start, grokked.metrics().point]
    assert "not grokked" in flowsim.plots.plot(grok(until=1, **TINY), kind=kind).axes[0].get_title(
        "left"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_gpu_agrees_with_the_cpu(optimizer):
    runs = [grok(until=8, optimizer=optimizer, device=device, **TINY) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(runs[0].train_loss, runs[1].train_loss, rtol=1e-3)


@pytest.mark.parametrize("kind", ["ranks", "commitment"])
@pytest.mark.parametrize("last_steps", [(30, 10), (10, 30)])
def test_shared_step_axis_covers_the_longest_run(kind, last_steps):
    runs = [grok(until=step, **TINY) for step in last_steps]
    assert [ax.get_xlim() for ax in flowsim.plots.plot(runs, kind=kind).axes] == [(0, 30)] * 2
