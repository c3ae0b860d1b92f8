"""Commitment classes and times, against known histories and a loop over neurons."""

import math

import numpy as np
import pytest
from analysis.synthetic import make_five_neuron_run, sample_random_walk_shares

from flowsim import InputError
from flowsim.measures.commitment import compute_commitments


def test_known_histories():
    history = make_five_neuron_run().commitments(0.05)
    assert history.class_index.tolist() == [0, 1, -1, -1, -1]
    assert history.losses.tolist() == [0, 1, 1, 0, 0]
    nan = math.nan
    np.testing.assert_allclose(np.log1p(history.log_time), [3, 30, nan, nan, nan])
    np.testing.assert_allclose(np.log1p(history.first_passage), [3, 2 * 45 / 49, 0, nan, nan])


def test_each_neuron_gives_a_class_and_a_time_or_none():
    run = make_five_neuron_run()
    first, second, *others = run.commitments()
    assert others == [None] * 3
    assert (first.class_index, first.class_name) == (0, run.class_names[0])
    assert first.time == pytest.approx(math.expm1(math.expm1(3)))
    assert second.time == math.inf
    assert "10^(" in str(second)


@pytest.mark.parametrize("seed", range(12))
def test_against_a_loop_over_neurons(seed):
    rng = np.random.default_rng(seed)
    frames = rng.integers(1, 25)
    classes = rng.integers(1, 5)
    delta = rng.uniform(0.01, 0.49)
    shares = sample_random_walk_shares(rng, frames, 40, classes).astype(rng.choice(["f4", "f8"]))
    times = np.append(0, np.sort(10 ** rng.uniform(-3, 30, frames - 1)))
    history = compute_commitments(times, shares, delta, "abcd"[:classes])
    for neuron in range(40):
        states = [row.argmax() if row.max() >= 1 - delta else -1 for row in shares[:, neuron]]
        entries = [
            frame
            for frame in range(frames)
            if states[frame] >= 0 and states[frame - 1 : frame] != [states[frame]]
        ]
        assert history.class_index[neuron] == states[-1]
        assert history.losses[neuron] == len(entries) - (states[-1] >= 0)
        for time, entry in [
            (history.first_passage[neuron], entries[0] if entries else None),
            (history.log_time[neuron], entries[-1] if states[-1] >= 0 else None),
        ]:
            if entry is None:
                assert math.isnan(time)
            else:
                assert times[max(entry - 1, 0)] <= time <= times[entry]
    pure, committed = history.compute_curves(times)
    np.testing.assert_array_equal(pure, (shares >= 1 - delta).mean(axis=1))
    stays_pure = np.logical_and.accumulate(shares[::-1] >= 1 - delta)[::-1]
    np.testing.assert_array_equal(committed, stays_pure.mean(axis=1))


def test_interpolation_converges_on_a_power_of_ln_t():
    def compute_error(frames):
        times = np.geomspace(1, 1e12, frames)
        impurity = 0.5 * times ** (-1 / 3)  # reaches 0.05 at ln t = 1000
        shares = np.stack([1 - impurity, impurity], axis=-1)[:, None]
        return abs(compute_commitments(times, shares, 0.05, "ab")[0].log_time / 1000 - 1)

    assert compute_error(31) < 0.04
    assert compute_error(303) < 4e-4


@pytest.mark.parametrize("delta", [0, 0.5, 0.7, math.nan])
def test_an_invalid_delta_is_rejected(delta):
    with pytest.raises(InputError, match="delta"):
        make_five_neuron_run().commitments(delta)
