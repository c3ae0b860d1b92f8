import itertools
import math

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from flowsim.measures.timeline import Timeline
from flowsim.plots.style import figure
from flowsim.plots.time_axis import time_axis

LN10 = math.log(10)
ENDS = [0, 1e-9, 0.5, 6, 10, 12 * LN10, 50, 100 * LN10, 1e4, 1e12, 1e20 * LN10, 1e100 * LN10]


@pytest.mark.parametrize(("inches", "unit"), [(3.2, 1), (7, 1), (4, 1e-4)])
@pytest.mark.parametrize("end", ENDS)
def test_axis_has_at_least_three_labels_without_overlap(end, inches, unit):
    fig, ax = figure(figsize=(inches, 1.5))
    renderer = FigureCanvasAgg(fig).get_renderer()
    time_axis(ax, Timeline(end or 0.7, unit)).set_yticks([])
    fig.draw(renderer)
    labels = ax.get_xticklabels()
    boxes = [label.get_window_extent(renderer) for label in labels]
    assert len({label.get_text() for label in labels}) == len(labels) >= 3
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


def test_labels_match_their_tick_positions():
    ax = time_axis(figure()[1], 1e20 * LN10)
    positions = {label.get_text(): label.get_position()[0] for label in ax.get_xticklabels()}
    assert positions["0"] == 0
    assert positions["$10^{4}$"] == pytest.approx(math.log(10_001))
    assert positions["$10^{100}$"] == pytest.approx(math.log(1e100))
    assert positions[r"$10^{\mathrm{1e20}}$"] == pytest.approx(1e20 * LN10)


@pytest.mark.parametrize("end", ENDS[5:])
def test_first_twelve_decades_cover_30_percent_of_the_axis(end):
    to_position = Timeline(end).get_position
    assert (to_position(12 * LN10) - to_position(math.log(2))) / to_position(end) > 0.3


@pytest.mark.parametrize("end", ENDS[1:])
@pytest.mark.parametrize("unit", [1, 1e-3])
def test_timeline_grid_is_uniform_in_axes_coordinates(end, unit):
    ax = time_axis(figure()[1], Timeline(end, unit))
    points = np.column_stack([Timeline(end, unit).build_grid(11), np.zeros(11)])
    positions = (ax.transData - ax.transAxes).transform(points)[:, 0]
    np.testing.assert_allclose(positions, np.linspace(0, 1, 11), atol=1e-9)


def test_early_loss_decrease_lowers_the_time_unit():
    times = np.array([0, 0.004, 0.1, 1, 1e30])
    timeline = Timeline.from_frames(np.log1p(times), np.array([3, 2.8, 1, -2, -70])) | Timeline(
        1e30
    )
    assert (
        timeline.unit == 1e-3
        and timeline.get_position(math.log(2)) / timeline.get_position(timeline.end) > 0.2
    )
