"""Each chart draws one series on an Axes, and returns the entries of its legend."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from flowsim.plots.labels import make_legend_entry
from flowsim.plots.style import FOREGROUND, GREY, escape_label, get_class_colours
from flowsim.plots.time_axis import time_axis
from flowsim.reports.conjecture import tables
from flowsim.reports.conjecture.measured import compute_total_variance, select_with_spread
from flowsim.reports.conjecture.model import get_wide_model, has_model_curves
from flowsim.reports.conjecture.model_curves import draw_model_curves
from flowsim.reports.conjecture.plot_primitives import (
    draw_bands,
    draw_fractions,
    draw_levels,
    draw_points,
    get_class_style,
    set_width_axis,
)
from flowsim.reports.conjecture.run_statistics import BIN_COUNT
from flowsim.reports.conjecture.samples import (
    Sample,
    Series,
    find_surrogate,
    group_samples,
    predict_by_dimension,
)
from flowsim.studies.statistics import compute_fraction_interval, compute_spread_interval
from flowsim.wide.scope import MAX_GROWING_FRACTION, SMALL_GROWING_FRACTION

_MARKERS = "osD^v"
_MAX_KEY_SETS = len(_MARKERS)
_MAX_TICKS = 5
_MIN_FRACTION = 1e-4  # the lower limit of the logarithmic axes; smaller values are clipped to it


def draw_multiplicities(ax: Axes, series: Series, samples: Sequence[Sample]) -> list[Any]:
    """Draw on `ax` ν against the width of `series`, with any surrogate in `samples` as a level."""
    colours, entries = get_class_style(series[0])
    intervals = [sample.estimate_mean(sample.get_multiplicities()).interval for sample in series]
    x_values = draw_fractions(
        ax, series, intervals, colours, to_infinity=has_model_curves(series[0])
    )
    if has_model_curves(series[0]):
        entries += draw_model_curves(
            ax, series, lambda pure: pure[series[0].thresholds.delta_index, :-1], colours
        )
    if series[0].has_decay:
        ax.set_prop_cycle(color=colours)
        ax.plot(
            x_values, [sample.estimate_live().mean[:-1] for sample in series], "x--", ms=4, lw=1
        )
        entries.append(make_legend_entry("not decayed", GREY, "--", marker="x", ms=4, lw=1))
    reference_levels = _get_labelled_predictions(series[0])
    if not series[0].is_surrogate and (surrogate_sample := find_surrogate(series[0], samples)):
        reference_levels["surrogate"] = surrogate_sample.get_multiplicities()[:, 0].mean(axis=0)
    return entries + draw_levels(ax, reference_levels, colours)


def draw_uncommitted(ax: Axes, series: Series) -> list[Any]:
    """Draw on `ax` the uncommitted fraction against the width of `series`, for each δ."""
    deltas = series[0].thresholds.deltas
    colours = list(matplotlib.colormaps["magma"](np.linspace(0.08, 0.78, len(deltas))))
    intervals = [
        sample.estimate_mean(sample.get_uncommitted(slice(None))).interval for sample in series
    ]
    draw_fractions(ax, series, intervals, colours, to_infinity=has_model_curves(series[0]))
    entries = [
        make_legend_entry(f"δ = {d:g}", colour) for d, colour in zip(deltas, colours, strict=True)
    ]
    if has_model_curves(series[0]):
        entries += draw_model_curves(
            ax, series, lambda pure: 1 - pure[:, -1], colours, by_delta=True
        )
    return entries


def draw_spread(ax: Axes, series: Series) -> list[Any]:
    """Draw on `ax` the spread of ν over seeds against the width of `series`."""
    series = select_with_spread(series)
    x_values = set_width_axis(ax, series)
    intervals = [compute_spread_interval([compute_total_variance(s)], s.run_count) for s in series]
    draw_points(ax, x_values, intervals, [FOREGROUND])
    means = np.array([sample.get_multiplicities()[:, 0].mean(axis=0) for sample in series])
    binomial = np.sqrt((means * (1 - means)).sum(axis=1) / [sample.width for sample in series])
    binomial_line = ax.plot(
        x_values, binomial, "--", color=GREY, linewidth=1, label="independent neurons"
    )
    ax.set_yscale("log")
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_locator(NullLocator())
    return [make_legend_entry("√(Σ Var ν)", FOREGROUND, marker="o", markersize=3.2), *binomial_line]


def draw_energy(ax: Axes, series: Series) -> list[Any]:
    """Draw on `ax` each class's fraction of the energy against the width of `series`."""
    colours, entries = get_class_style(series[0])
    intervals = [tables.estimate_class_means(sample, "energy") for sample in series]
    draw_fractions(ax, series, intervals, colours)
    return entries + draw_levels(ax, _get_labelled_predictions(series[0]), colours)


