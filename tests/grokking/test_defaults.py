"""The current defaults, the shipped studies, and sweeps that began under earlier defaults."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import flowsim
from flowsim.grokking import GrokSettings
from flowsim.runs.identity import compute_identity
from flowsim.studies.results import parse_study_for_directory, read_results, write_manifest
from flowsim.studies.study import parse_study

DATA = Path(__file__).parents[2] / "data" / "grokking"
# Commit 9840566 swept this study for 2 of its 4 steps. Never regenerate this fixture.
RELEASED = Path(__file__).parents[1] / "data" / "released" / "transformer-defaults"
STUDY = {"kind": "transformer", "embedding": 2, "heads": 1, "batch_size": [64, 512], "until": 4}


def read_shipped_cells(name):
    return parse_study(DATA / f"{name}.toml").cells


def list_moduli_and_rates(study):
    return [(settings.modulus, settings.learning_rate) for settings, _ in study.cells.values()]


def test_defaults_study_uses_the_current_defaults():
    expected = [compute_identity(GrokSettings(optimizer=name)) for name in ("adamw", "muon")]
    assert list(read_shipped_cells("defaults")) == expected


@pytest.mark.parametrize("name", ["defaults", "tuning", "study", "nanda"])
def test_a_shipped_table_has_the_runs_of_its_study(name):
    with (DATA / f"{name}.csv").open() as file:
        rows = [
            (row["optimizer"], float(row["learning_rate"]), float(row["weight_decay"]), row["seed"])
            for row in csv.DictReader(file)
        ]
    assert sorted(rows) == sorted(
        (settings.optimizer, settings.learning_rate, settings.weight_decay, str(seed))
        for settings, seeds in read_shipped_cells(name).values()
        for seed in seeds
    )


def test_tuning_uses_one_grid_for_both_optimizers_and_held_out_seeds():
    grids = {"adamw": set(), "muon": set()}
    for settings, seeds in read_shipped_cells("tuning").values():
        grids[settings.optimizer] |= {
            (settings.learning_rate, settings.weight_decay, seed) for seed in seeds
        }
    assert grids["adamw"] == grids["muon"]
    for settings, seeds in read_shipped_cells("study").values():
        tuned = {
            row[2]
            for row in grids["muon"]
            if row[:2] == (settings.learning_rate, settings.weight_decay)
        }
        assert tuned and tuned.isdisjoint(seeds)


def test_a_released_file_resumes_under_its_own_defaults():
    path = read_results(RELEASED).cells[1].path(0)
    run = flowsim.resume(flowsim.load(path))
    assert (run.settings.modulus, run.settings.learning_rate, run.last_step) == (97, 0.01, 4)
    assert compute_identity(run.settings) == path.parent.name


def test_a_released_sweep_resumes_under_its_own_defaults(tmp_path):
    directory = shutil.copytree(RELEASED, tmp_path / "old")
    files = sorted(directory.glob("runs/*/*"))
    assert flowsim.estimate_sweep(STUDY, directory).seconds == 0
    outcome = flowsim.sweep(STUDY, directory, 1, progress=False)
    assert (outcome.resumed, outcome.statuses) == (2, {"horizon": 2})
    assert "modulus = 97, learning_rate = 0.01" in outcome.describe()
    assert sorted(directory.glob("runs/*/*")) == files
    assert "modulus 97" in flowsim.report(directory, figures=False)
    # This release has rewritten the manifest, and added runs still get the earlier defaults.
    assert list_moduli_and_rates(
        parse_study_for_directory(STUDY | {"embedding": 4}, directory)
    ) == [
        (97, 0.003),
        (97, 0.01),
    ]


def test_a_new_directory_has_the_current_defaults_at_every_sweep(tmp_path):
    for _ in range(2):
        study = parse_study_for_directory(STUDY, tmp_path)
        assert (
            list_moduli_and_rates(study) == [(41, 0.003), (41, 0.003)] and not study.former_defaults
        )
        write_manifest(tmp_path, study)


@pytest.mark.parametrize(("optimizer", "expected"), [("adamw", 0.003), ("muon", 0.01)])
def test_default_rate_is_independent_of_the_batch_and_the_task(optimizer, expected):
    grid = {"batch_size": [64, 512, "full"], "modulus": [31, 97], "train_fraction": [0.1, 0.5]}
    study = parse_study({"kind": "transformer", "optimizer": optimizer} | grid)
    assert {rate for _, rate in list_moduli_and_rates(study)} == {expected}


def test_directory_with_version_2_defaults_keeps_its_run_identities(tmp_path):
    # As commit c5b1e08 computes them.
    expected_keys = ["cd3ad4377e5d6224", "1047d58551099c6b", "07a9de83b1a6fb41", "1a093b182bc8fbcd"]
    manifest = {"format": "flowsim study 1", "kind": "transformer", "first_defaults": False}
    (tmp_path / "study.json").write_text(json.dumps(manifest | {"cells": []}))
    for _ in range(2):
        study = parse_study_for_directory(STUDY | {"optimizer": ["adamw", "muon"]}, tmp_path)
        assert list_moduli_and_rates(study) == [(41, 0.003), (41, 0.003), (41, 0.003), (41, 0.01)]
        assert list(study.cells) == expected_keys
        write_manifest(tmp_path, study)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"modulus": 59, "learning_rate": 0.1}, (59, 0.1)),
        ({"modulus": 31}, (31, 0.003)),  # the batch is all 465 pairs
        ({"modulus": "default", "optimizer": "muon"}, (97, 0.01)),
        ({"architecture": "nanda"}, (97, 0.001)),
        ({"group": "C40"}, (None, 0.01)),
    ],
)
def test_earlier_defaults_apply_only_to_omitted_settings(settings, expected):
    assert list_moduli_and_rates(
        parse_study_for_directory({"kind": "transformer"} | settings, RELEASED)
    ) == [expected]
