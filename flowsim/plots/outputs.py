"""Figures of the network's outputs: loss, accuracy, margin and spectrum."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flowsim.network.run import Run
from flowsim.plots.labels import (
    accept_run_list,
    add_class_legend,
    add_legend,
    add_note,
    get_line_properties,
    label_axes,
)
from flowsim.plots.style import FOREGROUND, GREY, extend_y_limits, get_class_colours
from flowsim.support.options import DEFAULT_EPSILON

# The palette identifies classes and the line style runs, so these curves have separate colours.
_TRAIN_STYLE: dict[str, Any] = {"color": FOREGROUND, "linewidth": 1.7}
TEST_COLOUR = "#b2182b"
_TEST_STYLE = {"color": TEST_COLOUR, "linewidth": 1.4}
_MARGIN_STYLE = {"color": GREY, "linewidth": 2.2}
_MAX_LINEAR_VALUE = 60  # nats; larger values would flatten the early curve on a linear axis


@accept_run_list
def loss(ax: Axes, run: Run) -> Axes:
    """Draw on `ax` ln L and the margin of `run`, both in nats. Asymptotically ln L ≈ −margin."""
    curves = [
        ("log_loss", "ln of the training loss", _TRAIN_STYLE),
        ("test_log_loss", "ln of the test loss", _TEST_STYLE),
        ("margin", "margin", _MARGIN_STYLE),
    ]
    lines = _draw_variables(ax, run, curves)
    compress_y_axis(ax)
    return add_legend(label_axes(ax, run, "ln loss and margin"), lines)


@accept_run_list
def accuracy(ax: Axes, run: Run) -> Axes:
    """Draw on `ax` the training and test accuracy of `run`."""
    lines = _draw_variables(
        ax, run, [("accuracy", "training", _TRAIN_STYLE), ("test_accuracy", "test", _TEST_STYLE)]
    )
    chance = 1 / run.group.order
    lines.append(ax.axhline(chance, color=GREY, linewidth=0.9, linestyle=":", label="chance"))
    ax.set_ylim(-0.02, 1.02)
    return add_legend(label_axes(ax, run, "accuracy"), lines)


@accept_run_list
def margin(ax: Axes, run: Run) -> Axes:
    """Draw on `ax` the normalised margin of `run`, margin / ‖θ‖ᵖ. Negative values are cropped."""
    values = run.normalised_margin
    ax.plot(run.log_time, values, **_TRAIN_STYLE, **get_line_properties(ax, run))
    if np.isnan(values).all():
        add_note(ax, "the weights are zero, or the logits are not homogeneous in them")
    elif (y_max := np.nanmax(values)) > 0:
        extend_y_limits(ax, -0.1 * y_max, 1.1 * y_max)
    return add_legend(label_axes(ax, run, "normalised margin"), [])


@accept_run_list
def spectrum(ax: Axes, run: Run, epsilon: float = DEFAULT_EPSILON) -> Axes:
    """Draw on `ax` the spectral weight of each class of `run`, and the key threshold `epsilon`."""
    colours = get_class_colours(len(run.class_names))
    for weights, colour in zip(run.spectral_weights.T, colours, strict=True):
        line_width = 1.7 if len(colours) < 20 else 0.9
        ax.plot(
            run.log_time,
            weights,
            color=colour,
            linewidth=line_width,
            **get_line_properties(ax, run),
        )
    label = f"ε = {float(epsilon):g}"
    threshold = ax.axhline(
        float(epsilon), color=FOREGROUND, linewidth=0.9, linestyle="--", label=label
    )
    extend_y_limits(ax, 0, 1.08 * max(np.nanmax(run.spectral_weights, initial=0), float(epsilon)))
    return add_class_legend(label_axes(ax, run, "spectral weight $b$"), run, [threshold])


def _draw_variables(ax: Axes, run: Run, curves: list[tuple[str, str, dict]]) -> list:
    return [
        ax.plot(
            run.log_time,
            run.arrays[name],
            label=label,
            **properties,
            **get_line_properties(ax, run),
        )[0]
        for name, label, properties in curves
        if name in run.arrays
    ]


def compress_y_axis(ax: Axes) -> None:
    """Make the y axis of `ax` linear near 0 and doubly logarithmic beyond, for large values."""
    panels = ax.get_shared_y_axes().get_siblings(ax)
    values = np.concatenate(
        [np.ravel(line.get_ydata()) for panel in panels for line in panel.lines]
    )
    values = values[np.isfinite(values)]
    if not (ticks := select_compressed_ticks(values)):
        return
    ax.set_yscale(
        "function",
        functions=(compress_values, lambda y: 4 * np.sinh(np.sinh(np.clip(y, -7, 7)))),
    )
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.set_ylim(
        values.min() - 0.5 * abs(values.min()) - 1, values.max() + 0.5 * abs(values.max()) + 1
    )


def compress_values(values: Any) -> Any:
    """Return the positions of `values` on a compressed axis."""
    return np.arcsinh(np.arcsinh(values / 4))


def select_compressed_ticks(values: np.ndarray) -> dict[float, str]:
    """Return the labels by tick of a compressed axis, if the finite `values` need such an axis."""
    if (max_magnitude := np.abs(values).max(initial=0)) <= _MAX_LINEAR_VALUE:
        return {}
    powers = (1, 2, 3, 4) if max_magnitude < 1e5 else (1, 2, 4, 8, 16, 32, 64)
    ticks = {sign * 10.0**k: f"${'-' * (sign < 0)}10^{{{k}}}$" for k in powers for sign in (-1, 1)}
    return ticks | {-10: "−10", 0: "0", 10: "10"}
