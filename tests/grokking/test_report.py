import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import flowsim
from flowsim.grokking import GrokRun, grok
from flowsim.reports.grokking.study_figure import draw_grokking_points
from flowsim.storage.writer import RunFile
from flowsim.studies.results import write_manifest
from flowsim.studies.study import parse_study

SMALL_STUDY = {"kind": "transformer", "modulus": 11, "max_evaluations": 4000}
SEED_FACTORS = [1.0, 1.1, 0.9]


def write_synthetic_study(directory, study, point, fit=lambda settings: 20):
    """Write a study whose runs grok at `point(settings)` and fit at `fit(settings)`.

    None means never. Validation accuracy rises evenly over the last quarter before the point.
    """
    parsed = parse_study(study)
    template = grok(modulus=11, embedding=8, until=1)
    cells = write_manifest(directory, parsed).cells
    for cell, (cell_settings, seeds) in zip(cells, parsed.cells.values(), strict=True):
        cell.directory.mkdir(parents=True)
        for settings in (cell_settings.replace(seed=seed) for seed in seeds):
            step = point(settings)
            steps = np.union1d(np.linspace(0, step or 4000, 41).round(), [fit(settings) or 0])
            rise = np.interp(steps / steps[-1], [0.75, 1], [0, 1 if step else 0.5])
            curve = dict.fromkeys(template.get_arrays_along("frame"), steps * 0) | {
                "step": steps.astype(int),
                "train_accuracy": 1.0 * (steps >= (fit(settings) or np.inf)),
                "validation_accuracy": rise,
            }
            changes = {
                "arrays": template.arrays | curve,
                "statistics": {"evaluations": step or 4000},
            }
            with RunFile(cell.path(settings.seed)) as file:
                file.save(dataclasses.replace(template, settings=settings, **changes))
    return cells


def test_known_effects_are_recovered_and_censored_runs_counted(tmp_path):
    def point(settings):
        if (settings.optimizer, settings.embedding, settings.batch_size, settings.seed) == (
            "adamw",
            8,
            10,
            2,
        ):
            return None
        steps = (
            2000
            * SEED_FACTORS[settings.seed]
            * (8 / settings.embedding)
            * (10 / settings.batch_size) ** 0.5
        )
        return round(steps / (4 if settings.optimizer == "muon" else 1))

    cases = [{"optimizer": "adamw", "learning_rate": 0.1, "weight_decay": 3}, {"optimizer": "muon"}]
    write_synthetic_study(
        tmp_path,
        SMALL_STUDY | {"embedding": [8, 32], "batch_size": [10, 40], "seeds": 3, "case": cases},
        point,
    )
    text = flowsim.report(tmp_path)
    assert text.startswith("24 runs, of which 1 are censored")
    findings = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in (tmp_path / "summary.md").read_text(encoding="utf-8").splitlines()
        if line.startswith(("| A larger", "| Muon"))
    ]
    verdicts = {comparison: verdict for _, comparison, _, _, verdict in findings}
    assert verdicts["muon, 32 / 8, in steps"] == "we agree"
    assert verdicts["muon, 40 / 10, in steps"] == "we differ"
    assert verdicts["muon, 40 / 10, in tokens"] == "we agree"
    assert verdicts["adamw, 40 / 10, in tokens"] == "undecided"
    assert findings[-1][1].startswith("muon (learning_rate 0.01, λ = 1) / adamw (learning_rate 0.1")
    assert pd.read_csv(tmp_path / "cells.csv").mlp_neurons.unique().tolist() == [32, 128]
    assert "| mlp_neurons |" in text and "batch_pairs" not in text
    assert findings[-1][3:] == ["0 / 1 of 12", "we differ"]

    cell = pd.read_csv(tmp_path / "cells.csv").iloc[0]
    logs = np.log([2000, 2200, 4000])
    expected = np.exp([logs.mean(), *stats.t.interval(0.95, 2, logs.mean(), stats.sem(logs))])
    assert (cell.runs, cell.censored) == (3, 1)
    np.testing.assert_allclose([cell.steps, cell.steps_ci_low], expected[:2])
    assert cell.steps_ci_high == np.inf
    ratios = pd.read_csv(tmp_path / "ratios.csv").query(
        "setting == 'batch_size' and optimizer == 'muon'"
    )
    np.testing.assert_allclose(ratios[["steps", "tokens"]], [[0.5, 2]], rtol=0.01)
    np.testing.assert_allclose(ratios.start_steps, 0.5, rtol=0.05)
    # The censored run has neither a start nor a duration.
    phases = [cell.fit_steps, cell.start_steps, cell.duration_steps]
    np.testing.assert_allclose(phases, [20, 0.75 * 2098, 0.25 * 2098], rtol=0.01)
    assert (cell.plateaus, cell.median_delay_factor) == (2, 105)
    assert (tmp_path / "grokking_points.png").exists()


def test_muon_claim_agrees_if_each_optimizer_wins_a_cell(tmp_path):
    study = SMALL_STUDY | {"optimizer": ["adamw", "muon"], "embedding": [8, 16], "seeds": 2}
    write_synthetic_study(
        tmp_path,
        study,
        lambda settings: (
            100 if (settings.optimizer == "muon") == (settings.embedding == 8) else 300
        ),
    )
    line = next(x for x in flowsim.report(tmp_path).splitlines() if x.startswith("| Muon"))
    assert "muon is clearly sooner in 1 and adamw in 1" in line
    assert "we agree" in line


