"""Budgets and signals act in the middle of a long step, and progress shows from the start."""

import itertools
import signal
import sys
import time

import numpy as np
import oracles
import pytest

import flowsim
from flowsim.models import compiled
from flowsim.models.network import Network
from flowsim.network.experiment import NetworkExperiment
from flowsim.runs import execution
from flowsim.studies import sweeping
from flowsim.support import progress, threads

SMALL_RUN = {"width": 8, "tau": 0.5}


@pytest.fixture
def inject_action(monkeypatch):
    """Make every step cancellable. Return a function that runs an action before one gradient."""
    monkeypatch.setattr(execution, "_STEP_GRACE_SECONDS", 0)
    monkeypatch.setattr(compiled, "MAX_ORDER", 0)  # as for the large groups, whose steps are long
    original_gradient = Network.compute_gradient

    def install_action(call_number, action):
        completed_calls = []
        call_counter = itertools.count(1)

        def compute_counted_gradient(*arguments):
            if next(call_counter) == call_number:
                action()
            result = original_gradient(*arguments)
            completed_calls.append(None)
            return result

        monkeypatch.setattr(Network, "compute_gradient", compute_counted_gradient)
        return completed_calls

    return install_action


@pytest.mark.parametrize(
    ("settings", "call_numbers", "max_error"),
    [
        ({"until": 1e3}, (1, 2, 7, 12, 100), 1e-6),
        ({"until": 1e3, "weight_decay": 0.01}, (300,), 1e-6),
        ({"until": 200, "dynamics": "adam"}, (1, 150), 1e-14),
        ({"until": "1e1000"}, (-20,), 1e-3),
    ],
)
def test_a_signal_cancels_the_step_and_the_run_resumes(
    inject_action, tmp_path, settings, call_numbers, max_error
):
    evaluations = inject_action(0, None)
    uninterrupted = flowsim.simulate(**SMALL_RUN, **settings)
    for call_number in np.mod(call_numbers, len(evaluations)):
        path = tmp_path / f"{call_number}.h5"
        completed_calls = inject_action(call_number, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(execution.Interrupted):
            flowsim.simulate(out=path, **SMALL_RUN, **settings)
        assert len(completed_calls) == call_number - 1
        resumed = flowsim.resume(path)
        assert resumed.status == "horizon"
        assert (
            oracles.compute_neuron_error(resumed.final_weights, uninterrupted.final_weights)
            < max_error
        )


def test_the_budget_cancels_a_step_but_a_pause_does_not(inject_action):
    completed_calls = inject_action(3, lambda: time.sleep(0.1))
    run = flowsim.simulate(max_seconds=0.1, **SMALL_RUN)
    assert (run.status, run.log_time[-1]) == ("budget", 0)
    assert len(completed_calls) <= 2 and "larger `max_seconds`" in run.message
    (paused,) = execution.run_job(
        NetworkExperiment, [NetworkExperiment.start(flowsim.Settings(**SMALL_RUN))], pause_after=0
    )
    assert paused.log_time[-1] > 0


def test_cancellation_stops_the_worker_threads(monkeypatch):
    monkeypatch.setattr(threads, "count_cores", lambda: 3)
    completed_items = []

    def process_block(_):
        return list(threads.parallel_map(completed_items.append, range(100)))

    with pytest.raises(threads.Cancelled), threads.cancel_when(lambda: len(completed_items) >= 10):
        list(threads.parallel_map(process_block, range(6)))
    assert 10 <= len(completed_items) <= 12
    assert len(list(threads.parallel_map(process_block, range(6)))) == 6


def make_blocking_stub(expected_text, capsys):
    """Return a stub for slow work, which raises once `expected_text` is on stderr."""

    def wait_for_output(*_):
        deadline = time.monotonic() + 30
        output = ""
        while expected_text not in output:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            output += capsys.readouterr().err
        raise InterruptedError

    return wait_for_output


def test_the_progress_bar_shows_while_the_first_frame_is_computed(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(NetworkExperiment, "start", make_blocking_stub("starting", capsys))
    with pytest.raises(InterruptedError):
        flowsim.simulate()


def test_progress_is_logged_while_a_study_is_read(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(progress, "_LOG_DELAY", 0.01)
    monkeypatch.setattr(
        sweeping, "parse_study_for_directory", make_blocking_stub("reading the study", capsys)
    )
    with pytest.raises(InterruptedError):
        flowsim.sweep({"width": 2}, tmp_path)
