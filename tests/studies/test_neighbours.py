"""The tables on the neighbouring problems, for synthetic runs with known outcomes."""

import math
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies.synthetic import make_run, write_study

import flowsim
from flowsim.measures.key_orbits import (
    compute_frequencies,
    count_orbit_sizes,
    find_orbit_representative,
)
from flowsim.studies.statistics import compute_multinomial_p_value


@pytest.mark.parametrize("p", [7, 11, 13, 17])
def test_orbit_count_matches_burnsides_lemma(p):
    """The units up to sign are a cyclic group of order h, so the orbits are necklaces."""
    h = p // 2
    for size in range(h + 1):
        lengths = [h // math.gcd(shift, h) for shift in range(h)]
        fixed = sum(
            math.comb(h // length, size // length) for length in lengths if size % length == 0
        )
        sizes = count_orbit_sizes(p, size)
        assert (len(sizes), sum(sizes.values())) == (fixed // h, math.comb(h, size))


def test_orbits_do_not_depend_on_the_order_of_the_elements():
    relabel = np.random.default_rng(0).permutation(13)
    table = np.empty((13, 13), int)
    table[np.ix_(relabel, relabel)] = relabel[np.add.outer(np.arange(13), np.arange(13)) % 13]
    group = flowsim.group(table)
    expected = abs(np.fft.rfft(group.characters[:, relabel])).argmax(axis=1)
    for keys in map(list, combinations(range(6), 3)):
        assert find_orbit_representative(
            compute_frequencies(group)[keys], 13
        ) == find_orbit_representative(expected[keys], 13)
    assert all(compute_frequencies(flowsim.group(name)) is None for name in ("C2", "C9", "S3"))


@pytest.mark.parametrize("counts", [(3, 2, 4), (8, 0, 1), (0, 1, 5), (1, 0, 0)])
def test_the_multinomial_test_agrees_with_the_exact_distribution(counts):
    total = sum(counts)
    probabilities = np.array([0.4, 0.4, 0.2])
    tables = np.array([c for c in product(range(total + 1), repeat=3) if sum(c) == total])
    chi2 = stats.chisquare(np.vstack([tables, counts]), total * probabilities, axis=1).statistic
    exact = stats.multinomial.pmf(tables[chi2[:-1] > chi2[-1] - 1e-9], total, probabilities).sum()
    assert compute_multinomial_p_value(counts, probabilities) == pytest.approx(
        exact, abs=0.04 * exact**0.5 + 1e-4
    )


def write_and_read_table(directory, study, make, name):
    write_study(directory, study, make)
    text = flowsim.report(directory, figures=False)
    return pd.read_csv(directory / f"{name}.csv"), text


def test_key_sets_by_orbit_and_the_spectral_count_against_the_order(tmp_path):
    doubles = [(1, 2), (2, 4), (4, 3), (3, 5), (5, 1)]
    keys = [*doubles, *doubles, (2, 5), (1, 2, 3, 4, 5), (1, 3)]

    def make(settings):
        classes = len(settings.group.class_names)
        is_last = settings.seed == 12
        run = make_run(settings, [0.1] * classes, "budget" if is_last else "stationary")
        used = np.isin(np.arange(1, classes + 1), keys[settings.seed])
        run.arrays["spectral_weights"] = np.tile(0.3 * used, (12, 1))
        return run

    cases = [{"group": "C11", "seeds": 13}, {"group": "C7", "seeds": 2}]
    rows, text = write_and_read_table(
        tmp_path, {"width": 3, "weight_decay": 0.01, "case": cases}, make, "key_orbits"
    )
    assert rows[["size", "count", "uniform"]].to_numpy().tolist() == [
        [2, 10, 0.5],
        [2, 1, 0.5],
        [5, 1, 1],
    ]
    assert rows.orbit[:2].tolist() == ["{k=1, k=2}", "{k=1, k=3}"] and set(rows.incomplete) == {1}
    assert rows.p_value[0] == pytest.approx(stats.binomtest(10, 11).pvalue, abs=0.004)
    assert np.isnan(rows.p_value[2]) and "size 2  11 runs  p = 0.01" in text
    counts = pd.read_csv(tmp_path / "sparsity.csv")
    np.testing.assert_allclose(counts.over_order, [27 / 12 / 11, 1.5 / 7])
    assert (counts.ci_low < counts.over_order).all() and (counts.over_order < counts.ci_high).all()
    assert "2.25 of 5 classes" in text


def set_inactive(run, at_start, at_end):
    """Give `run` weights under which the masks `at_start` and `at_end` are its inactive neurons."""
    signs = 1.0 - 2 * np.array([at_start, at_end])[:, None, :, None]
    run.arrays["weights"] = signs * np.ones_like(run.weights)
    run.arrays["checkpoint_log_time"] = run.log_time[[0, -1]]
    return run


def test_outcomes_condition_on_an_active_start_and_bound_undecided_runs(tmp_path):
    """Seed 0 is never active, 1 and 2 die, 3 aligns, 4 to 6 memorise, and 7 is incomplete."""

    def make(settings):
        seed = settings.seed
        run = make_run(settings, [float(seed == 3), 0], "budget" if seed == 7 else "stationary")
        return set_inactive(run, [seed == 0], [seed <= 2])

    study = {"group": "C5", "width": 1, "activation": "relu", "seeds": 8}
    rows, text = write_and_read_table(tmp_path, study, make, "outcomes")
    rows = rows.query("delta == 0.05")
    assert rows.event.tolist() == ["dies", "aligns", "memorises"]
    for row, count in zip(rows.itertuples(), (2, 1, 3), strict=True):
        low, high = (stats.binomtest(count + k, 7).proportion_ci()[k] for k in (0, 1))
        assert (row.probability, row.ci_low, row.ci_high) == pytest.approx((count / 7, low, high))
    assert set(zip(rows.median_purity, rows.max_purity, strict=True)) == {(0.5, 1)}
    assert "1 of 7 runs undecided" in text


def test_relu_neurons_are_inactive_pure_or_mixed(tmp_path):
    """Of five neurons two end inactive, one is pure, one nearly so, and one mixed and decayed."""

    def make(settings):
        run = make_run(settings, [0.5, 0.5], "stationary")
        purity = [1, 0.5, 1, 0.945, 0.6]
        run.arrays["shares"] = np.tile(np.transpose([purity, np.subtract(1, purity)]), (12, 1, 1))
        run.arrays["share_error"] = np.full(5, 0.01)
        run.arrays["decayed"] = np.arange(5) == 4
        return set_inactive(run, np.arange(5) < 1, np.arange(5) < 2)

    study = {"width": 5, "activation": "relu", "weight_decay": 0.01, "seeds": 3}
    rows, text = write_and_read_table(tmp_path, study, make, "activity")
    rows = rows.query("delta == 0.05")
    np.testing.assert_allclose(rows["mean"], np.array([1, 2, 1, 2, 1]) / 5)
    assert rows.runs_with_one.tolist() == [
        3,
        3,
        3,
        3,
        0,
    ]  # the live one may be pure within its error
    assert "3 of 3 runs have a mixed one" in text
