"""Reproducibility, argument checks and side effects of the public functions."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import flowsim
from flowsim.flow.asymptotic.field import FastField
from flowsim.flow.field import GradientField
from flowsim.flow.scaling import Scaling
from flowsim.network.experiment import NetworkExperiment
from flowsim.runs.execution import run_job
from flowsim.solvers.base import Problem
from flowsim.solvers.chebyshev import Chebyshev
from flowsim.solvers.multistep import Multistep
from flowsim.storage.writer import RunFile
from flowsim.support.threads import parallel_map
from flowsim.support.times import format_time, parse_horizon, to_log_time


def test_each_run_of_an_ensemble_equals_the_single_run():
    settings = {"width": 128, "tau": 0.3, "until": "10^1e7", "train_fraction": 0.9}
    runs = flowsim.ensemble("S3", seeds=[5, 0, 2], **settings)
    assert [run.settings.seed for run in runs] == [5, 0, 2]
    for run in runs[:2]:
        single = flowsim.simulate("S3", seed=run.settings.seed, **settings)
        np.testing.assert_array_equal(run.initial_weights, single.initial_weights)
        assert abs(run.shares[-1] - single.shares[-1]).max() < 1e-3


def test_the_result_does_not_depend_on_the_number_of_threads(monkeypatch):
    settings = {"width": 600, "until": 100}
    multithreaded = flowsim.simulate("S4", **settings)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_array_equal(flowsim.simulate("S4", **settings).weights, multithreaded.weights)


def test_a_seed_gives_the_same_weights_on_every_platform():
    """numpy's legacy generator gives the same values on every machine and version."""
    weights = flowsim.simulate("S3", width=4, tau=1, seed=7, until=1e-6).initial_weights
    expected = np.random.RandomState(np.random.PCG64([7, 0])).standard_normal(72)
    np.testing.assert_array_equal(weights.transpose(1, 0, 2).ravel(), expected)


def test_the_callers_settings_and_arrays_are_not_modified():
    def get_global_settings():
        threads = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return (
            threads,
            np.geterr(),
            np.getbufsize(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        )

    initial = np.random.default_rng(0).normal(size=(3, 4, 6))
    before = get_global_settings()
    original = initial.copy()
    flowsim.simulate("S3", init=initial, until=10, solver="dopri5")
    flowsim.simulate("S3", init=initial, until=10, dynamics="adam")
    after = get_global_settings()
    assert after[0].items() >= before[0].items() and after[1:] == before[1:]
    np.testing.assert_array_equal(initial, original)


def test_running_and_analysing_on_a_cpu_never_import_torch(tmp_path):
    program = (
        "import sys, flowsim; flowsim.simulate('S3', width=8, until=1e3, out=sys.argv[1]); "
        "run = flowsim.load(sys.argv[1]); run.describe(); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "run.h5"], check=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 0}, "width"),
        ({"width": 2.5}, "width"),
        ({"width": True}, "width"),
        ({"width": 10**12}, "GB"),
        ({"tau": float("nan")}, "tau"),
        ({"until": -1}, "until"),
        ({"until": "soon"}, "until"),
        ({"widht": 8}, "did you mean 'width'"),
        ({"device": "cuda:99"}, "not available"),
        ({"learning_rate": 0.1}, "learning_rate has no meaning"),
        ({"dynamics": "adam", "solver": "dopri5"}, "solver has no meaning"),
        ({"dynamics": "adam", "until": 2.5}, "whole number"),
        ({"dynamics": "surrogate", "activation": "relu"}, "activation has no meaning"),
        ({"train_fraction": 0.001}, "none to train on"),
        ({"init": np.ones((3, 4, 6)), "width": 5}, "width 4"),
        ({"init": np.full((3, 4, 6), 1e60)}, "at most"),
        ({"out": "no/such/directory/run.h5"}, "does not exist"),
    ],
)
def test_the_error_names_an_invalid_setting(settings, message):
    with pytest.raises(flowsim.InputError, match=message):
        flowsim.simulate("S3", **settings)


@pytest.mark.parametrize(
    ("spellings", "log_time"),
    [
        ((1e6, 10**6, "1e6", "1E+6", "1_000_000", "10^6", np.float64(1e6)), np.log1p(1e6)),
        (("1e5000", 10**5000, "10^5000"), 5000 * np.log(10)),
        (("10^1e20", "10^(10^20)", "1e1e20"), 1e20 * np.log(10)),
        ((0.5, "5e-1"), np.log(1.5)),
        (("limit", " Limit", float("inf")), np.inf),
    ],
    ids=range(5),
)
def test_all_spellings_of_a_time_parse_to_one_value(spellings, log_time):
    (until,) = {parse_horizon(spelling) for spelling in spellings}
    assert parse_horizon(until) == until
    assert to_log_time(until) == pytest.approx(log_time, rel=1e-15)


