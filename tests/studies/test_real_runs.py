"""Sweeps of the real simulators, against single runs."""

import numpy as np
import pandas as pd

import flowsim
from flowsim.studies.results import read_results


def test_each_run_equals_the_single_run_and_the_report_reads_them_all(tmp_path):
    cases = [
        {"width": 24, "until": 1e4},
        {"width": 2, "dynamics": "adam", "max_evaluations": 50},
        {"width": 20, "dynamics": "surrogate", "seeds": 1},
        {"width": 4, "max_evaluations": 20},
    ]
    outcome = flowsim.sweep({"group": "S3", "seeds": 2, "case": cases}, tmp_path, workers=1)
    assert outcome.statuses == {"horizon": 2, "budget": 4, "stationary": 1}
    cells = read_results(tmp_path).cells
    for cell, case in zip(cells[:2], cases, strict=False):
        single = flowsim.simulate("S3", seed=1, **case)
        swept = cell.load(1, weights=True)
        np.testing.assert_array_equal(swept.initial_weights, single.initial_weights)
        np.testing.assert_allclose(swept.final_weights, single.final_weights, rtol=0, atol=1e-8)

    flowsim.report(tmp_path, figures=False)
    counts = pd.read_csv(tmp_path / "statuses.csv")[["runs", "incomplete"]]
    assert counts.to_numpy().tolist() == [[2, 0], [2, 0], [1, 0], [0, 2]]