def draw_growing(ax: Axes, series: Series) -> list[Any]:
    """Draw on `ax` the number of growing neurons against the width of `series`, by class."""
    colours, entries = get_class_style(series[0])
    intervals = [tables.estimate_class_means(sample, "growing") for sample in series]
    draw_points(ax, set_width_axis(ax, series), intervals, [*colours, GREY])
    max_count = max(1, *(interval.mean.max() for interval in intervals))
    ax.set_ylim(-0.04 * max_count, min(max(ax.get_ylim()[1], 1), 2 * max_count))
    return [*entries, make_legend_entry("not pure")]


def draw_commitment(ax: Axes, series: Series, classes: slice, widths: list[int]) -> list[Any]:
    """Draw on `ax` the fraction committed to `classes` over time, for each sample of `series`.

    `widths` determines the colours. The curve of a run that ends early is extended as a constant.
    """
    timeline = reduce(or_, (sample.timeline for sample in series))
    curves = []
    for sample in series:
        values = sample.arrays["curves"][:, 1, :, classes].sum(axis=-1)
        band = compute_fraction_interval(
            np.column_stack([values, values[:, -1]]), sample.neuron_count
        )
        curves.append((np.append(sample.curve_times, timeline.end), band))
    entries = draw_bands(ax, series, curves, widths)
    time_axis(ax, timeline, series[0].dynamics_class.time_label)
    return entries


def draw_initial_shares(ax: Axes, series: Series, classes: slice, widths: list[int]) -> list[Any]:
    """Draw on `ax` the probability of ending pure for `classes`, by initial share.

    Each sample of `series` has a curve, and `widths` determines the colours.
    """
    ax.set(xlim=(0, 100), xlabel="percentile of the initial share")
    x = (np.arange(BIN_COUNT) + 0.5) * 100 / BIN_COUNT
    curves = []
    for sample in series:
        values = sample.arrays["by_initial_share"][..., classes].mean(axis=-1)
        curves.append((x, compute_fraction_interval(values, sample.neuron_count / BIN_COUNT)))
    return draw_bands(ax, series, curves, widths)


