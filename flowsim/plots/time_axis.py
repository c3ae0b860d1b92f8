"""The time axis, whose data are log_time = ln(1 + t). `measures.timeline` defines its scale."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator, NullLocator

from flowsim.measures.timeline import Timeline
from flowsim.support.times import LN10

# log₁₀ t of the ticks on a compressed axis, in order of priority where labels would overlap.
_TICK_EXPONENTS = (
    12,
    100,
    1e20,
    1e100,
    0,
    4,
    2,
    -2,
    8,
    1e3,
    30,
    -4,
    -6,
    -9,
    1e5,
    1e10,
    1e40,
    6,
    20,
    50,
)


def time_axis(ax: Axes, end: Timeline | Any, label: str = "flow time $t$") -> Axes:
    """Give `ax` an x axis from t = 0 to `end`, with the axis label `label`, and return `ax`.

    `end` is a log_time, an array of them, or a `Timeline`. An existing time axis is only extended.
    """
    timeline = end if isinstance(end, Timeline) else Timeline.from_frames(end)
    if isinstance(locator := ax.xaxis.get_major_locator(), _TimeLocator):
        timeline |= locator.timeline
    ax.set_xscale("function", functions=(timeline.get_position, timeline.log_time))
    ax.set_xlim(0, timeline.end)
    ax.xaxis.set_major_locator(_TimeLocator(timeline))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(timeline, value)))
    # Labels of unequal height share a baseline. Later ticks copy the first.
    ax.tick_params(axis="x", pad=13)
    for tick in ax.xaxis.majorTicks:
        tick.label1.set_verticalalignment("baseline")
    ax.set_xlabel(label)
    return ax


class _TimeLocator(Locator):
    """Places as many ticks at round times as fit on the axis without overlapping labels."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline

    def __call__(self) -> Sequence[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        return select_ticks(self.timeline, low, high, max(axis.get_tick_space(), 2))


def select_ticks(timeline: Timeline, low: float, high: float, capacity: int) -> list[float]:
    """Return round values of log_time from `low` to `high` on `timeline`, whose labels fit.

    `capacity` is the length of the axis, in units of three times the font size.
    """
    if timeline.is_linear:
        linear_locator = MaxNLocator(min(capacity, 8), steps=[1, 2, 5, 10])
        times = np.array(linear_locator.tick_values(*np.expm1([low, high])))
        return np.log1p(times[times >= 0]).tolist()
    unit = (timeline.get_position(high) - timeline.get_position(low)) / capacity
    ticks: dict[float, tuple[float, float]] = {}
    for tick in _iterate_candidates(timeline, high, capacity):
        position = timeline.get_position(tick) / unit
        half_width = _estimate_half_width(_format_power(tick))
        is_clear = all(
            abs(position - other_position) >= half_width + other_half_width
            for other_position, other_half_width in ticks.values()
        )
        if is_clear and low <= tick <= high * (1 + 1e-9):
            ticks[tick] = position, half_width
    return sorted(ticks)


def format_tick(timeline: Timeline, log_time: float) -> str:
    """Format the label of the tick at `log_time` on `timeline`, as matplotlib's mathtext."""
    return _format_decimal(log_time) if timeline.is_linear else _format_power(log_time)


def _iterate_candidates(timeline: Timeline, high: float, capacity: int) -> Iterator[float]:
    yield 0.0
    exponents: Sequence[float] = _TICK_EXPONENTS
    if high < 20.1 * LN10:
        decades = high / LN10 - math.log10(timeline.unit)
        step = math.ceil(decades / min(0.9 * capacity, 10.1))
        exponents = [*range(step, 21, step), *range(0, -13, -step)]
    for exponent in exponents:
        yield float(np.logaddexp(0, exponent * LN10))


def _estimate_half_width(label: str) -> float:
    """Estimate half the width of a tick's `label`, in units of three times the font size."""
    exponent_length = sum(map(label.count, "0123456789-")) - 2 + ("e" in label)
    return 0.32 + 0.085 * exponent_length if label.startswith("$") else 0.15 + 0.1 * len(label)


def _format_decimal(log_time: float) -> str:
    return f"{math.expm1(min(log_time, 700)):.6g}"


def _format_power(log_time: float) -> str:
    """Format t as a power of ten. A huge exponent reads 1eN, since nested ones are illegible."""
    if log_time == 0 or 0.5 < log_time < 3:
        return _format_decimal(log_time)
    exponent = round(math.log10(math.expm1(log_time)) if log_time < 1 else log_time / LN10)
    if exponent <= 1000:
        return f"$10^{{{exponent}}}$"
    return rf"$10^{{\mathrm{{1e{math.log10(exponent):.3g}}}}}$"
