"""Figures of several runs, of shares, and of single neurons."""

import dataclasses

import numpy as np
import pytest
from analysis.synthetic import make_five_neuron_run
from matplotlib.colors import to_hex
from PIL import Image
from studies.synthetic import make_run, write_study

import flowsim
from flowsim import InputError, plots
from flowsim.cli import main
from flowsim.plots.style import figure, get_class_colours
from flowsim.studies.results import read_runs


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_study(
        directory, {"width": [40, 20], "seeds": 3}, lambda settings: make_run(settings, [0.2, 0.5])
    )
    return directory


def test_a_study_has_a_curve_for_each_width_with_the_range_of_its_seeds(study):
    fig = plots.plot(study)
    assert [text.get_text() for text in fig.legends[0].texts[:2]] == ["m = 20", "m = 40"]
    assert fig.axes[0].get_ylim() == fig.axes[1].get_ylim()
    for index, ax in enumerate(fig.axes):
        for width, line, band in zip((20, 40), ax.lines, ax.collections, strict=True):
            ends = [
                r.multiplicity()[-1, index] for r in read_runs(study) if len(r.growing) == width
            ]
            assert line.get_ydata()[-1] == pytest.approx(np.mean(ends))
            x, y = band.get_paths()[0].vertices.T
            assert set(y[x == x.max()]) == {min(ends), max(ends)}


def test_commitment_times_pool_over_seeds(study):
    bars = [patch.get_data() for patch in plots.plot(study, kind="times").axes[0].patches]
    pure = [run.shares[..., 1] >= 0.95 for run in read_runs(study) if run.settings.width == 20]
    expected = np.mean([is_pure[-1] & ~is_pure.all(axis=0) for is_pure in pure])
    assert (bars[1].values - bars[1].baseline).sum() == pytest.approx(expected)


def test_commands_accept_files_directories_and_other_formats(study, tmp_path):
    first, second = map(str, sorted(study.glob("runs/*/seed-0.h5")))
    assert main(["plot", first, second, "--kind", "norms", "--out", f"{tmp_path}/a.svg"]) == 0
    assert main(["plot", str(study), "--kind", "loss", "--out", f"{tmp_path}/b.svg"]) == 0
    write_study(tmp_path, {"width": 4}, lambda settings: make_run(settings, [0.2, 0.5], "horizon"))
    assert main(["report", str(tmp_path), "--format", "pdf"]) == 0
    assert (tmp_path / "commitment.pdf").read_bytes().startswith(b"%PDF")
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("kind", ["commitment", "purity", "norms", "loss", "spectrum", "times"])
def test_a_second_run_does_not_clip_the_first(kind):
    first = make_five_neuron_run(arrays={"norms": np.full((5, 5), 50.0)})
    short = {"shares": np.full((5, 5, 2), 0.5), "log_time": np.arange(5.0)}
    second = make_five_neuron_run(
        arrays=short | {"spectral_weights": np.zeros((5, 2))}, status="budget"
    )
    ax = plots.KINDS[kind](figure()[1], first)
    x = ax.get_xlim()
    (low, high) = ax.get_ylim()
    plots.KINDS[kind](ax, second)
    assert ax.get_xlim() == x and ax.get_ylim()[0] <= low and ax.get_ylim()[1] >= high


def test_the_heat_map_has_full_colour_exactly_for_pure_neurons():
    ends = plots.heatmap(figure()[1], make_five_neuron_run()).collections[0].get_array()[:, -1]
    full = [colour for colour in map(to_hex, ends) if colour in get_class_colours(2)]
    assert full == get_class_colours(2)


def test_the_simplex_has_the_shares_as_barycentric_coordinates(tmp_path):
    run = make_run(flowsim.Settings(group="C7", width=9), [0.3, 0.3, 0.3])
    ax = plots.shares(figure()[1], run, t=0)
    corners = ax.patches[0].get_xy()[:3]
    points = ax.collections[0].get_offsets()
    coordinates = np.linalg.solve(
        np.vstack([corners.T, np.ones(3)]), np.vstack([points.T, np.ones(9)])
    )
    np.testing.assert_allclose(coordinates.T, run.shares[0], atol=1e-12)
    plots.plot(run, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as animation:
        assert animation.n_frames == 40


def test_neuron_figure_shows_weights_and_shares_with_user_labels():
    run = flowsim.simulate("S3", width=3, until=1)
    names = [r"$\bad{$", "_b", *"cdef"]
    group = dataclasses.replace(run.group, name=names[0], elements=names)
    run.settings = run.settings.replace(group=group)
    fig = plots.plot(run, kind="neuron", neuron=1)
    fig.draw_without_rendering()
    assert [bar.get_height() for bar in fig.axes[2].patches] == run.final_weights[1, 1].tolist()
    squares = [[np.square(m.get_array()).sum() for m in ax.collections] for ax in fig.axes[1:6:2]]
    np.testing.assert_allclose(np.sum(squares, axis=0), run.shares[-1, 1])


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (0, {}, "no run"),
        (1, {"kind": "neuron", "neuron": 5}, "from 0 to 4"),
        (1, {"t": 3}, "no meaning"),
        (2, {"kind": "neuron"}, "one run"),
        (2, {"out": "a.gif"}, "one whole run"),
        (37, {"kind": "norms"}, "panels"),
    ],
)
def test_invalid_options_are_rejected(count, options, message):
    with pytest.raises(InputError, match=message):
        plots.plot([make_five_neuron_run()] * count, **options)


@pytest.mark.parametrize("kind", ["purity", "norms", "heatmap"])
def test_shared_time_axis_covers_the_longest_run(kind):
    runs = [
        make_five_neuron_run(),
        make_five_neuron_run(arrays={"log_time": np.arange(5.0)}, status="budget"),
    ]
    limits = {ax.get_xlim() for ax in plots.plot(runs, kind=kind).axes}
    assert limits == {(0, runs[0].log_time[-1])}
