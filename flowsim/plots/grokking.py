"""Figures of a transformer's run. Each kind draws on an Axes and returns it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from flowsim.grokking.curves import Curve
from flowsim.grokking.milestones import Metrics
from flowsim.grokking.run import SINGLE_FREQUENCY_THRESHOLD, GrokRun
from flowsim.grokking.weights import HIDDEN_MATRICES
from flowsim.plots.labels import add_legend, make_legend_entry, set_title
from flowsim.plots.style import (
    FOREGROUND,
    GREY,
    PALETTE_SIZE,
    escape_label,
    extend_y_limits,
    get_class_colours,
)
from flowsim.support.options import parse_purity_threshold, parse_setting


def draw_accuracy(ax: Axes, run: GrokRun) -> Axes:
    """Draw on `ax` the training and validation accuracy of `run`."""
    lines = _draw_splits(ax, run, "accuracy")
    ax.set_ylim(-0.02, 1.02)
    return _label_axes(ax, run, "accuracy", lines)


def draw_commitment(ax: Axes, run: GrokRun, delta: float | None = None) -> Axes:
    """Draw on `ax` the fraction of single-frequency neurons of `run`, stacked by frequency.

    A neuron counts if one class has more than 1 − `delta` of its energy, by default 0.85.
    """
    threshold = (
        SINGLE_FREQUENCY_THRESHOLD
        if delta is None
        else 1 - parse_setting("delta", delta, parse_purity_threshold)
    )
    fractions = run.single_frequency(threshold) / run.settings.neurons
    names, colours, layers = zip(*build_frequency_layers(run, fractions), strict=True)
    labels = list(map(escape_label, names))
    handles: list[Artist] = list(
        ax.stackplot(run.probe_step, layers, colors=colours, labels=labels)
    )
    if not layers[-1].any():
        handles.pop()
    committed = run.committed(threshold).mean(axis=1)
    handles += ax.plot(
        run.probe_step, committed, color=FOREGROUND, linewidth=1.4, label="committed"
    )
    extend_y_limits(ax, 0, min(1.02, 1.08 * fractions.sum(axis=1).max()) or 1)
    return _label_axes(ax, run, f"single-frequency fraction ({threshold:g})", handles)


def build_frequency_layers(
    run: GrokRun, fractions: np.ndarray
) -> list[tuple[str, str, np.ndarray]]:
    """Return the name, colour and values (probes,) of each layer of `fractions` (probes, classes).

    The largest classes at the end of `run` have a layer each, and the last layer has the others.
    """
    largest_classes = np.argsort(-fractions[-1], kind="stable")[:PALETTE_SIZE]
    named_classes = sorted(largest_classes[fractions[-1, largest_classes] > 0])
    colours = get_class_colours(len(named_classes))
    layers = [
        (run.class_names[index], colour, fractions[:, index])
        for index, colour in zip(named_classes, colours, strict=True)
    ]
    others = np.delete(fractions, named_classes, axis=1).sum(axis=1)
    return [*layers, ("other classes", GREY, others)]


def draw_ranks(ax: Axes, run: GrokRun) -> Axes:
    """Draw on `ax` the effective rank of each hidden matrix's update and gradient in `run`."""
    lines: list[Artist] = []
    for index, colour in enumerate(get_class_colours(len(HIDDEN_MATRICES))):
        properties: dict[str, Any] = {"color": colour, "marker": "o", "markersize": 2.5}
        lines += ax.plot(
            run.probe_step, run.update_rank[:, index], label=HIDDEN_MATRICES[index], **properties
        )
        ax.plot(run.probe_step, run.gradient_rank[:, index], "--", linewidth=1, **properties)
    extend_y_limits(ax, 0, 1.05 * np.nanmax([run.update_rank, run.gradient_rank], initial=1))
    lines += [make_legend_entry("update"), make_legend_entry("gradient", GREY, "--", linewidth=1)]
    return _label_axes(ax, run, "effective rank", lines)


def draw_loss(ax: Axes, run: GrokRun) -> Axes:
    """Draw on `ax` the training and validation cross-entropy of `run`."""
    ax.set_yscale("log")
    return _label_axes(ax, run, "loss", _draw_splits(ax, run, "loss"))


def draw_logged_accuracy(ax: Axes, curve: Curve) -> Axes:
    """Draw on `ax` the accuracies of `curve`, labelled with the column names of its log."""
    columns = curve.source["columns"]
    lines = list[Artist]()
    splits = {"train": curve.train_accuracy, "validation": curve.validation_accuracy}
    for (split, values), colour in zip(splits.items(), get_class_colours(2), strict=True):
        if values is not None:
            is_measured = ~np.isnan(values)
            label = escape_label(columns[split])
            lines += ax.plot(
                curve.steps[is_measured], values[is_measured], color=colour, label=label
            )
    ax.set(xlabel=escape_label(columns["step"]), ylabel="accuracy", ylim=(-0.02, 1.02))
    return _mark_milestones(ax, curve.metrics(), curve.name, lines)


CURVE_KINDS = {"accuracy": draw_logged_accuracy}
KINDS: dict[str, Callable[..., Axes]] = {  # the first is the default
    "accuracy": draw_accuracy,
    "commitment": draw_commitment,
    "ranks": draw_ranks,
    "loss": draw_loss,
}


def _draw_splits(ax: Axes, run: GrokRun, quantity: str) -> list[Artist]:
    splits = zip(("train", "validation"), get_class_colours(2), strict=True)
    return [
        ax.plot(run.step, run.arrays[f"{split}_{quantity}"], color=colour, label=split)[0]
        for split, colour in splits
    ]


def _label_axes(ax: Axes, run: GrokRun, quantity: str, handles: list[Artist]) -> Axes:
    # Panels share this axis, so keep the range that an earlier run has set.
    earlier_end = 1 if ax.get_autoscalex_on() else ax.get_xlim()[1]
    last_step = max(earlier_end, ax.dataLim.x1, run.last_step)
    ax.set(xlabel="step", ylabel=quantity, xlim=(0, last_step))
    return _mark_milestones(ax, run.metrics(), run.settings.caption(), handles)


def _mark_milestones(ax: Axes, metrics: Metrics, caption: str, handles: list[Artist]) -> Axes:
    for name, step, line_style in (("start", metrics.start, ":"), ("point", metrics.point, "--")):
        if step is not None:
            label = f"grokking {name}: {step:,}"
            handles.append(
                ax.axvline(step, color=FOREGROUND, linewidth=1, linestyle=line_style, label=label)
            )
    set_title(ax, caption + ("" if metrics.grokked else " (not grokked)"))
    return add_legend(ax, handles)
