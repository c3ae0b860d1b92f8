"""Invariances of the flow, on examples that Hypothesis draws from a fixed seed."""

import numpy as np
import oracles
from hypothesis import given, settings
from hypothesis import strategies as st

import flowsim

few_examples = settings(max_examples=12, deadline=None, derandomize=True, database=None)
GROUPS = st.sampled_from(["C3", "C4", "S3", "Q8"]).map(flowsim.group)
STARTS = st.tuples(st.integers(2, 12), st.floats(0.2, 1.0), st.integers(0, 2**32))
DYNAMICS = st.sampled_from(
    [{}, {"weight_decay": 0.01}, {"activation": "softplus"}, {"dynamics": "gd"}]
)


def draw_weights(group, start):
    width, tau, seed = start
    return tau * np.random.default_rng(seed).normal(size=(3, width, group.order))


@few_examples
@given(GROUPS, STARTS, DYNAMICS, st.randoms(use_true_random=False))
def test_relabelling_elements_and_neurons_relabels_the_weights(group, start, options, random):
    weights = draw_weights(group, start)
    elements, neurons = (np.array(random.sample(range(n), n)) for n in (group.order, start[0]))
    table = np.argsort(elements)[group.table[elements][:, elements]]
    run = flowsim.simulate(group, init=weights, until=30, **options)
    relabelled = flowsim.simulate(
        table, init=weights[:, neurons][..., elements], until=30, **options
    )
    assert (
        oracles.compute_neuron_error(
            relabelled.final_weights, run.final_weights[:, neurons][..., elements]
        )
        < 2e-6
    )


@few_examples
@given(GROUPS, STARTS, st.integers(2, 4))
def test_copies_of_each_neuron_equal_larger_neurons_in_rescaled_time(group, start, copy_count):
    """k copies of θ give the logits of cθ, with c³ = k. Then cθ(t) solves the flow at time t/c."""
    weights = draw_weights(group, start) / copy_count
    scale = copy_count ** (1 / 3)
    replicated = flowsim.simulate(group, init=np.tile(weights, (1, copy_count, 1)), until=20)
    scaled = flowsim.simulate(group, init=scale * weights, until=20 / scale)
    assert (
        oracles.compute_neuron_error(
            scaled.final_weights, scale * replicated.final_weights[:, : start[0]]
        )
        < 2e-6
    )


@few_examples
@given(GROUPS, STARTS, DYNAMICS, st.lists(st.integers(1, 99), max_size=3, unique=True))
def test_stopping_and_resuming_changes_nothing(group, start, options, stop_times):
    first, *later = [*sorted(stop_times), 100]
    run = flowsim.simulate(group, init=draw_weights(group, start), until=first, **options)
    for until in later:
        run = flowsim.resume(run, until=until)
    uninterrupted = flowsim.simulate(group, init=draw_weights(group, start), until=100, **options)
    assert oracles.compute_neuron_error(run.final_weights, uninterrupted.final_weights) < 2e-6
