"""ν by energy and by contribution to the logits."""

from dataclasses import replace

import numpy as np
import pytest
from analysis.synthetic import make_five_neuron_run

import flowsim

NORMS = np.tile([1.0, 2.0, 3.0, 4.0, 0.0], (5, 1))  # in the end, neurons 0 and 1 are pure


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
@pytest.mark.parametrize(
    ("settings", "weight", "expected"),
    [
        ({}, "count", [1 / 5, 1 / 5]),
        ({}, "energy", [1 / 30, 4 / 30]),
        ({}, "logit", [1 / 100, 8 / 100]),
        ({"activation": "relu"}, "logit", [1 / 30, 4 / 30]),
    ],
)
def test_neurons_count_by_a_power_of_the_norm(settings, weight, expected, scale):
    run = make_five_neuron_run(arrays={"norms": scale * NORMS}, **settings)
    np.testing.assert_allclose(run.multiplicity(weight=weight)[-1], expected)


def test_counts_and_decayed_neurons():
    run = make_five_neuron_run(arrays={"norms": NORMS, "counts": np.array([11, 1, 1, 1, 1])})
    np.testing.assert_allclose(run.multiplicity(weight="energy")[-1], [11 / 40, 4 / 40])
    np.testing.assert_allclose(run.multiplicity(live=True, weight="energy")[-1], [0, 4 / 40])
    collapsed = replace(run, arrays=run.arrays | {"norms": 0 * NORMS})
    assert not collapsed.multiplicity(weight="energy").any()


def test_undefined_weights_are_refused():
    run = make_five_neuron_run(activation="softplus")
    with pytest.raises(flowsim.InputError, match="homogeneous"):
        run.multiplicity(weight="logit")
    with pytest.raises(flowsim.InputError, match="one of count, energy, logit"):
        run.multiplicity(weight="mass")
