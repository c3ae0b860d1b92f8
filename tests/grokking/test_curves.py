from pathlib import Path

import numpy as np
import pytest

from flowsim import InputError
from flowsim.grokking import curve_metrics, metrics

CURVES = Path(__file__).parents[1] / "data" / "curves"


def compute_logistic(steps, centre, scale):
    return 0.5 + 0.5 * np.tanh((steps - centre) / scale / 2)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("adamw_s0", 2580),
        ("adamw_lr3e-3_s0", 740),
        ("muon_s0", 1080),
        ("muon_lr3e-3_s0", 400),
        ("adamw_s1", None),
    ],
)
def test_recorded_curves(name, point):
    result = curve_metrics(CURVES / f"{name}.csv")
    assert (result.grokked, result.point) == (point is not None, point)
    assert result.start is None if point is None else 0.6 * point < result.start < point


def test_the_recovery_from_a_collapse_is_not_the_start():
    result = curve_metrics(CURVES / "adamw_s0.csv")
    assert abs(result.start - 2200) <= 40
    assert result.stable_point > 3040


@pytest.mark.parametrize("seed", range(20))
def test_a_logistic_curve_on_uneven_steps(seed):
    """Its second derivative peaks ln(2 + √3) scales before the centre, and it is 0.99 at ln 99."""
    rng = np.random.default_rng(seed)
    centre = 10 ** rng.uniform(3, 6)
    scale = centre * rng.uniform(0.05, 0.12)
    steps = np.cumsum(rng.uniform(0.2, 1.8, 1200)) * centre / 300
    result = metrics(steps, compute_logistic(steps, centre, scale))
    assert result.point == result.stable_point == steps[steps >= centre + scale * np.log(99)][0]
    assert abs(result.start - (centre - scale * np.log(2 + 3**0.5))) < 0.25 * scale


@pytest.mark.parametrize("seed", range(10))
def test_noise_and_spikes_barely_move_the_start(seed):
    rng = np.random.default_rng(seed)
    steps = np.arange(0, 4000, 10)
    accuracy = 0.02 + 0.97 * compute_logistic(steps, 2000, 100) + rng.uniform(-0.01, 0.01, 400)
    accuracy[[40, 90, 91]] = 0.8
    assert abs(metrics(steps, accuracy).start - 1868) < 50


def test_every_metric_of_a_small_curve():
    validation = [1, 1, 1, 1, 1, 50, 99, 100, 30, 99, 100]
    train = [1, 98, 99] + [100] * 8
    result = metrics(range(0, 110, 10), validation, train, tokens_per_step=8, seconds=range(11))
    assert (result.memorised, result.start, result.point, result.stable_point) == (20, 40, 60, 90)
    assert (result.duration, result.delay, result.point_seconds) == (20, 40, 6)
    assert (result.tokens(), result.summary()["delay_tokens"]) == (480, 320)


def test_threshold_censoring_and_single_point_curves():
    assert metrics([0, 1], np.float32([0, 0.95])).grokked
    censored = metrics([0, 1, 2], [0, 0.949, np.nan])
    assert (censored.grokked, censored.point, censored.start, censored.last_step) == (
        False,
        None,
        None,
        1,
    )
    assert metrics([5], [1]).start == 5
    assert metrics([0, 1, 2], [0, 1, 0]).stable_point is None


@pytest.mark.parametrize(
    ("steps", "accuracy", "message"),
    [
        ([], [], "no validation accuracy"),
        ([0, 1], [0], "each of 2 steps"),
        ([1, 1], [0, 0], "must increase"),
        ([0, np.nan], [0, 0], "finite"),
        ([0, 1], [0, 101], "not 101"),
        ([0, 1], [0, "x"], "numbers"),
    ],
)
def test_invalid_arrays_are_rejected(steps, accuracy, message):
    with pytest.raises(InputError, match=message):
        metrics(steps, accuracy)


def test_percent_is_decided_from_both_accuracies():
    assert metrics([0, 1], [0.9, 0.97], [1, 100]).max_accuracy == pytest.approx(0.0097)
    assert metrics([0, 1], [1, 100], [0.01, 1]).memorised == 1
    with pytest.raises(InputError, match="--scale"):
        metrics([0, 1], [0.01, 1], [1, 100])
    assert metrics([0, 1], [0.01, 1], [1, 100], scale="fraction").delay == 0


def test_a_jump_before_the_plateau_is_not_the_start():
    steps = np.arange(0, 6000, 20)
    accuracy = 0.1 * (steps >= 200) + 0.9 / (1 + np.exp((4000 - steps) / 250))
    # A logistic curve bends most ln(2 + √3) of its widths before its middle.
    assert metrics(steps, accuracy).start == pytest.approx(4000 - 250 * np.log(2 + 3**0.5), abs=40)


@pytest.mark.parametrize("height", [0.2, 0.47, 0.8])
@pytest.mark.parametrize("jump_step", [1, 600, 2000])
@pytest.mark.parametrize("noise", [0, 0.004])
def test_a_jump_steeper_than_grokking_is_not_the_start(height, jump_step, noise):
    steps = np.arange(0, 20_000, 100)
    accuracy = height * (steps >= jump_step) + (0.99 - height) * compute_logistic(
        steps, 13_000, 800
    )
    accuracy += np.random.default_rng(0).uniform(0, noise, len(steps))
    expected = 13_000 - 800 * np.log(2 + 3**0.5)
    assert metrics(steps, accuracy).start == pytest.approx(expected, abs=400)


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_noisy_approach_to_the_maximum_is_no_second_rise(seed):
    steps = np.arange(0, 20_000, 100)
    accuracy = 0.88 * compute_logistic(steps, 2000, 100) + 0.1 * steps / steps[-1]
    accuracy += np.random.default_rng(seed).uniform(0, 0.02, len(steps))
    assert 1400 <= metrics(steps, accuracy).start <= 2000
