"""Cost estimates and the remaining time, with a fake clock."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import flowsim
from flowsim.cli import main
from flowsim.grokking import GrokSettings
from flowsim.grokking.experiment import GrokExperiment
from flowsim.network.experiment import NetworkExperiment
from flowsim.runs import estimates, execution
from flowsim.support import progress


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    fake_time = SimpleNamespace(monotonic=clock)
    for module in (progress, progress.clock):
        monkeypatch.setattr(module, "time", fake_time)
    monkeypatch.setattr(progress.clock._Pauses, "total", 0.0)
    return clock


def test_a_probe_extrapolates_its_rate_without_the_compile_time(clock):
    class StubJob:
        steps = 0

        def advance(self):
            self.steps += 1
            clock.now += 30 if self.steps == 1 else 0.1
            return True

        def progress(self):
            return self.steps / 1000, ""

    class SlowExperiment(NetworkExperiment):
        job = staticmethod(lambda records: StubJob())

    assert estimates.estimate_job_seconds(
        SlowExperiment, flowsim.Settings(width=2)
    ) == pytest.approx(100)
    assert clock.now < 33


@pytest.mark.parametrize("settings", [{"until": 1e12}, {"dynamics": "adam", "until": 300}])
def test_the_progress_and_the_file_size_are_within_a_factor_of_3(settings, tmp_path):
    run_settings = flowsim.Settings(group="D5", width=256, **settings)
    job = NetworkExperiment.job([NetworkExperiment.start(run_settings)])
    samples = []
    while job.advance():
        samples.append((job.progress()[0], job.records()[0].statistics["evaluations"]))
    (run,) = job.records()
    for fraction, evaluations in samples:
        assert 1 / 3 < evaluations / fraction / run.statistics["evaluations"] < 3
    file_bytes = run.save(tmp_path / "a.h5").stat().st_size
    assert 1 / 3 < NetworkExperiment.file_bytes(run_settings) / file_bytes < 3


def test_a_long_job_warns_once(clock):
    progress_state = progress.ProgressState("")
    notices = []
    for clock.now in range(30):
        progress_state.report(0.5 + clock.now / 2520, "t = 3")
        progress_state.warn_if_long(notices.append)
    assert notices == ["flowsim: this will take about 21 min"]


def test_the_remaining_time_is_capped_by_the_budget(clock):
    progress_state = progress.ProgressState("")
    for clock.now in range(11):
        progress_state.report(clock.now / 1e4, "t = 3", max_seconds=50 - clock.now)
    assert progress_state.format_line() == "t = 3, about 40 s left"


def test_a_stalled_fraction_gives_no_estimate(clock):
    progress_state = progress.ProgressState("")
    estimated_totals = []
    for clock.now in range(100):
        progress_state.report(0.001 * (clock.now > 0) + max(clock.now - 20, 0) / 81, "")
        estimated_totals += (
            [clock.now + progress_state.remaining_seconds]
            if progress_state.remaining_seconds
            else []
        )
    assert estimated_totals and all(100 / 3 < total < 300 for total in estimated_totals)


@pytest.mark.parametrize(
    ("experiment", "settings", "expected"),
    [
        (NetworkExperiment, flowsim.Settings(width=8, until=10), True),
        (NetworkExperiment, flowsim.Settings(width=8, until=10, weight_decay=0.1), False),
        (NetworkExperiment, flowsim.Settings(width=8, until=10, dynamics="adam"), True),
        (GrokExperiment, GrokSettings(modulus=5, embedding=4, until=5), True),
        (GrokExperiment, GrokSettings(modulus=5, embedding=4, max_evaluations=5), False),
    ],
)
def test_a_run_that_ends_by_convergence_is_not_extrapolated(
    monkeypatch, experiment, settings, expected
):
    progress_state = progress.ProgressState("")
    end_times = []
    monkeypatch.setattr(progress_state, "set_end_time", end_times.append)
    monkeypatch.setattr(execution, "show_progress", lambda *_: nullcontext(progress_state))
    execution.run_job(experiment, [experiment.start(settings)])
    assert bool(end_times) == expected


def test_a_dry_run_writes_nothing_and_rejects_what_the_run_would(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text("width = [4, 8]\nuntil = 10\nseeds = 2")
    for command in ("run --width 8 --until 10 --out a.h5", "sweep s.toml --out o"):
        assert main([*command.split(), "--dry-run"]) == 0
        assert "of memory" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["s.toml"]
    assert main(["run", "--width", "1e12", "--dry-run"]) == 2
    assert "GB of memory" in capsys.readouterr().err


def test_compile_time_is_excluded_from_the_rate(clock):
    progress_state = progress.ProgressState("t = 3")
    progress_state.report(0, "t = 3")
    progress.clock.pause()
    clock.now = 100
    assert "compiling" in progress_state.format_line()
    progress.clock.resume()
    for clock.now in (102, 104):
        progress_state.report((clock.now - 100) / 8, "t = 3")
    assert progress_state.remaining_seconds == pytest.approx(4)


def test_progress_increases_in_the_limit_phase():
    job = NetworkExperiment.job([NetworkExperiment.start(flowsim.Settings(seed=1))])
    fractions = []
    while job.advance():
        fractions += [fraction for fraction, text in [job.progress()] if "settling" in text]
    assert len(set(fractions)) > 1 and fractions == sorted(fractions) and fractions[-1] < 1
