"""Predictions, against sampled starts, a direct run and another implementation's figures."""

import json
import math

import numpy as np
import pytest

import flowsim
from flowsim import InputError, predict
from flowsim.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "run.h5"
    return flowsim.simulate("S3", width=2048, seed=200, out=path), path


@pytest.mark.parametrize(("name", "delta"), [("S3", 0.05), ("Q8", 0.3), ("C5", 0.2), ("A4", 0.1)])
def test_the_limit_is_the_fraction_of_sampled_starts_that_are_pure(name, delta):
    group = flowsim.group(name)
    weights = np.random.default_rng(0).normal(size=(3, 100_000, group.order))
    energy = np.array([np.square(weights @ p).sum(axis=(0, 2)) for p in group.projectors])
    sampled = (energy >= (1 - delta) * energy.sum(axis=0)).mean(axis=1)
    prediction = predict(group, math.inf, delta)
    np.testing.assert_allclose(prediction.multiplicity, sampled, atol=4e-3)
    assert (prediction.low == prediction.multiplicity).all() and (
        prediction.high == prediction.limit
    ).all()


def test_the_approach_is_monotone_and_like_one_over_the_logarithm():
    widths = [1e3, 1e6, 1e9, 1e12, 1e25, 1e50, 1e100]
    prediction = [predict("S3", width) for width in widths]
    excess = np.array([row.multiplicity - row.limit for row in prediction])
    assert (excess > 0).all() and (np.diff(excess, axis=0) < 0).all()
    np.testing.assert_allclose(excess[-3:-1, 1] / excess[-2:, 1], 2, rtol=0.08)
    # The means of the weighted runs in data/conjecture, with a standard error of 0.002.
    for row, simulated in zip(prediction[1:4], [0.228, 0.187, 0.161], strict=True):
        assert abs(row.multiplicity[1] - simulated) < 0.008


@pytest.mark.parametrize("name", ["C2", "C3", "C2^3", "C31", "F20"])
@pytest.mark.parametrize("delta", [1e-6, 0.05, 0.499])
def test_intervals_are_ordered_fractions(name, delta):
    for width in (500, 1e30):
        prediction = predict(name, width, delta)
        assert (
            np.diff(
                [0 * prediction.low, prediction.low, prediction.multiplicity, prediction.high],
                axis=0,
            )
            >= 0
        ).all()
        assert prediction.high.max() <= 1 and prediction.multiplicity.sum() < 1 + 2e-3
        json.dumps(prediction.summary(), allow_nan=False)


def test_a_direct_run_follows_the_model_in_total_and_neuron_by_neuron(run):
    run, _ = run
    for delta in (0.05, 0.2):
        for prediction in (predict("S3", 2048, delta), predict("S3", 2048, delta, runs=[run])):
            measured = run.multiplicity(delta)[-1]
            assert ((prediction.low - 0.01 < measured) & (measured < prediction.high + 0.01)).all()
    assert prediction.runs == 1 and prediction.growing.sum() == pytest.approx(
        run.growing.sum(), abs=0.5
    )
    check = flowsim.check_wide_model(run)
    frozen = ~run.growing
    error = abs(check.predicted - run.shares[-1])[frozen].mean()
    assert error < 0.025 and abs(run.shares[0] - run.shares[-1])[frozen].mean() > 3 * error
    assert 0.3 < check.blow_ups[1] / prediction.growing[1] < 3


def test_the_commands_match_the_python_api(run, capsys, tmp_path):
    run, path = run
    assert main(["predict", "--group", "S3", "--width", "1e9", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)["multiplicity"]
    assert list(printed.values()) == predict("S3", 10**9).multiplicity.tolist()
    assert main(["inspect", str(path), "--wide-model", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["wide_model"] == flowsim.check_wide_model(run).summary()
    assert main(["inspect", str(path), "--wide-model"]) == 0
    assert "clock T" in capsys.readouterr().out
    assert main(["plot", str(path), "--kind", "wide", "--out", str(tmp_path / "wide.png")]) == 0
    ax = flowsim.plots.plot(run, kind="wide").axes[0]
    np.testing.assert_array_equal(
        ax.collections[0].get_offsets()[:, 1], run.shares[-1, ~run.growing].flat
    )


def test_an_inaccurate_prediction_warns_and_is_wider():
    usual = predict("S3", 4096)
    narrow = predict("S3", 100)
    strict = predict("S3", 4096, 0.005)
    assert not usual.warnings and "grow" in narrow.warnings[0] and "leak" in strict.warnings[0]
    assert (narrow.high - narrow.low > 3 * (usual.high - usual.low)).all()
    assert strict.low[1] < strict.multiplicity[1] / 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[({"width": bad}, "width must be") for bad in (0, -5, 100.5, 1e101, math.nan, "x", None)],
        ({"width": 10**5000}, "width must be"),
        *[({"delta": bad}, "delta must be") for bad in (0, 0.5, math.nan, "x")],
        ({"group": "A5", "width": 100}, "too narrow"),
        ({"weight_decay": 0.01}, "no neuron freezes"),
        ({"activation": "relu"}, "only cubic logits"),
        ({"train_fraction": 0.8}, "part of the table"),
        ({"dynamics": "adam"}, "gradient flow"),
        ({"tau": 0}, "tau above 0"),
        ({"runs": "results"}, "runs must be runs"),
    ],
)
def test_what_the_model_cannot_do_is_refused_in_one_line(options, cause):
    with pytest.raises(InputError, match=cause) as error:
        predict(**options)
    assert "\n" not in str(error.value)


def test_runs_that_the_model_cannot_use_are_refused(run):
    with pytest.raises(InputError, match="none of the 1 runs"):
        predict("D4", 1e6, runs=[run[0]])
    with pytest.raises(InputError, match="resume it"):
        flowsim.check_wide_model(flowsim.simulate("S3", width=8, until=1))
    with pytest.raises(InputError, match="without its weights"):
        flowsim.check_wide_model(flowsim.load(run[1], weights=False))


@pytest.mark.parametrize("width", [1e9, 1e40])
def test_a_large_class_has_at_least_the_neurons_that_grow(width):
    prediction = predict("S5", width)
    assert (prediction.multiplicity > prediction.growing / width).all()


def test_a_class_that_a_small_network_may_skip_has_a_wider_lower_interval():
    """Direct runs of Dic3 from τ = 0.01 grow no quaternionic neuron, and give it ν = 0.04."""
    prediction = predict("Dic3", 4096, 0.2, tau=0.01)
    assert (
        prediction.low[-1] < 0.05 < prediction.multiplicity[-1] and "skip" in prediction.warnings[0]
    )
    assert not predict("Q8", 4096, 0.2, tau=0.01).warnings