def draw_surrogate(ax: Axes, series: Series) -> list[Any]:
    """Draw on `ax` ν at the greatest width of `series`, with the d² and d³ predictions."""
    sample = series[-1]
    names = series[-1].group.class_names
    mean, low, high = sample.estimate_mean(sample.get_multiplicities()).interval
    x_values = range(len(names))
    stride = -(-len(names) // _MAX_TICKS)
    ax.bar(x_values, mean, 0.7, color=get_class_style(sample)[0])
    ax.vlines(x_values, low, high, color=FOREGROUND, linewidth=1)
    labels = [escape_label(name) for name in names[::stride]]
    ax.set(xticks=x_values[::stride], xticklabels=labels, ylim=(0, 1.03))
    ax.grid(False, axis="x")
    predictions = _get_labelled_predictions(sample).items()
    entries: list[Any] = []
    for (name, values), marker, shift in zip(predictions, "oD", (-0.15, 0.15), strict=True):
        x = np.add(x_values, shift)
        entries += ax.plot(x, values, marker, c=FOREGROUND, mfc="white", ms=4.5, label=name)
    return entries


def draw_key_sets(ax: Axes, series: Series, samples: Sequence[Sample]) -> list[Any]:
    """Draw on `ax` the probability of the most common key sets against the width of `series`.

    They are chosen over all `samples` of the group, so that its panels share their colours.
    """
    group_peers = [sample for sample in samples if sample.group_name == series[0].group_name]
    counts = sum((tables.count_values(sample, "key_set") for sample in group_peers), Counter[Any]())
    common_sets = [keys for keys, _ in counts.most_common(_MAX_KEY_SETS)]
    colours = list(matplotlib.colormaps["cividis"](np.linspace(0, 0.88, len(common_sets))))
    intervals = []
    for sample in series:
        sample_counts = tables.count_values(sample, "key_set")
        by_set = [sample.estimate_probability(sample_counts[keys]) for keys in common_sets]
        intervals.append(np.transpose(by_set))
    draw_fractions(ax, series, intervals, colours, _MARKERS)
    full_set = "{" + ", ".join(series[0].group.class_names) + "}"
    aliases = {full_set: "all classes", "{}": "no class"}
    labels = [
        tables.format_key_set(aliases.get(keys, keys), collapsed) for keys, collapsed in common_sets
    ]
    entries = [
        make_legend_entry(label, colour, marker=marker, markersize=4)
        for label, colour, marker in zip(labels, colours, _MARKERS, strict=False)
    ]
    if hidden_count := len(counts) - len(common_sets):
        entries.append(make_legend_entry(f"{hidden_count} rarer sets not shown", symbol=""))
    return entries


def draw_model_fit(ax: Axes, samples: Series, is_logarithmic: bool) -> list[Any]:
    """Draw on `ax` each class's ν in `samples` against the model's, wherever the model applies.

    Both axes are logarithmic if `is_logarithmic` is set.
    """
    taus = sorted({sample.cell.settings["tau"] for sample in samples})
    colours = dict(zip(taus, get_class_colours(len(taus)), strict=True))
    max_fraction = _MIN_FRACTION
    for series in group_samples(samples, "width"):
        model = get_wide_model(series)
        delta_index = series[0].thresholds.delta_index
        for sample in series:
            if model.predict_growing(sample.width).sum() > MAX_GROWING_FRACTION * sample.width:
                continue
            # The mean does not depend on the seed count, and the verdicts have cached this one.
            predicted = model.predict(sample.width, sample.run_count).mean[delta_index, :-1]
            measured = sample.get_multiplicities()[:, 0].mean(axis=0)
            points_xy = np.maximum([predicted, measured], _MIN_FRACTION)
            max_fraction = max(max_fraction, points_xy.max())
            colour = colours[model.tau]
            face_colour = colour if sample in model.tested_samples else "none"
            marker = "D" if sample.is_sampled else "o"
            ax.plot(*points_xy, marker, color=colour, mfc=face_colour, ms=3, mew=0.5)
    ax.plot([_MIN_FRACTION, 1], [_MIN_FRACTION, 1], color=FOREGROUND, linewidth=0.7, zorder=1)
    scale = "log" if is_logarithmic else "linear"
    limits = (0.7 * _MIN_FRACTION, 1) if is_logarithmic else (-0.01, 1.05 * max_fraction)
    ax.set(xscale=scale, yscale=scale, xlim=limits, ylim=limits, xlabel="ν by the wide model")
    entries = [
        make_legend_entry(f"τ = {tau:g}", colour, "o", markersize=4)
        for tau, colour in colours.items()
    ]
    untested_label = f"over {SMALL_GROWING_FRACTION:.0%} of the neurons grow"
    entries.append(make_legend_entry(untested_label, GREY, "o", markersize=4, mfc="none"))
    if any(sample.is_sampled for sample in samples):
        entries.append(make_legend_entry("weighted neurons", GREY, "D", markersize=4))
    return entries


def _get_labelled_predictions(sample: Sample) -> dict[str, np.ndarray]:
    return dict(zip(("if ∝ d²", "if ∝ d³"), predict_by_dimension(sample).values(), strict=True))
