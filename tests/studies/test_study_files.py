"""Reading study files."""

import itertools

import numpy as np
import pytest

import flowsim
from flowsim.studies.study import parse_study


def parse_text(tmp_path, text):
    (tmp_path / "study.toml").write_text(text)
    return parse_study(tmp_path / "study.toml")


def list_runs(study, *names):
    return sorted(
        (*(settings.to_dict()[name] for name in names), seed)
        for settings, seeds in study.cells.values()
        for seed in seeds
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_grid_is_the_product_of_its_axes_in_any_order(seed):
    random = np.random.default_rng(seed)
    choices = {"width": [1, 8, 99], "tau": [0.01, 0.1, 1.0], "group": ["S3", "Q8", "C5"]}
    axes = {name: random.choice(values, 3) for name, values in choices.items()}  # with repeats
    study = parse_study(axes | {"seeds": 3})
    expected = set(itertools.product(*(values.tolist() for values in axes.values()), range(3)))
    assert list_runs(study, *axes) == sorted(expected)
    shuffled = {name: axes[name][::-1].tolist() for name in reversed(axes)}
    assert set(parse_study(shuffled).cells) == set(study.cells)


def test_cases_override_the_top_level(tmp_path):
    text = """
        tau = [0.5, 1]
        width = 4
        seeds = 2
        [[case]]
        [[case]]
        tau = 1
        seeds = [1, 7]
        [[case]]
        dynamics = "surrogate"
        tau = "default"
        seed = 5
    """
    flow = [("flow", *run) for run in [(0.5, 0), (0.5, 1), (1, 0), (1, 1), (1, 7)]]
    assert list_runs(parse_text(tmp_path, text), "dynamics", "tau") == [
        *flow,
        ("surrogate", 0.1, 5),
    ]


def test_a_horizon_beyond_floats_is_not_the_limit(tmp_path):
    study = parse_text(tmp_path, "until = [1e5000, 1_000, inf]")
    assert list_runs(study, "until") == [("1000", 0), ("1e5000", 0), ("limit", 0)]


def test_a_group_is_its_table_and_paths_are_relative_to_the_study(tmp_path):
    for directory, name in [("a", "C4"), ("b", "C2xC2"), ("c", "C4")]:
        (tmp_path / directory).mkdir()
        np.savetxt(tmp_path / directory / "g.csv", flowsim.group(name).table, "%d", ",")
    study = parse_text(tmp_path, 'group = ["a/g.csv", "b/g.csv", "c/g.csv", "C4"]')
    assert list(study.cells) == list(parse_study({"group": ["C4", "C2xC2"]}).cells)
    assert len(set(list_runs(study, "group"))) == 2
    table = flowsim.group("C4").table
    for spec in (table, table.tolist(), [table]):
        assert list(parse_study({"group": spec}).cells) == list(study.cells)[:1]


def test_transformers_have_their_own_settings():
    study = parse_study({"kind": "transformer", "optimizer": ["adamw", "muon"]})
    assert list_runs(study, "optimizer") == [("adamw", 0), ("muon", 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("widht = 3", "did you mean 'width'"),
        ("[[case]]\ntua = 3", "did you mean 'tau'"),
        ("[[cases]]\ntau = 3", "did you mean 'case'"),
        ("[case]\ntau = 3", r"head each with \[\[case\]\]"),
        ("[study]\ntau = 3", "unknown setting 'study'"),
        ("group = S3", "not TOML.*line 1"),
        ("width = []", "width must list"),
        ("width = [8, true]", "width must be"),
        ("width = [[8]]", "width must be"),
        ("tau = nan", "tau must be"),
        ('seeds = "9-0"', "seeds must be"),
        ("seeds = 0", "seeds must be"),
        ("seeds = [-1]", "each seed must be"),
        ("seeds = 2\nseed = 1", "both given"),
        ("seeds = 1e15", "over 1,000,000 runs"),
        ("kind = 'cnn'", "kind must be"),
        ("group = 'nowhere.csv'", "cannot read table file"),
        ("group = []", "group must list"),
        ("max_evaluations = [10, 20]", "two values of max_evaluations"),
        ("dynamics = ['flow', 'surrogate']\ntau = 1", 'tau has no meaning.*"default"'),
    ],
)
def test_an_invalid_study_gives_a_one_line_error_with_the_cause(tmp_path, text, message):
    with pytest.raises(flowsim.InputError, match=message) as error:
        parse_text(tmp_path, text)
    assert "study.toml" in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "seeds"), [("0-2", [0, 1, 2]), ("7, 3–4", [3, 4, 7]), ("2", [0, 1])]
)
def test_seeds_as_on_the_command_line(text, seeds):
    assert [actual for _, actual in parse_study({"seeds": text}).cells.values()] == [seeds]