def test_log_times_are_formatted_as_times():
    printed = [format_time(to_log_time(parse_horizon(t))) for t in (42, 3e45, "1e5000", "10^1e20")]
    assert printed == ["42", "3e+45", "1e+5000", "10^(1e+20)"]


def test_checkpoints_span_the_run_and_agree_with_the_frames():
    run = flowsim.simulate("C3", width=12, tau=0.5, until="10^1e30")
    assert len(run.log_time) <= 600 and len(run.weights) <= 24
    assert np.histogram(run.checkpoint_log_time, [0, 28, 1e3, 1e10, 1e31])[0].min() >= 2
    frames = np.searchsorted(run.log_time, run.checkpoint_log_time)
    np.testing.assert_allclose(np.linalg.norm(run.weights, axis=(1, 3)), run.norms[frames])


def test_parallel_map_keeps_order_nests_and_propagates_errors():
    nested = parallel_map(lambda k: sum(parallel_map(abs, range(k + 1))), range(200))
    assert list(nested) == [k * (k + 1) // 2 for k in range(200)]
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(lambda k: 1 / (k - 7), range(10)))


def test_parallel_map_joins_its_tasks_before_raising():
    """A save that continued would write to a file whose lock has been released."""
    started = []
    finished = []

    def run_task(k):
        if k == 0:
            time.sleep(0.05)
            raise OSError
        started.append(k)
        time.sleep(0.2)
        finished.append(k)

    with pytest.raises(OSError):
        list(parallel_map(run_task, range(3)))
    assert sorted(finished) == sorted(started)


@pytest.mark.parametrize("name", ["S3", "S4"])
def test_a_step_never_reads_from_the_device(name, monkeypatch):
    """A meta tensor has no values, so any synchronisation before the error norm would raise."""
    monkeypatch.setattr("flowsim.models.network._DEVICE_TILE_SIZE", 10_000)
    network = flowsim.Settings(group=name).training.network
    n = network.order
    t = np.zeros(2)
    h = np.full(2, 0.1)

    def make_meta_tensor(*shape):
        return torch.ones(2, *shape, dtype=torch.float64, device="meta")

    scaling = Scaling(np.ones((2, 2, 5)), t)
    gradient_field = GradientField(
        network, 5, 2, n * n, 0.1, make_meta_tensor(n * n), scaling=scaling
    )
    fast_field = FastField(
        network,
        make_meta_tensor(1, 1, 5),
        make_meta_tensor(1, 1, 1),
        make_meta_tensor(n * n),
        None,
        make_meta_tensor(n, n * n),
    )
    for field, y in (
        (gradient_field, make_meta_tensor(3, n, 5)),
        (fast_field, make_meta_tensor(15 * n + n**3)),
    ):
        problem = Problem(field, t, y, h, np.array([10.0, 300.0]), lambda *_: np.ones((2, 2)), h)
        for stepper in (Multistep(), Chebyshev()):
            state, _ = stepper.create_state(problem, field(t, y))
            assert stepper.step(problem, state, h).y.is_meta


def test_many_short_resumes_keep_the_checkpoints_bounded():
    run = flowsim.simulate("C3", width=4, dynamics="gd", until=100)
    for until in range(101, 140):
        run = flowsim.resume(run, until=until)
    assert len(run.weights) <= 24


def test_seeds_as_text_are_a_count():
    assert [run.settings.seed for run in flowsim.ensemble(seeds="3", width=2, until=1)] == [0, 1, 2]


def test_pausing_after_every_step_changes_nothing(tmp_path):
    """A large run may take only one or two steps in a sweep's time slice."""
    uninterrupted = flowsim.simulate("S3", width=16, until=1e3)
    path = tmp_path / "run.h5"
    run = NetworkExperiment.start(uninterrupted.settings)
    while run.status == "unfinished":
        with RunFile(path, overwrite=True) as file:
            run_job(NetworkExperiment, [run], [file], pause_after=0)
        run = flowsim.load(path)
    assert run.statistics["evaluations"] == uninterrupted.statistics["evaluations"]
    np.testing.assert_array_equal(run.final_weights, uninterrupted.final_weights)
    assert "stepping.state.taylor" not in run.state