def test_search_reports_the_fastest_settings_with_and_without_a_plateau(tmp_path):
    # By rate and decay: too soon after the fit, never fitted, censored once, and a plateau.
    points = {(0.1, 1): 60, (0.1, 2): 70, (0.2, 1): 100, (0.2, 2): 900}

    def point(settings):
        key = settings.learning_rate, settings.weight_decay
        return (
            None
            if settings.optimizer == "muon" or (key, settings.seed) == ((0.2, 1), 1)
            else points[key]
        )

    def fit(settings):
        return None if (settings.learning_rate, settings.weight_decay) == (0.1, 2) else 20

    grid = {"optimizer": ["adamw", "muon"], "learning_rate": [0.1, 0.2], "weight_decay": [1, 2]}
    write_synthetic_study(tmp_path, SMALL_STUDY | grid | {"seeds": 2}, point, fit)
    text = flowsim.report(tmp_path, figures=False)
    assert "9 are censored (did not grok), 4 never fit their training pairs, and 3 grok" in text
    assert "modulus 11" in text
    rows = [line.split("|")[1:6] for line in text.splitlines() if line.startswith("| soonest")]
    assert [[cell.strip() for cell in row] for row in rows] == [
        ["soonest", "4 of 4", "adamw", "0.1", "1.0"],
        ["soonest with a plateau", "1 of 4", "adamw", "0.2", "2.0"],
        ["soonest", "0 of 4", "muon", "-", "-"],
        ["soonest with a plateau", "0 of 4", "muon", "-", "-"],
    ]


def test_unfinished_runs_are_counted(tmp_path):
    study = SMALL_STUDY | {"optimizer": "muon", "rank_cap": [2, "full"]}
    cells = write_synthetic_study(
        tmp_path, study, lambda settings: 300 if settings.rank_cap == 2 else 100
    )
    assert "rank_cap 2 / full" in flowsim.report(tmp_path)
    cells[0].path(0).unlink()
    assert "1 more have not ended" in flowsim.report(tmp_path)
    cells[1].path(0).unlink()
    with pytest.raises(flowsim.InputError, match="sweep it first"):
        flowsim.report(tmp_path)


def test_a_sweep_gives_the_runs_of_grok(tmp_path):
    flowsim.sweep(SMALL_STUDY | {"embedding": 8, "until": 5}, tmp_path, workers=1, progress=False)
    (path,) = tmp_path.glob("runs/*/*.h5")
    run = flowsim.load(path)
    assert isinstance(run, GrokRun)
    assert np.array_equal(run.arrays["w_in"], grok(modulus=11, embedding=8, until=5).arrays["w_in"])
    assert "1 of 1" in flowsim.report(tmp_path)


def read_batch_finding(output_directory, unit="steps"):
    """Return the ratio and the verdict of the first finding on the batch size."""
    lines = flowsim.report(output_directory, figures=False).splitlines()
    line = next(text for text in lines if "larger batch" in text and f"in {unit}" in text)
    _, _, ratio, _, verdict = (cell.strip() for cell in line.split("|")[1:-1])
    return ratio, verdict


@pytest.mark.parametrize("setting", ["learning_rate", "weight_decay"])
def test_ratio_never_pairs_runs_that_differ_in_another_setting(tmp_path, setting):
    cases = [{"batch_size": 10, setting: 0.003}, {"batch_size": 40, setting: 0.01}]
    write_synthetic_study(
        tmp_path,
        SMALL_STUDY | {"seeds": 2, "case": cases},
        lambda settings: 10 * settings.batch_size,
    )
    assert read_batch_finding(tmp_path) == (f"none: the runs also differ in {setting}", "undecided")
    ratios = pd.read_csv(tmp_path / "ratios.csv")
    assert ratios.pairs.tolist() == [0] and ratios.steps.isna().all()


@pytest.mark.parametrize(
    ("small_batch_points", "large_batch_points", "expected"),
    [
        ([None], [None], ("unknown; below 1 on 0 and above on 0 of 1 seeds", "undecided")),
        ([1000] * 2, [None] * 2, ("≥ 4", "we agree")),
        ([None] * 2, [1000] * 2, ("≤ 0.25", "we differ")),
        ([None, 1000], [3000, 3000], ("≤ 1.5 [0, 1e+04]", "undecided")),
        (
            [None] + [100] * 6,
            [None] + [900] * 6,
            ("unknown; below 1 on 0 and above on 6 of 7 seeds", "we agree"),
        ),
    ],
)
def test_censored_runs_give_a_bound_or_no_ratio(
    tmp_path, small_batch_points, large_batch_points, expected
):
    points = {10: small_batch_points, 40: large_batch_points}
    study = SMALL_STUDY | {"batch_size": [10, 40], "seeds": len(small_batch_points)}
    write_synthetic_study(
        tmp_path, study, lambda settings: points[settings.batch_size][settings.seed]
    )
    assert read_batch_finding(tmp_path) == expected
    assert pd.read_csv(tmp_path / "ratios.csv").steps.isna().all() == ("unknown" in expected[0])


def test_figure_draws_a_censored_cell_as_a_bound_outside_the_line():
    runs = [
        {"optimizer": "muon", "embedding": embedding, "steps": steps, "grokked": steps < 4000}
        | {"start_steps": None, "fit_steps": 20}
        for embedding, steps in [(8, 100), (8, 400), (16, 1000), (16, 4000)]
    ]
    (ax,) = draw_grokking_points(runs, ["embedding"], {"muon": "muon"}).axes
    heights = {line.get_marker(): line.get_ydata() for line in ax.lines}
    np.testing.assert_allclose(heights["o"], [200, np.nan])
    np.testing.assert_allclose(heights["^"], [2000])
    assert len(ax.collections[0].get_segments()) == 1
