"""`save_at`, `observe`, `weights_at`, and edits of the weights."""

import math

import numpy as np
import oracles
import pytest
from matplotlib.text import Text

import flowsim
from flowsim import InputError
from flowsim.cli import main

SMALL_RUN = {"group": "S3", "width": 12, "tau": 0.4}
TABLE = flowsim.group("S3").table


@pytest.mark.parametrize(
    ("settings", "times"),
    [
        ({"group": "C3"}, [0.01, 37.5, 1e6, "1e150", "1e5000", "10^1e9"]),
        ({"weight_decay": 0.01}, [3, 100, 1000]),
        ({"loss": "squared", "until": 1e4}, [3, 1e3, 1e4]),
        ({"dynamics": "surrogate", "tau": 0.1, "until": 1e3}, [0, 10, 500]),
        ({"dynamics": "adam", "until": 300, "batch_size": 9}, [1, 130, 131, 299]),
    ],
)
def test_save_at_and_observers_do_not_change_the_run(settings, times):
    def zero_weights(weights):
        weights *= 0
        return 1

    unobserved = flowsim.simulate(**SMALL_RUN | settings)
    observed = flowsim.simulate(
        **SMALL_RUN | settings, save_at=times, observe={"zero": zero_weights}
    )
    np.testing.assert_array_equal(observed.final_weights, unobserved.final_weights)
    assert observed.statistics["evaluations"] == unobserved.statistics["evaluations"]
    assert set(observed.settings.save_times) <= set(observed.checkpoint_log_time)
    assert (np.diff(observed.log_time) > 0).all()
    for time in times[1:]:
        stopped = flowsim.simulate(**SMALL_RUN | settings | {"until": time}).final_weights
        max_error = 5e-3 if isinstance(time, str) else 2e-6
        assert oracles.compute_neuron_error(observed.weights_at(time), stopped) < max_error
        assert oracles.compute_neuron_error(unobserved.weights_at(time), stopped) < max_error


def test_many_saved_times_are_accurate_and_survive_a_resume(tmp_path):
    times = np.linspace(0.5, 40, 80)
    flowsim.simulate(until=30, save_at=times[:70], out=tmp_path / "run.h5", **SMALL_RUN)
    run = flowsim.resume(tmp_path / "run.h5", until=1e30, save_at=times[70:])
    assert set(map(math.log1p, times)) <= set(run.checkpoint_log_time) & set(run.log_time)
    for time in (times[0], times[74], 33.3):
        expected = oracles.integrate_flow(run.initial_weights, TABLE, time)
        assert oracles.compute_neuron_error(run.weights_at(time), expected) < 1e-6
    with pytest.raises(InputError, match="has passed"):
        flowsim.resume(run, until=1e40, save_at=[33.3])
    with pytest.raises(InputError, match="after this run's end"):
        run.weights_at(1e31)


def test_observations_are_stored_under_any_name(tmp_path):
    observe = {"‖θ‖ / 2, sq": lambda w: np.square(w).sum(), "f": lambda w: np.fft.fft(w[0])}
    flowsim.simulate(until=50, observe=observe, out=tmp_path / "run.h5", **SMALL_RUN)
    run = flowsim.load(tmp_path / "run.h5")
    np.testing.assert_allclose(run.observed["‖θ‖ / 2, sq"], np.square(run.norms).sum(axis=1))
    np.testing.assert_allclose(run.observed["f"][-1], np.fft.fft(run.final_weights[0]))
    resumed = flowsim.resume(tmp_path / "run.h5", until=99, observe={"new": np.max})
    frame_count = len(run.log_time)
    assert np.isnan(resumed.observed["f"][frame_count:]).all() and np.isnan(
        resumed.observed["new"][0]
    )
    assert resumed.observed["new"][-1] == resumed.final_weights.max()


def test_an_observer_that_raises_loses_no_work(caplog):
    def observe_or_raise(weights):
        return 1 / int(np.square(weights).sum() < 60)

    run = flowsim.simulate(until=1e4, observe={"raising": observe_or_raise}, **SMALL_RUN)
    assert run.status == "horizon" and "ZeroDivisionError" in run.describe()
    is_small = np.square(run.norms).sum(axis=1) < 60
    np.testing.assert_array_equal(run.observed["raising"], np.where(is_small, 1, np.nan))
    assert len(caplog.records) == 1
    with pytest.raises(InputError, match="observer 'text' failed"):
        flowsim.simulate(observe={"text": str})


