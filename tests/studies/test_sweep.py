"""What a sweep computes, skips, resumes and records, tested with the stub experiment."""

import errno
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from flowsim import InputError, Settings, StoreError, load, sweep
from flowsim.storage.writer import RunFile
from flowsim.studies import batches, local
from flowsim.studies.results import Cell, read_results, read_runs
from flowsim.support.outputs import lock_for_writing

STUDY = {"width": [2, 3], "seeds": 5, "until": 4}


def read_step_counts(directory):
    return {(r.settings.width, r.settings.seed): len(r.log_time) - 1 for r in read_runs(directory)}


def pop_slice_log(control_directory):
    """Count (seed, initial step) over the slices since the last call."""
    log = control_directory / "log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return Counter(tuple(map(int, line.split()[1:])) for line in lines)


def test_every_step_is_taken_once_even_with_minimal_slices(
    control_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(batches, "SLICE_SECONDS", 0.0)
    monkeypatch.setattr(batches, "_MAX_BYTES_PER_SECOND", np.inf)
    outcome = sweep(STUDY, tmp_path / "out", workers=2)
    assert outcome.statuses == {"horizon": 10}
    assert read_step_counts(tmp_path / "out") == {
        (width, seed): 4 for width in (2, 3) for seed in range(5)
    }
    assert pop_slice_log(control_directory) == {
        (seed, step): 2 for seed in range(5) for step in range(4)
    }
    assert {run.statistics["threads"] for run in read_runs(tmp_path / "out")} == {"1"}


def test_later_sweeps_do_only_what_is_new(control_directory, tmp_path):
    out = tmp_path / "out"
    sweep(STUDY, out, workers=1)
    pop_slice_log(control_directory)
    equivalent = {"until": "4.0", "seeds": [4, 3, 2, 1, 0], "width": [3.0, "2"], "group": "s_3"}
    assert sweep(equivalent | {"max_seconds": 99}, out).skipped == 10
    assert not pop_slice_log(control_directory)

    outcome = sweep(STUDY | {"seeds": 6}, out, workers=1)
    assert pop_slice_log(control_directory) == {(5, 0): 2}
    assert "2 new, 0 resumed, 10 already done" in outcome.describe()

    sweep(STUDY | {"tau": 0.2, "seeds": 1}, out, workers=1)
    assert [run.settings.tau for run in read_runs(out)] == [0.2, 0.2]
    assert sweep(STUDY, out).skipped == 10


def test_a_budget_covers_the_whole_run_and_raising_it_continues(control_directory, tmp_path):
    study = {"width": 2, "until": 9}
    out = tmp_path / "out"
    for budget, expected, expected_starts in [
        (3, 3, [0]),
        (3, 3, []),
        (5, 5, [3]),
        (2, 5, []),
        (None, 9, [5]),
    ]:
        outcome = sweep(study | {"max_evaluations": budget}, out, workers=1)
        assert read_step_counts(out) == {(2, 0): expected}
        assert [start for _, start in pop_slice_log(control_directory)] == expected_starts
        assert outcome.statuses == {"horizon" if expected == 9 else "budget": 1}


@pytest.mark.parametrize(("fault", "message"), [("raise", "as requested"), ("die", "worker died")])
def test_a_crash_is_attributed_to_its_run_and_retried_by_the_next_sweep(
    control_directory, tmp_path, fault, message
):
    study = {"width": 2, "seeds": 3, "until": 2}
    out = tmp_path / "out"
    (control_directory / f"{fault}-1").touch()
    outcome = sweep(study, out, workers=1)
    assert [run.status for run in read_runs(out)] == ["horizon", "failed", "horizon"]
    assert len(outcome.failed) == 1 and message in outcome.describe()
    (control_directory / f"{fault}-1").unlink()
    assert sweep(study, out, workers=1).statuses == {"horizon": 3}


def test_damaged_and_altered_files_are_renamed_and_repeated(control_directory, tmp_path):
    study = {"width": 2, "seeds": 3, "until": 2}
    out = tmp_path / "out"
    sweep(study, out, workers=1)
    (cell,) = read_results(out).cells
    cell.path(0).write_bytes(cell.path(0).read_bytes()[:999])
    altered = load(cell.path(1))
    altered.settings = altered.settings.replace(until=7)
    with RunFile(cell.path(1), overwrite=True) as file:
        file.save(altered)
    with pytest.raises(StoreError, match="no longer has the study's settings"):
        cell.load(1)
    assert sweep(study, out, workers=1).skipped == 1
    assert [run.settings.until for run in read_runs(out)] == ["2"] * 3
    assert len(list(cell.directory.glob("*.replaced-*"))) == 2


@pytest.mark.parametrize("successful_reads", [0, 2])
def test_a_file_that_cannot_be_read_is_left_for_the_next_sweep(
    control_directory, tmp_path, monkeypatch, successful_reads
):
    study = {"width": 2, "seeds": 2, "until": 3}
    out = tmp_path / "out"
    sweep(study | {"max_evaluations": 1}, out, workers=1)
    path = read_results(out).cells[0].path(0)
    open_counts = Counter()
    original_open = Path.open

    def open_with_stale_handle(self, *arguments, **options):
        open_counts[self] += 1
        if self == path and open_counts[self] > successful_reads:
            raise OSError(errno.ESTALE, "Stale file handle")
        return original_open(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_with_stale_handle)
        outcome = sweep(study, out, workers=1)
    assert "Stale file handle" in outcome.describe()
    assert read_step_counts(out) == {(2, 0): 1, (2, 1): 3}
    assert not list(out.rglob("*.replaced-*"))


@pytest.mark.parametrize(("gigabytes", "expected_concurrency"), [(1.5, 1), (2.5, 2), (9, 4)])
def test_workers_together_stay_within_memory(
    control_directory, tmp_path, monkeypatch, gigabytes, expected_concurrency
):
    monkeypatch.setenv("STUB_BYTES", str(10**9))
    monkeypatch.setattr(local, "get_memory_limit", lambda device: gigabytes * 1e9)
    running = []
    loads = []
    call = local.LocalPool._execute_task

    def execute_and_record(pool, task):
        running.append(runs := len(task[1][1]))
        loads.append(sum(running))
        result = call(pool, task)
        running.remove(runs)
        return result

    monkeypatch.setattr(local.LocalPool, "_execute_task", execute_and_record)
    outcome = sweep({"width": 2, "seeds": 4, "until": 2}, tmp_path / "out", workers=2)
    assert outcome.statuses == {"horizon": 4}
    assert max(loads) == expected_concurrency


def test_refusals_write_nothing(control_directory, tmp_path):
    out = tmp_path / "out"
    for study, options, message in [
        (STUDY | {"width": [2, -1]}, {}, "width must be"),
        (STUDY, {"workers": 0}, "workers must be"),
        (STUDY, {"workers": 2, "scheduler": "never used"}, "both given"),
    ]:
        with pytest.raises(InputError, match=message):
            sweep(study, out, **options)
    assert not out.exists()
    out.mkdir()
    with lock_for_writing(out / "study.json"), pytest.raises(StoreError, match="another process"):
        sweep(STUDY, out)
    (out / "study.json").write_text("[1]")
    with pytest.raises(InputError, match="not written by this flowsim"):
        sweep(STUDY, out)
    assert (out / "study.json").read_text() == "[1]"


@pytest.mark.parametrize("seed", range(20))
def test_balancing_keeps_every_run_and_puts_long_batches_first(seed, tmp_path):
    random = np.random.default_rng(seed)
    workers = int(random.integers(1, 9))
    unbalanced = [
        batches.Batch(
            Cell(tmp_path, {}, []),
            Settings(width=width),
            [*range(random.integers(1, 30))],
            width + 100,
        )
        for width in random.choice(5000, random.integers(1, 7), replace=False) + 1
    ]
    balanced = batches.balance_batches(unbalanced, workers)

    def count_runs(batch_list):
        return Counter((batch.settings.width, seed) for batch in batch_list for seed in batch.seeds)

    assert count_runs(balanced) == count_runs(unbalanced)
    assert len(balanced) >= min(workers, count_runs(unbalanced).total())
    assert (np.diff([batch.cost for batch in balanced]) <= 0).all()
