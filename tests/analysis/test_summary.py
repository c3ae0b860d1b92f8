"""The summary of a run and its table of neurons."""

import csv
import json
import math

import numpy as np
import pandas as pd
import pytest
from analysis.synthetic import make_five_neuron_run, make_synthetic_run, sample_random_walk_shares

from flowsim import InputError
from flowsim.analysis.export import export_neurons
from flowsim.support.tables import write_csv


def test_known_summary():
    summary = make_five_neuron_run().summary()
    assert summary["status"] == "limit"
    assert summary["multiplicity"] == {"sign": 0.2, "standard": 0.2}
    assert summary["multiplicity_bounds"] == {"sign": [0.2, 0.6], "standard": [0.0, 0.4]}
    assert summary["never_committed"] == 0.6
    assert (summary["dead_neurons"], summary["neurons_that_lost_purity"]) == (1, 2)
    assert (summary["growing_neurons"], summary["frozen_neurons"]) == (1, 4)
    assert summary["decayed_neurons"] is None
    assert summary["key_set"] == ["sign", "standard"]
    other = make_five_neuron_run().summary(delta=0.1, epsilon=0.2)
    assert (other["multiplicity"]["sign"], other["key_set"]) == (0.4, [])


def test_decayed_neurons_are_counted_separately():
    run = make_five_neuron_run(weight_decay=0.01, status="stationary")
    assert (run.summary()["decayed_neurons"], run.summary()["decayed_pure_neurons"]) == (2, 1)
    assert "2 decayed, among them 1 of the 2 pure" in run.describe()


@pytest.mark.parametrize(
    "settings",
    [{"weight_decay": 1}, {"activation": "relu"}, {"dynamics": "adam"}, {"dynamics": "surrogate"}],
)
def test_frozen_neurons_are_reported_only_for_the_quadratic_flow(settings):
    run = make_synthetic_run(np.ones((2, 1, 1)), [0, 1], "C2", "horizon", **settings)
    assert run.summary()["growing_neurons"] is None
    assert "frozen" not in run.describe()


def test_non_finite_values_become_json_null():
    non_finite = {"log_loss": np.full(5, math.nan), "margin": np.full(5, -math.inf)}
    non_finite["spectral_weights"] = np.full((5, 2), math.nan)
    run = make_five_neuron_run(status="failed", arrays=non_finite)
    summary = json.loads(json.dumps(run.summary(), allow_nan=False))
    assert summary["log_loss"] is summary["margin"] is summary["spectral_weights"]["sign"] is None
    assert "nan" not in run.describe()


def test_the_description_of_many_classes_is_truncated():
    shares = sample_random_walk_shares(np.random.default_rng(0), 60, 200, 56)
    run = make_synthetic_run(shares, np.arange(60), "C113")
    assert len(run.describe().splitlines()) < 35
    assert len(run.summary()["multiplicity"]) == 56


def test_export_has_a_row_for_each_neuron(tmp_path):
    table = pd.read_csv(export_neurons(make_five_neuron_run(), tmp_path / "neurons.csv"))
    assert table["class"].fillna("").tolist() == ["sign", "standard", "", "", ""]
    assert table["commitment_log_time"][1] == pytest.approx(math.expm1(30))
    assert table["growing"].tolist() == [False, False, False, True, False]
    assert table["share_sign"].tolist() == [1, 0, 0.94, 0.5, 0]
    assert table["leading_class"].isna().tolist() == [False] * 4 + [True]
    assert "decayed" not in table


def test_csv_keeps_numbers_and_escapes_formulas(tmp_path):
    texts = ["=1+1", " @x", "-a", "+b", 'a,"b"\nc', "τ"]
    numbers = np.array([-1 / 3, 1e-300, math.nan, 0.1, 2, -5])
    path = write_csv(tmp_path / "a.csv", {"=text": texts, "x": numbers})
    with path.open(newline="", encoding="utf-8") as file:
        cells, values = map(list, zip(*csv.reader(file), strict=True))
    assert cells == ["'=text", "'=1+1", "' @x", "'-a", "'+b", *texts[4:]]
    np.testing.assert_array_equal([float(value or "nan") for value in values[1:]], numbers)
    with pytest.raises(InputError, match="exists"):
        write_csv(path, {"x": [1]})


def test_median_commitment_time_excludes_neurons_that_are_pure_from_the_start():
    # Three neurons are always pure. The fourth starts pure, loses purity, and regains it.
    sign_shares = np.array([[1, 1, 1, 1], [1, 1, 1, 0.9], [1, 1, 1, 1]])
    run = make_synthetic_run(np.stack([sign_shares, 1 - sign_shares], axis=-1), [0, 2, 4])
    summary = run.summary()
    assert summary["pure_from_start"] == {"sign": 3, "standard": 0}
    assert summary["median_commitment_log_time"] == {
        "sign": pytest.approx(15**0.5 - 1),
        "standard": None,
    }