@pytest.mark.parametrize("time", [20, 1e9])
def test_an_edit_keeps_the_time_and_the_history(time, tmp_path):
    run = flowsim.simulate(until=time, observe="layer_norms", out=tmp_path / "run.h5", **SMALL_RUN)
    edited = run.final_weights
    edited[:, :3] *= -0.5
    np.save(tmp_path / "edited.npy", edited)
    command = f"resume {tmp_path}/run.h5 --weights {tmp_path}/edited.npy --until {time + 15}"
    assert main(command.split()) == 0
    resumed = flowsim.load(tmp_path / "run.h5")
    np.testing.assert_array_equal(resumed.shares[: len(run.log_time)], run.shares)
    assert resumed.log_time[-1] == math.log1p(time + 15) and (np.diff(resumed.log_time) > 0).all()
    assert (
        oracles.compute_neuron_error(
            resumed.final_weights, oracles.integrate_flow(edited, TABLE, 15)
        )
        < 1e-6
    )
    assert (
        oracles.compute_neuron_error(
            resumed.weights_at(time + 7), oracles.integrate_flow(edited, TABLE, 7)
        )
        < 2e-6
    )
    np.testing.assert_array_equal(resumed.weights_at(time), run.final_weights)
    assert resumed.edit_log_time == [run.log_time[-1]] and "edit: 3 neurons" in resumed.describe()
    assert np.isfinite(resumed.observed["layer_norms"]).all()
    assert "edit" in [text.get_text() for text in flowsim.plots.plot(resumed).findobj(Text)]


@pytest.mark.parametrize("until", ["1e200", "1e9000", "limit"])
def test_a_network_recovers_from_an_ablation_in_the_asymptotic_phase(until):
    run = flowsim.simulate("C3", width=24, until=until)
    edited = run.final_weights
    edited[:, np.argsort(run.norms[-1])[-2:]] = 0
    resumed = flowsim.resume(run, weights=edited, until="limit")
    assert resumed.margin[len(run.margin)] < 0 < resumed.margin[-1] and resumed.status == "limit"
    assert resumed.log_time[-1] >= run.log_time[-1]
    if until != "limit":  # whose weights are too large for the unscaled flow
        unscaled = flowsim.simulate("C3", init=edited)
        assert resumed.normalised_margin[-1] == pytest.approx(
            unscaled.normalised_margin[-1], rel=0.01
        )


def test_rescaling_after_an_edit_matches_the_unscaled_flow():
    run = flowsim.simulate("C3", width=24, until="1e9000")
    edited = run.final_weights
    edited[:, run.norms[-1].argmax()] = 0
    rescaled = flowsim.resume(run, weights=edited, until="limit")
    unscaled = flowsim.simulate("C3", init=edited)
    difference = abs(rescaled.shares[-1] - unscaled.shares[-1]).max(axis=1)
    assert (
        difference <= rescaled.share_error + unscaled.share_error
    ).all() and difference.max() < 0.01


@pytest.mark.parametrize(
    ("settings", "times"),
    [({"dynamics": "adam"}, (50, 70, 120)), ({}, ("1e1000", "1e3000", "1e9000"))],
)
def test_an_edit_with_the_same_weights_does_not_change_the_run(settings, times):
    first, middle, last = (flowsim.simulate(until=time, **SMALL_RUN, **settings) for time in times)
    resumed = flowsim.resume(first, weights=first.final_weights, until=times[2])
    max_error = 1e-13 if settings else 5e-3
    assert oracles.compute_neuron_error(resumed.final_weights, last.final_weights) < max_error
    assert (
        oracles.compute_neuron_error(resumed.weights_at(times[1]), middle.final_weights) < max_error
    )


