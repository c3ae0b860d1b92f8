"""The report's files, against statistics computed directly from the runs."""

import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies.synthetic import make_run, write_study

import flowsim
from flowsim import report
from flowsim.reports.conjecture import report as conjecture_report
from flowsim.studies.local import LocalPool
from flowsim.studies.results import read_results, read_runs


def make_run_with_gaps(settings):
    """At width 40, seed 0 runs out of budget and seed 1 has not started."""
    if settings.dynamics == "surrogate":
        return make_run(settings, [0.25, 0.75], "stationary")
    if (settings.width, settings.seed) == (40, 1):
        return None
    is_incomplete = (settings.width, settings.seed) == (40, 0)
    return make_run(
        settings, [1, 0] if is_incomplete else [0.2, 0.5], "budget" if is_incomplete else "limit"
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    cases = [{"width": [20, 40, 80], "seeds": 6}, {"dynamics": "surrogate", "width": 500}]
    write_study(directory, {"case": cases}, make_run_with_gaps)
    return directory, report(directory, delta=0.03)


def query_table(directory, name, query):
    return pd.read_csv(directory / f"{name}.csv").query(query)


def read_limit_runs(directory, width):
    runs = read_runs(directory)
    return [run for run in runs if run.settings.width == width and run.status == "limit"]


def test_multiplicities_are_the_means_of_the_runs_that_reached_the_limit(study):
    directory, text = study
    for width, counts in [(80, (6, 0)), (40, (4, 1))]:
        rows = query_table(directory, "multiplicities", f"width == {width} and delta == 0.03")
        runs = read_limit_runs(directory, width)
        values = np.mean([run.multiplicity(0.03)[-1] for run in runs], axis=0)
        low, high = np.mean([run.multiplicity_bounds(0.03) for run in runs], axis=0)
        known = counts[0] / sum(counts)
        assert rows["class"].tolist() == ["sign", "standard"]
        assert set(zip(rows.runs, rows.incomplete, strict=True)) == {counts}
        np.testing.assert_allclose(rows["mean"], values)
        np.testing.assert_allclose(rows.bound_low, known * low)
        np.testing.assert_allclose(rows.bound_high, known * high + 1 - known)
        assert (rows.ci_low < rows.bound_low).all() and (rows.ci_high > rows.bound_high).all()
        np.testing.assert_allclose(rows.rank_prediction, [1 / 5, 4 / 5])
        np.testing.assert_allclose(rows.cube_prediction, [1 / 9, 8 / 9])
        (uncommitted,) = query_table(
            directory, "uncommitted", f"width == {width} and delta == 0.03"
        )["mean"]
        assert uncommitted == pytest.approx(1 - values.sum())
        curve = query_table(directory, "commitment", f"width == {width}").tail(2)
        np.testing.assert_allclose(curve.committed, values)
    assert "1 budget" in text and "1 missing" in text and "exists: UNDECIDED" in text
    assert (directory / "summary.txt").read_text() == text + "\n"
    assert len(pd.read_csv(directory / "runs.csv")) == 19


def test_surrogate_neurons_are_pooled_separately_from_the_flow(study):
    row = query_table(study[0], "multiplicities", "dynamics == 'surrogate' and delta == 0.05").iloc[
        0
    ]
    expected = stats.binomtest(round(500 * row["mean"]), 500).proportion_ci()
    assert (row.ci_low, row.ci_high) == pytest.approx(expected)
    assert np.isnan(row.tau)


def test_energy_growing_counts_and_auc_match_the_runs(study):
    directory, _ = study
    energy = []
    growing = []
    auc = []
    top_decile = []
    for run in read_limit_runs(directory, 80):
        first = run.shares[0]
        last = run.shares[-1]
        weights = run.norms[-1] ** 2
        pure = last > 0.97
        energy.append(np.average(last, axis=0, weights=weights))
        growing.append([*pure[run.growing].sum(axis=0), (~pure[run.growing].any(axis=1)).sum()])
        positives = first[pure[:, 0], 0]
        negatives = first[~pure[:, 0], 0]
        auc.append([np.mean(positives[:, None] > negatives)])
        top_decile.append(pure[first[:, 0] > np.quantile(first[:, 0], 0.9), 0].mean())
    for name, values in [("energy", energy), ("growing", growing), ("auc", auc)]:
        means = query_table(directory, "classes", f"width == 80 and quantity == '{name}'")["mean"]
        np.testing.assert_allclose(means[: len(values[0])], np.mean(values, axis=0))
    means = query_table(directory, "initial_shares", "width == 80 and tenth == 10")["mean"]
    assert means.iloc[0] == pytest.approx(np.mean(top_decile))


def test_every_figure_is_written(study):
    names = "commitment energy growing initial_shares key_sets model_fit multiplicities spread"
    names += " surrogate uncommitted"
    assert sorted(path.stem for path in study[0].glob("*.png")) == names.split()


def test_optimizers_count_at_their_last_update_with_key_sets_and_pairs(tmp_path):
    def make(settings):
        return make_run(settings, [0.4, 0.4], "budget" if settings.seed % 3 else "stationary")

    study = {"group": "C5", "width": 2, "dynamics": "adam", "weight_decay": [0, 0.01], "seeds": 15}
    write_study(tmp_path, study, make)
    assert "did not converge: 20" in report(tmp_path, figures=False)
    runs = [run for run in read_runs(tmp_path) if run.settings.weight_decay == 0]
    same = sum(run.multiplicity()[-1].max() == 1 for run in runs)
    both = sum(run.key_set() == [0, 1] for run in runs)
    for name, query, count in [
        ("pairs", "event == 'same class'", same),
        ("key_sets", "key_set == '{k=1, k=2}'", both),
        ("spectral_counts", "spectral_count == 2", both),
    ]:
        (row,) = query_table(tmp_path, name, f"weight_decay == 0 and {query}").itertuples()
        expected = (count / 15, *stats.binomtest(count, 15).proportion_ci())
        assert (row.probability, row.ci_low, row.ci_high) == pytest.approx(expected)

    write_study(tmp_path, study | {"max_evaluations": 100}, lambda _: None)
    report(tmp_path, figures=False)
    assert pd.read_csv(tmp_path / "statuses.csv").incomplete.tolist() == [10, 10]


def test_a_study_without_complete_runs_leaves_every_clause_undecided(tmp_path):
    study = {"width": [2, 4, 8], "tau": [0.1, 1], "seeds": 2}
    write_study(tmp_path, study, lambda settings: make_run(settings, [0.2, 0.8], "unfinished"))
    read_results(tmp_path).cells[0].path(0).write_text("not a run")
    for stale in ("key_sets.csv", "spread-2.png", "spread-mine.png"):
        (tmp_path / stale).touch()
    text = report(tmp_path)
    assert text.count("UNDECIDED") == 7 and "1 unreadable" in text
    rows = pd.read_csv(tmp_path / "multiplicities.csv")
    assert rows["mean"].isna().all() and rows.mean_so_far.notna().all()
    assert (rows.ci_low == 0).all() and (rows.ci_high == 1).all()
    assert [path.name for path in tmp_path.glob("*.png")] == ["spread-mine.png"]
    assert not (tmp_path / "key_sets.csv").exists()


def test_a_directory_without_runs_is_rejected(tmp_path):
    with pytest.raises(flowsim.InputError, match="holds no study"):
        report(tmp_path)
    write_study(tmp_path, {"width": 2}, lambda _: None)
    with pytest.raises(flowsim.InputError, match="sweep it first"):
        report(tmp_path)
    with pytest.raises(flowsim.InputError, match="delta must be"):
        report(tmp_path, delta=0.5)


def test_live_neurons_and_collapsed_runs_are_reported_separately(tmp_path):
    def make(settings):
        run = make_run(settings, [0.3, 0.7], "stationary")
        run.arrays["spectral_weights"] = np.full_like(run.spectral_weights, 0.3)
        run.arrays["decayed"] = np.arange(20) >= (5 if settings.seed else 0)
        return run

    write_study(tmp_path, {"width": 20, "weight_decay": 0.01, "seeds": 4}, make)
    text = report(tmp_path, figures=False)
    live = np.mean([(r.shares[-1, ~r.decayed] > 0.95).sum(axis=0) for r in read_runs(tmp_path)], 0)
    np.testing.assert_allclose(
        query_table(tmp_path, "multiplicities", "delta == 0.05").live, live / 20
    )
    assert f"({live[1] / 20:.3f} live)" in text and "1 collapsed" in text
    rows = pd.read_csv(tmp_path / "key_sets.csv")
    assert rows[["collapsed", "count"]].to_numpy().tolist() == [[False, 3], [True, 1]]


@pytest.mark.parametrize("worker_fails", [False, True])
def test_figures_do_not_depend_on_the_process_that_draws_them(tmp_path, monkeypatch, worker_fails):
    def read_figures(core_count):
        monkeypatch.setattr(conjecture_report, "count_cores", lambda: core_count)
        with matplotlib.rc_context({"axes.facecolor": "yellow"}):
            report(tmp_path, format="svg")
        figures = {path.name: path.read_bytes() for path in tmp_path.glob("*.svg")}
        for name in figures:
            (tmp_path / name).unlink()
        return figures

    def submit_and_wait(pool, function, *arguments):
        """Finish the task before the main process can cancel it."""
        future = submit(pool, *((int, "not a number") if worker_fails else (function, *arguments)))
        errors.append(future.exception())
        return future

    errors = []
    submit = LocalPool.submit
    monkeypatch.setattr(LocalPool, "submit", submit_and_wait)
    write_study(tmp_path, {"width": 4}, lambda settings: make_run(settings, [0.2, 0.5], "horizon"))
    expected = read_figures(1)
    assert "energy.svg" in expected and not errors
    assert read_figures(2) == expected
    assert {error is not None for error in errors} == {worker_fails}


def test_a_report_without_figures_does_not_import_matplotlib(tmp_path):
    write_study(tmp_path, {"width": 4}, lambda settings: make_run(settings, [0.2, 0.5], "horizon"))
    code = (
        "import sys, flowsim; flowsim.report(sys.argv[1], figures=False);"
        "sys.exit('matplotlib' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
