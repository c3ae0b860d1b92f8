"""What a run records of its initial state, and that its arrays are immutable."""

import copy
import pickle

import numpy as np
import pytest

import flowsim

SMALL_RUN = {"width": 6, "until": 5}


@pytest.mark.parametrize("dynamics", ["flow", "surrogate", "adam"])
def test_given_weights_have_no_tau(dynamics, tmp_path):
    path = tmp_path / "run.h5"
    source_run = flowsim.simulate("S3", tau=0.7, **SMALL_RUN)
    flowsim.simulate(init=source_run, dynamics=dynamics, until=2, out=path)
    run = flowsim.resume(path, until=4)
    assert run.summary()["settings"]["tau"] is None
    assert "τ" not in run.describe()
    with pytest.raises(flowsim.InputError, match="tau has no meaning with init"):
        flowsim.simulate(init=source_run, tau=0.7)
    with pytest.raises(flowsim.InputError, match="give init"):
        flowsim.simulate(**run.settings.to_dict())


def test_init_keeps_the_split(tmp_path):
    first = flowsim.simulate("S3", seed=3, train_fraction=0.5, out=tmp_path / "a.h5", **SMALL_RUN)
    for source in (first, tmp_path / "a.h5"):
        run = flowsim.simulate(init=source, train_fraction=0.5, until=1)
        np.testing.assert_array_equal(run.train_pairs, first.train_pairs)
        assert run.test_log_loss[0] == pytest.approx(first.test_log_loss[-1])
    larger_split = flowsim.simulate(init=run, train_fraction=0.8, until=1)
    assert larger_split.train_pairs[first.train_pairs].all()
    for seed_run in flowsim.ensemble(init=first, train_fraction=0.5, seeds=[4, 5], until=1):
        np.testing.assert_array_equal(seed_run.train_pairs, first.train_pairs)


def test_modifying_returned_weights_does_not_affect_a_resume():
    run = flowsim.simulate("S3", **SMALL_RUN)
    expected = flowsim.resume(run, until=9).weights
    run.final_weights[:] = run.initial_weights[:] = 0
    np.testing.assert_array_equal(flowsim.resume(run, until=9).weights, expected)


def test_every_array_of_a_run_is_read_only(tmp_path):
    run = flowsim.simulate("S3", train_fraction=0.5, out=tmp_path / "run.h5", **SMALL_RUN)
    loaded = flowsim.load(tmp_path / "run.h5")
    for variant in (run, loaded, copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        for array in (*variant.arrays.values(), *variant.state.values()):
            with pytest.raises(ValueError, match="read-only"):
                array[...] = array