def test_invalid_weights_leave_the_file_unchanged(tmp_path):
    run = flowsim.simulate(until=5, out=tmp_path / "run.h5", **SMALL_RUN)
    before = (tmp_path / "run.h5").read_bytes()
    for weights, message in (
        (run.final_weights[:, 1:], "width"),
        (np.nan * run.weights[0], "finite"),
    ):
        with pytest.raises(InputError, match=message):
            flowsim.resume(tmp_path / "run.h5", weights=weights, until=9)
    assert (tmp_path / "run.h5").read_bytes() == before


def test_an_observers_name_does_not_collide_with_anothers_axis(tmp_path):
    observe = {"w": lambda w: w[0, 0], "w_1": np.max}
    flowsim.simulate(until=1, observe=observe, out=tmp_path / "run.h5", **SMALL_RUN)
    run = flowsim.load(tmp_path / "run.h5")
    assert run.to_pandas()["observed_w_1"].iloc[-1] == run.final_weights.max()


def test_a_study_that_observes_neurons_loads_across_widths(tmp_path):
    study = {"group": "C3", "width": [4, 8], "until": 1, "observe": "layer_norms"}
    flowsim.sweep(study, tmp_path, workers=1)
    assert flowsim.load_study(tmp_path, points=3).sizes["width"] == 2


def test_the_weights_just_after_a_late_edit_are_not_those_before_it():
    run = flowsim.simulate(until=1e12, **SMALL_RUN)
    edited = 0.3 * run.final_weights
    resumed = flowsim.resume(run, weights=edited, until=1e12 + 50, save_at=[1e12 + 2])
    for delay in (1, 2):  # ln(1 + t) resolves t to 0.004
        expected = oracles.integrate_flow(edited, TABLE, delay)
        assert oracles.compute_neuron_error(resumed.weights_at(1e12 + delay), expected) < 1e-3
    with pytest.raises(InputError, match="t must be a time"):
        resumed.weights_at(np.array([1, 2]))


def test_no_observation_is_dropped_silently(tmp_path):
    path = tmp_path / "run.h5"
    observe = {"max": np.max, "by layer": "layer_norms"}
    run = flowsim.simulate(until=1, observe=observe, out=path, **SMALL_RUN)
    flowsim.resume(path, weights=2 * run.final_weights, observe=observe)
    resumed = flowsim.resume(path, until=2)
    assert resumed.observed["max"][len(run.log_time)] == 2 * run.final_weights.max()
    assert np.isfinite(resumed.observed["by layer"]).all()
    with pytest.raises(InputError, match="dict of functions by name"):
        flowsim.simulate(until=1, observe=[lambda w: 1, lambda w: 2], **SMALL_RUN)


def test_the_wide_model_rejects_an_edited_run():
    run = flowsim.simulate("C4", width=12, until=1)
    run = flowsim.resume(run, weights=run.final_weights[:, ::-1], until="limit")
    with pytest.raises(InputError, match="was edited"):
        flowsim.check_wide_model(run)
    with pytest.raises(InputError, match="none of the 1 runs"):
        flowsim.predict("C4", runs=[run])


def test_a_resume_adds_new_observers_to_the_stored_ones():
    run = flowsim.simulate(until=2, observe="layer_norms", **SMALL_RUN)
    resumed = flowsim.resume(run, until=5, observe={"max": np.max})
    assert np.isfinite(resumed.observed["layer_norms"]).all() and resumed.observed["max"][-1] > 0


def test_an_edited_run_is_not_reused_by_a_study_or_an_ensemble(tmp_path):
    settings = {"until": 2, "seeds": 1, **SMALL_RUN}
    flowsim.sweep(settings, tmp_path / "study", workers=1)
    (run,) = flowsim.ensemble(out=tmp_path, **settings)
    (path,) = tmp_path.glob("study/runs/*/*.h5")
    for run_path in (path, tmp_path / "seed-0.h5"):
        flowsim.resume(run_path, weights=2 * run.final_weights)
    with pytest.raises(InputError, match="edited"):
        flowsim.ensemble(out=tmp_path, **settings)
    flowsim.sweep(settings, tmp_path / "study", workers=1)
    np.testing.assert_array_equal(flowsim.load(path).final_weights, run.final_weights)
    (renamed_path,) = set(path.parent.glob("seed-0*")) - {path}
    assert flowsim.load(renamed_path).edited.all()
