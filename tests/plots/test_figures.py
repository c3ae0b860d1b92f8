import matplotlib
import numpy as np
import pytest
from analysis.synthetic import make_five_neuron_run, make_synthetic_run, sample_random_walk_shares
from matplotlib.colors import to_hex, to_rgba_array

import flowsim
from flowsim import InputError, plots
from flowsim.plots.style import escape_label, figure, get_class_colours, save


def make_random_run(frames, width, group, **options):
    classes = len(flowsim.group(group).class_names)
    shares = sample_random_walk_shares(np.random.default_rng(0), frames, width, classes)
    return make_synthetic_run(shares, np.expm1(np.arange(frames)), group, **options)


def make_zero_run():
    zeros = {"norms": np.zeros((2, 3)), "spectral_weights": np.zeros((2, 2))}
    zeros["log_loss"] = np.full(2, np.nan)
    return make_synthetic_run(np.zeros((2, 3, 2)), [0, 5], status="failed", arrays=zeros)


RUNS = {
    "one frame, one neuron, one class": lambda: make_random_run(1, 1, "C2", status="unfinished"),
    "many classes and neurons": lambda: make_random_run(30, 450, "C25"),
    "all zero": make_zero_run,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", [kind for kind in plots.KINDS if kind not in ("wide", "neuron", "trajectory")]
)
@pytest.mark.parametrize("case", RUNS)
def test_every_kind_draws_every_run(case, kind):
    fig, ax = figure()
    assert plots.KINDS[kind](ax, RUNS[case]()) is ax
    fig.draw_without_rendering()


def test_commitment_curves_end_at_the_multiplicities_and_show_the_bounds():
    ax = plots.commitment(figure()[1], make_five_neuron_run(), delta=0.1)
    curves = {to_hex(line.get_color()): line.get_ydata() for line in ax.lines[:2]}
    assert [curves[colour][[0, -1]].tolist() for colour in get_class_colours(2)] == [
        [0.2, 0.4],
        [0.0, 0.2],
    ]
    bars = [list(line.get_ydata()) for line in ax.lines if len(line.get_ydata()) == 2]
    assert bars == [[0.4, 0.6], [0.2, 0.4], [0.6, 0.8]]
    assert len(plots.commitment(figure()[1], make_five_neuron_run(status="budget")).lines) == 3


def test_histogram_counts_each_commitment_once():
    run = make_random_run(20, 100, "S4")
    pure = run.shares >= 0.95
    stairs = [patch.get_data() for patch in plots.times(figure()[1], run).patches]
    counts = [(stair.values - stair.baseline).sum() for stair in stairs]
    assert counts == (pure[-1] & ~pure.all(axis=0)).sum(axis=0).tolist()


def test_a_sample_of_neurons_keeps_the_largest():
    run = make_random_run(3, 5000, "S3")
    run.arrays["norms"] = run.norms.copy()
    run.norms[-1, 1234] = 1e6
    curves = plots.norms(figure()[1], run).collections[0].get_segments()
    assert (len(curves), max(curve[-1, 1] for curve in curves)) == (400, 1e6)


@pytest.mark.parametrize(
    ("name", "magic"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml")]
)
def test_saving_keeps_rcparams_and_refuses_to_overwrite(name, magic, tmp_path):
    before = dict(matplotlib.rcParams.copy())
    plots.plot(make_five_neuron_run(), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(magic)
    assert dict(matplotlib.rcParams.copy()) == before
    with pytest.raises(InputError, match="exists"):
        plots.plot(make_five_neuron_run(), tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "pie"}, "one of commitment"), ({"delta": 0.7}, "delta"), ({"out": "a.jpg"}, "png")],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        plots.plot(make_five_neuron_run(), **options)


def test_user_text_is_not_parsed_as_a_formula(tmp_path):
    fig, ax = figure()
    ax.plot([0, 1], label=escape_label(r"_a$\nonsense{$.csv"))
    assert len(ax.legend().get_texts()) == 1
    save(fig, tmp_path / "a.svg")


@pytest.mark.parametrize("count", [1, 6, 10, 11, 56])
def test_each_class_has_its_own_colour(count):
    assert len(set(get_class_colours(count))) == count
    steps = np.diff(to_rgba_array(get_class_colours(count)), axis=0)
    assert (np.linalg.norm(steps, axis=1) > 0.2).all()


def test_zero_norms_do_not_extend_the_log_axis():
    norms = np.tile([0, 1, 2, 5, 10.0], (5, 1))
    low, high = plots.norms(figure()[1], make_five_neuron_run(arrays={"norms": norms})).get_ylim()
    assert 0.1 < low < 1 and 10 < high < 100


def test_commitment_figure_has_separate_curves_for_live_neurons():
    run = make_five_neuron_run(weight_decay=0.01, status="stationary")
    ax = plots.commitment(figure()[1], run)
    ends = [line.get_ydata()[-1] for line in ax.lines if line.get_linestyle() == ":"]
    assert ends == run.multiplicity(live=True)[-1].tolist() == [0, 0.2]
