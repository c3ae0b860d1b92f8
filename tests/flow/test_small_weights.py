"""The squared loss from tiny weights, whose errors are amplified only until the table is fitted."""

import oracles

import flowsim


def test_the_error_is_within_the_tolerance_after_the_fit():
    settings = {"group": "S3", "width": 48, "tau": 0.003, "loss": "squared", "until": 1e6}
    run = flowsim.simulate(**settings)
    expected = flowsim.simulate(tolerance=3e-8, **settings)
    assert oracles.compute_neuron_error(run.final_weights, expected.final_weights) < 1e-6


def test_steps_grow_after_the_fit():
    settings = {"group": "D5", "width": 128, "tau": 0.001, "loss": "squared", "until": 3e4}
    assert flowsim.simulate(max_evaluations=35_000, **settings).status == "horizon"
