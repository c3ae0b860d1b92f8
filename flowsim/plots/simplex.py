"""The neurons' shares as points, at one time or as an animation."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from flowsim.measures.commitment import find_pure_class
from flowsim.measures.timeline import interpolate_frames
from flowsim.network.run import Run
from flowsim.plots import style
from flowsim.plots.labels import get_timeline, set_title
from flowsim.plots.neurons import select_neurons
from flowsim.support.errors import InputError
from flowsim.support.options import DEFAULT_DELTA, parse_setting
from flowsim.support.outputs import write_output
from flowsim.support.times import format_time, parse_horizon, to_log_time

_MAX_POINTS = 1500
_MAX_CORNER_LABELS = 24
_FRAME_COUNT = 40
_FRAMES_PER_SECOND = 8
_DPI = 90


def shares(ax: Axes, run: Run, delta: float = DEFAULT_DELTA, t: float | str | None = None) -> Axes:
    """Draw on `ax` the shares of each neuron of `run` at time `t`, by default the end.

    A neuron lies at the mean of the classes' corners, weighted by its shares. For three classes
    that is the simplex. With fewer, y is the rank of the initial share. A `delta`-pure neuron has
    the colour of its class, and the area grows with the norm.
    """
    end_log_time = run.log_time[-1]
    log_time = (
        end_log_time
        if t is None
        else 0.0
        if t in (0, "0")
        else to_log_time(parse_setting("t", t, parse_horizon))
    )
    if log_time > end_log_time * (1 + 1e-9) and run.status not in ("limit", "stationary"):
        raise InputError(f"this run ends at t = {format_time(end_log_time)}, before t = {t}")
    _prepare_axes(ax, run, delta)(min(log_time, end_log_time))
    return ax


def write_animation(
    run: Run, out: str | os.PathLike[str], delta: float = DEFAULT_DELTA, overwrite: bool = False
) -> Figure:
    """Write `shares` of `run` at `delta` to the GIF file `out`, and return the last frame.

    Frames are evenly spaced on the time axis. An existing file is replaced only with `overwrite`.
    """
    figure, ax = style.figure(figsize=(5.6, 4.8))
    draw_frame = _prepare_axes(ax, run, delta)
    writer = PillowWriter(fps=_FRAMES_PER_SECOND)
    draw_frame(0)
    figure.draw_without_rendering()
    figure.set_layout_engine(None)  # a fixed layout is faster, and does not jitter
    # The writer needs a path, and `out` must be written atomically.
    with TemporaryDirectory() as directory:
        with writer.saving(figure, path := Path(directory, "shares.gif"), _DPI):
            for log_time in np.minimum(
                get_timeline(run).build_grid(_FRAME_COUNT), run.log_time[-1]
            ):
                draw_frame(log_time)
                writer.grab_frame()
        write_output(out, path.read_bytes(), overwrite)
    return figure


def _prepare_axes(ax: Axes, run: Run, delta: float) -> Callable[[float], None]:
    """Draw the corners, and return a function that draws the neurons at a log_time."""
    indices = select_neurons(run, _MAX_POINTS)
    class_count = len(run.class_names)
    share_history = run.shares[:, indices]
    norm_history = run.norms[:, indices]
    corners = _draw_corners(ax, run)
    y_offsets = np.argsort(np.argsort(share_history[0, :, -1])) / len(indices) * (class_count < 3)
    colours = to_rgba_array([*style.get_class_colours(class_count), style.GREY])
    points = ax.scatter([], [], linewidths=0, alpha=0.7, zorder=3)
    time_text = ax.text(0.01, 0.99, "", transform=ax.transAxes, va="top")
    set_title(ax, run.caption())
    frame_times = np.log1p(run.log_time)  # the same interpolation as for commitment times

    def draw_frame(log_time: float) -> None:
        current_shares, norms = (
            interpolate_frames(frame_times, values, np.log1p([log_time]))[0]
            for values in (share_history, norm_history)
        )
        points.set_offsets(current_shares @ corners + np.outer(y_offsets, [0, 1]))
        points.set(facecolor=colours[find_pure_class(current_shares, delta)])
        points.set_sizes(8 + 40 * np.square(np.nan_to_num(norms / (norms.max() or 1))))
        time_text.set_text(run.settings.training.format_time(log_time))

    return draw_frame


def _draw_corners(ax: Axes, run: Run) -> np.ndarray:
    """Draw and return the corners (classes, 2): a regular polygon, or the ends of the x axis."""
    names = [style.escape_label(name) for name in run.class_names]
    if len(names) < 3:
        ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.12), yticks=[], xlabel=f"share of {names[-1]}")
        ax.set_ylabel("neurons, in order of their initial share")
        return np.array([[0, 0], [1, 0]])[-len(names) :]
    angles = 2 * np.pi * np.arange(len(names)) / len(names)
    corners = np.column_stack([np.sin(angles), np.cos(angles)])
    ax.fill(*corners.T, facecolor="#f6f6f6", edgecolor=style.GREY, linewidth=0.8)
    for k in range(0, len(names), -(-len(names) // _MAX_CORNER_LABELS)):
        side = ("right", "center", "left")[1 + int(np.sign(corners[k, 0].round(1)))]
        ax.annotate(names[k], 1.11 * corners[k], ha=side, va="center", fontsize="small")
    ax.set(aspect=1, xlim=(-1.4, 1.4), ylim=(corners[:, 1].min() - 0.2, 1.35))
    ax.set_axis_off()
    return corners
