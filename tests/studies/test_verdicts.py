"""The verdicts, on synthetic samples for which the truth of each clause is known."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from studies.synthetic import make_sample

import flowsim
from flowsim.reports.conjecture.run_statistics import DELTAS
from flowsim.reports.conjecture.samples import group_samples
from flowsim.reports.conjecture.summary import format_summary
from flowsim.reports.conjecture.tables import tabulate_extrapolation
from flowsim.reports.conjecture.verdicts import evaluate_clauses

SEEDS = {64: 64, 256: 64, 1024: 64, 4096: 64}
FEW_SEEDS = {64: 16, 256: 8, 1024: 4, 4096: 4}
RANK_FRACTIONS = np.array([0.2, 0.8])


def make_samples(fractions, seed=0, seeds=SEEDS, taus=(0.1, 1.0), **options):
    rng = np.random.default_rng(seed)
    return [
        make_sample(rng, fractions(width, tau, rng), count, width=width, tau=tau, **options)
        for tau in taus
        for width, count in seeds.items()
    ]


def get_measured_verdicts(samples):
    """Return the initials of the seven measured verdicts on the first family."""
    return "".join(
        c.findings[0].measured.verdict[0] if c.findings else "u" for c in evaluate_clauses(samples)
    )


def get_implied_verdicts(samples):
    return "".join(clause.verdict[0] for clause in evaluate_clauses(samples))


def compute_conjectured_fractions(width, tau, rng):
    return RANK_FRACTIONS * (1 - 0.5 * width**-0.5)


def draw_bimodal_fractions(width, tau, rng):
    return np.array([[0.1, 0.9], [0.5, 0.5]])[rng.integers(2, size=SEEDS[width])]


def make_model_samples(shift=0.0, **options):
    """Make samples that follow the wide model, except for `shift` in the standard class."""
    samples = make_samples(compute_conjectured_fractions, **options)
    rng = np.random.default_rng(1)
    for sample in samples:
        for index, delta in enumerate(DELTAS):
            probabilities = flowsim.predict("S3", sample.width, delta, tau=sample.settings.tau)
            probabilities = [*(probabilities.multiplicity - [0, shift]).clip(0), 0]
            pure = rng.multinomial(sample.width, probabilities, sample.run_count) / sample.width
            pure[:, -1] = 1 - pure[:, -1]
            sample.arrays["pure"][:, :, index] = pure[:, None]
    return samples


@pytest.mark.parametrize(
    ("fractions", "options", "expected"),
    [
        (compute_conjectured_fractions, {}, "hhhhhhh"),
        (lambda *_: 0.6 * RANK_FRACTIONS, {}, "hhfhhhh"),
        (lambda _, tau, __: RANK_FRACTIONS if tau < 1 else [0.4, 0.6], {}, "hhhfhhf"),
        (lambda *_: 0.8 * RANK_FRACTIONS, {"loose": 0.2}, "hhfhfhh"),
        (lambda *_: [0, 0.995], {}, "hhhhhuf"),
        (draw_bimodal_fractions, {}, "hfhuhhf"),
        (lambda *_: [0, 0], {}, "hufhhuu"),
        (compute_conjectured_fractions, {"taus": [0.1]}, "hhhuhhh"),
        (compute_conjectured_fractions, {"seeds": {4094: 16, 4095: 16, 4096: 16}}, "huhhhhh"),
        (compute_conjectured_fractions, {"seeds": {256: 1, 1024: 1, 4096: 1}}, "uuuuuuu"),
        (compute_conjectured_fractions, {"incomplete": 32}, "uuuuuhu"),
        (compute_conjectured_fractions, {"open_neurons": 400}, "uuuuuhu"),
        (compute_conjectured_fractions, {"until": 1e9}, "uuuuuuu"),
        (compute_conjectured_fractions, {"weight_decay": 0.01}, "uuuuuuu"),
    ],
)
def test_measured_verdicts_are_correct_and_an_unfollowed_model_implies_nothing(
    fractions, options, expected
):
    samples = make_samples(fractions, **options)
    assert get_measured_verdicts(samples) == expected
    assert get_implied_verdicts(samples)[1:] == "uuuuuu"


def test_a_model_that_is_followed_decides_the_limit():
    samples = make_model_samples()
    assert get_implied_verdicts(samples) == "sscscsc"
    rows = {
        row["class"]: row for row in tabulate_extrapolation(samples[:4]) if row["delta"] == 0.05
    }
    assert rows["standard"]["mean"] == flowsim.predict("S3", math.inf).multiplicity[1]
    assert rows["(none)"]["ci_low"] == pytest.approx(1 - 0.11283, abs=1e-5)
    assert rows["standard"]["misfit"] < 0.02 and rows["standard"]["widths"] == "256 1024 4096"


@pytest.mark.parametrize(
    ("options", "expected"), [({"shift": 0.06}, "no"), ({"seeds": {64: 64, 128: 64}}, "untested")]
)
def test_no_limit_is_given_without_widths_that_follow_the_model(options, expected):
    samples = make_model_samples(taus=[1.0], **options)
    assert get_implied_verdicts(samples)[1:] == "uuuuuu"
    rows = [row for row in tabulate_extrapolation(samples) if row["delta"] == 0.05]
    assert {(r["follows_model"], r["mean"], r["ci_high"]) for r in rows} == {(expected, None, None)}


def test_an_abelian_group_does_not_count():
    assert get_implied_verdicts(make_samples(lambda *_: [0.3, 0.3], group="C5")) == "uuuuuuu"


def test_a_true_clause_rarely_fails_and_a_false_one_rarely_holds():
    def compute_false_fractions(width, tau, rng):  # the sum is 0.94, and τ matters by 0.06
        return [0.01, 0.93 - 0.06 * (tau == 1)]

    true_verdicts = [
        get_measured_verdicts(
            make_samples(lambda *_: RANK_FRACTIONS, seed, FEW_SEEDS, (0.01, 0.1, 1))
        )
        for seed in range(30)
    ]
    assert sum("f" in verdicts for verdicts in true_verdicts) <= 2
    false_verdicts = [
        get_measured_verdicts(make_samples(compute_false_fractions, seed, FEW_SEEDS))
        for seed in range(30)
    ]
    for clause in (3, 4, 7):
        assert sum(verdicts[clause - 1] == "h" for verdicts in false_verdicts) <= 2


def test_the_printed_interval_is_the_one_that_decided():
    verdicts_reached = set()
    for seed, uncommitted in enumerate(np.linspace(0.002, 0.1, 24)):
        samples = make_samples(
            lambda *_, uncommitted=uncommitted: RANK_FRACTIONS * (1 - uncommitted),
            seed,
            {256: 4},
            (0.01, 0.1, 1),
        )
        verdict, evidence = evaluate_clauses(samples)[2].findings[0].measured
        low, high = map(float, re.search(r"([\d.e-]+) to ([\d.]+)", evidence).groups())
        verdicts_reached.add(verdict)
        assert {"fails": low >= 0.01, "holds": high <= 0.05}.get(
            verdict, low <= 0.01 and high >= 0.05
        )
    assert len(verdicts_reached) == 3


def test_series_are_sorted_by_group_and_then_by_numeric_settings():
    samples = [
        make_sample(np.random.default_rng(0), [0.1, 0.1], 2, group=group, tau=tau, width=8)
        for tau in (1.0, 0.01, 0.1)
        for group in ("S3", "C5")
    ]
    order = [
        (series[0].group_name, series[0].settings.tau) for series in group_samples(samples, "width")
    ]
    assert order == [(group, tau) for group in ("S3", "C5") for tau in (0.01, 0.1, 1.0)]


def test_one_width_decides_no_clause_at_infinite_width():
    assert get_implied_verdicts(make_model_samples(seeds={4096: 2})) == "uuuuuuu"


def test_concentration_is_supported_only_where_the_spread_is_measured_to_fall():
    assert get_implied_verdicts(make_model_samples(seeds={1024: 16, 4096: 16}))[1:3] == "uc"


@pytest.mark.parametrize(("pure_count", "expected"), [(1, "u"), (40, "h")])
def test_positivity_needs_a_lower_limit_that_the_sample_resolves(pure_count, expected):
    (sample,) = make_samples(lambda *_: [0, 0.5], seeds={1024: 4}, taus=[0.1])
    sign_counts = np.diff(np.arange(5) * pure_count // 4)
    sample.arrays["pure"][..., 0] = sign_counts[:, None, None] / 1024
    assert sample.estimate_mean(sample.get_multiplicities()).interval.low[0] > 0
    assert get_measured_verdicts([sample])[5] == expected


def test_sampled_runs_are_not_reported_as_zero_runs():
    sampled = make_samples(compute_conjectured_fractions, seeds={10**6: 8}, taus=[0.1], sample=1000)
    assert (
        evaluate_clauses(sampled)[0].findings[0].measured.evidence
        == "needs runs without `sample`; all 8 have it"
    )
    direct = make_samples(compute_conjectured_fractions, seeds={256: 4}, taus=[0.1])
    evidence = evaluate_clauses(direct + sampled)[0].findings[0].measured.evidence
    assert evidence.startswith("4 of 4 runs without `sample` reached it")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"output_scale": "1/m"}, "output_scale is 1/m, not 1"),
        ({"tau_out": 0.5}, "tau_out is 0.5, not unset"),
        ({"architecture": "bilinear"}, "architecture is bilinear, not additive"),
        (
            {"loss": "squared", "weight_decay": 0.5},
            "loss is squared, not cross_entropy and weight_decay is 0.5, not 0",
        ),
    ],
)
def test_summary_names_the_settings_that_are_outside_the_conjecture(settings, expected):
    sample = make_sample(
        np.random.default_rng(0), RANK_FRACTIONS, 0, incomplete=2, width=8, **settings
    )
    assert f"since in every run {expected}." in format_summary(
        Path(), [sample], evaluate_clauses([sample])
    )
