"""A batch gives each run its own result, at a cost in Python that hardly depends on its size."""

import cProfile
import math
import pstats

import numpy as np
import pytest

import flowsim
from flowsim.flow import ode_phase

MAX_CALLS_PER_RUN_AND_STEP = 25


def count_calls_and_steps(run_count, **settings):
    """Count the calls of Python and built-in functions alike."""
    profile = cProfile.Profile()
    runs = profile.runcall(flowsim.ensemble, seeds=run_count, progress=False, **settings)
    return np.array([pstats.Stats(profile).total_calls, sum(r.statistics["steps"] for r in runs)])


@pytest.mark.parametrize(
    "settings",
    [
        {"group": "S3", "width": 128},
        {"group": "C3", "width": 12, "weight_decay": 0.01},
        {"group": "C5", "width": 8, "dynamics": "adam", "until": 300},
    ],
    ids=["limit", "decay", "adam"],
)
def test_python_calls_grow_little_with_each_further_run_and_step(settings, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that the profiler sees all the work
    # SciPy's Radau steps one run at a time.
    monkeypatch.setattr(ode_phase, "estimate_factorisation_cost", lambda *_: math.inf)
    count_calls_and_steps(2, **settings)  # imports and compiles
    calls, steps = count_calls_and_steps(96, **settings) - count_calls_and_steps(32, **settings)
    assert calls / steps <= MAX_CALLS_PER_RUN_AND_STEP


@pytest.mark.parametrize(
    ("settings", "max_difference"),
    [
        ({"group": "C4", "width": 150, "save_at": [3, "1e500"], "observe": "layer_norms"}, 1e-3),
        ({"group": "C3", "width": 8, "tau": 0.4, "weight_decay": 0.02}, 1e-9),
        ({"group": "C3", "width": 6, "activation": "softplus", "weight_decay": 0.05}, 1e-9),
        ({"group": "C3", "width": 300, "dynamics": "surrogate"}, 1e-9),
        ({"group": "S3", "width": 32, "dynamics": "surrogate"}, 1e-9),
        ({"group": "C3", "width": 6, "tau": 0.5, "dynamics": "gd", "weight_decay": 0.05}, 1e-12),
        ({"group": "C3", "width": 6, "dynamics": "adam", "batch_size": 4, "until": 99}, 1e-12),
    ],
    ids=["limit", "decay", "softplus", "surrogate", "narrow surrogate", "gd", "minibatches"],
)
def test_each_run_of_a_batch_equals_its_solo_run(settings, max_difference):
    for run in flowsim.ensemble(seeds=5, **settings)[1::2]:
        solo = flowsim.simulate(seed=run.settings.seed, **settings)
        assert (run.status, run.state.keys()) == (solo.status, solo.state.keys())
        assert abs(run.shares[-1] - solo.shares[-1]).max() < max_difference
        np.testing.assert_array_equal(run.growing, solo.growing)
        np.testing.assert_allclose(
            run.final_log_norms[run.decayed], solo.final_log_norms[run.decayed]
        )
        for time in settings.get("save_at", ()):
            np.testing.assert_allclose(run.weights_at(time), solo.weights_at(time), atol=1e-3)
