"""Many runs in one figure: a curve for each choice of settings, with a band over its seeds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from flowsim.analysis.history import History, build_common_grid, merge_timelines
from flowsim.plots import style
from flowsim.plots.commitments import draw_histogram
from flowsim.plots.labels import (
    LINE_STYLES,
    choose_legend_layout,
    make_class_entries,
    make_legend_entry,
    set_title,
)
from flowsim.plots.outputs import compress_y_axis
from flowsim.plots.time_axis import time_axis
from flowsim.runs.identity import RESOURCE_SETTINGS
from flowsim.studies.results import find_varying_settings, format_label
from flowsim.support.errors import InputError

# For each kind: the y label, and the panel title of each variable.
OVERLAY_KINDS = {
    "commitment": ("fraction pure (δ = {delta:g})", {"multiplicity": "any class"}),
    "spectrum": ("spectral weight $b$", {"spectral_weights": "all classes, √(Σ b²)"}),
    "margin": ("normalised margin", {"normalised_margin": ""}),
    "accuracy": (
        "accuracy",
        {
            "accuracy": "training",
            "test_accuracy": "test",
            "train_accuracy": "training",
            "validation_accuracy": "validation",
        },
    ),
    "loss": (
        "ln loss",
        {
            "log_loss": "training",
            "test_log_loss": "test",
            "train_loss": "training",
            "validation_loss": "validation",
        },
    ),
}
MAX_PANELS = 36
MAX_CLASS_PANELS = 8
_CURVE_POINTS = 400
_IGNORED_SETTINGS = (*RESOURCE_SETTINGS, "save_at", "observe")  # settings that change no curve
_BAND_STYLE: dict[str, Any] = {"alpha": 0.16, "linewidth": 0}


class SeedSet(NamedTuple):
    """Runs that differ only in their seed."""

    settings: dict[str, Any]
    histories: list[History]


class _Panel(NamedTuple):
    title: str
    seed_sets: list[SeedSet]
    variable: str
    column: int | None  # the class index; None for all classes together


def group_by_settings(histories: Iterable[History]) -> list[SeedSet]:
    """Group `histories` that differ only in their seed.

    Runs that also share their seed, such as a run and its edited copy, are numbered.
    """
    by_settings: dict[str, SeedSet] = {}
    occurrences: Counter[str] = Counter()
    for history in histories:
        settings = {
            name: value
            for name, value in history.settings.to_dict().items()
            if name not in _IGNORED_SETTINGS
        }
        occurrences[key := repr((settings, history.class_names))] += 1
        settings |= {"seed": None, "run": occurrences[key]}
        key = repr((settings, history.class_names))
        by_settings.setdefault(key, SeedSet(settings, [])).histories.append(history)
    return sorted(by_settings.values(), key=_get_sort_key)


def _get_sort_key(seed_set: SeedSet) -> list[float]:
    """Sort by the numeric settings. Other settings keep their order."""
    return [value if isinstance(value, int | float) else 0 for value in seed_set.settings.values()]


def create_panel_grid(panel_count: int, **options: Any) -> tuple[Figure, list[Axes]]:
    """Create a figure of `panel_count` Axes, up to three in a row.

    `options` are the `height` of a row in inches, and the keywords of `Figure.subplots`.
    """
    if panel_count > MAX_PANELS:
        raise InputError(
            f"this figure would have over {MAX_PANELS} panels; give fewer runs, or use report"
        )
    columns = 2 if panel_count == 4 else min(panel_count, 3)
    rows = -(-panel_count // columns)
    size = max(7, 0.6 + 4.2 * columns), 1.2 + options.pop("height", 2.8) * rows
    figure, grid = style.figure(rows, columns, figsize=size, squeeze=False, **options)
    for ax in grid.flat[panel_count:]:
        ax.remove()
    return figure, list(grid.flat[:panel_count])


def draw_curves(seed_sets: Sequence[SeedSet], kind: str, delta: float) -> Figure:
    """Draw the figure `kind` of `seed_sets` at `delta`, with shared axes.

    There is a panel for each group and class, or for each data split.
    """
    quantity, variables = OVERLAY_KINDS[kind]
    histories = [history for seed_set in seed_sets for history in seed_set.histories]
    panels = _list_panels(seed_sets, variables)
    grid = build_common_grid(histories, _CURVE_POINTS)
    figure, axes = create_panel_grid(len(panels), sharey=True)
    names = [name for name in find_varying_settings(seed_sets) if name != "group"]
    styles = _assign_styles(seed_sets, names)
    for ax, panel in zip(axes, panels, strict=True):
        for seed_set in panel.seed_sets:
            values = np.array(
                [_interpolate_curve(history, grid, panel) for history in seed_set.histories]
            )
            _draw_band(ax, grid, values, *styles[format_label(seed_set.settings, names)])
        set_title(ax, panel.title).set_xlabel("step")
        if histories[0].clock == "log_time":
            time_labels = {
                seed_set.histories[0].settings.training.time_label for seed_set in panel.seed_sets
            }
            time_axis(ax, merge_timelines(histories), " or ".join(sorted(time_labels)))
    if kind == "loss":
        compress_y_axis(axes[0])
    elif kind == "margin":
        y_data = [np.asarray(line.get_ydata()) for ax in axes for line in ax.lines]
        y_max = max(np.nanmax(curve, initial=0) for curve in y_data)
        axes[0].set_ylim(-0.1 * y_max, 1.1 * y_max or None)
    entries: list[Any] = [
        make_legend_entry(text or "mean", *line_style) for text, line_style in styles.items()
    ]
    if len(histories) > len(seed_sets):
        entries.append(Patch(color=style.FOREGROUND, label="range over seeds", **_BAND_STYLE))
    return _label_figure(figure, seed_sets, quantity.format(delta=delta), entries)


def draw_pooled_times(seed_sets: Sequence[SeedSet], delta: float) -> Figure:
    """Draw the commitment times at `delta` of each of `seed_sets`, as fractions of its neurons."""
    figure, axes = create_panel_grid(len(seed_sets), sharey=True)
    timeline = merge_timelines(history for seed_set in seed_sets for history in seed_set.histories)
    names = find_varying_settings(seed_sets)
    class_name_sets = {tuple(seed_set.histories[0].class_names) for seed_set in seed_sets}
    for ax, (settings, histories) in zip(axes, seed_sets, strict=True):
        neuron_count = sum(history.commitments.counts.sum() for history in histories)
        draw_histogram(ax, histories, timeline, 1 / neuron_count)
        set_title(ax, format_label(settings, names))
        if len(class_name_sets) > 1:  # a colour stands for a different class in each panel
            entries = make_class_entries(histories[0].class_names)
            ax.legend(handles=entries, loc="center right", frameon=False, fontsize="x-small")
    entries = make_class_entries(class_name_sets.pop()) if len(class_name_sets) == 1 else []
    return _label_figure(figure, seed_sets, f"fraction that commits (δ = {delta:g})", entries)


def _list_panels(seed_sets: Sequence[SeedSet], variables: dict[str, str]) -> list[_Panel]:
    by_group: dict[tuple[str, ...], list[SeedSet]] = {}
    for seed_set in seed_sets:
        key = seed_set.settings["group"] or "", *seed_set.histories[0].class_names
        by_group.setdefault(key, []).append(seed_set)
    panels = []
    for (group, *classes), members in by_group.items():
        for variable, text in variables.items():
            selected = [member for member in members if variable in member.histories[0].dimensions]
            if not selected:
                continue
            is_by_class = selected[0].histories[0].dimensions[variable] == ("class",)
            columns: list[tuple[int | None, str]] = [(None, text)]
            if is_by_class and len(classes) <= MAX_CLASS_PANELS:
                columns = list(enumerate(classes))
            for column, name in columns:
                heading = ": ".join(filter(None, [group, name]))
                panels.append(_Panel(heading, selected, variable, column))
    return panels


def _interpolate_curve(history: History, grid: np.ndarray, panel: _Panel) -> np.ndarray:
    values = history.evaluate(grid, panel.variable)
    if panel.column is not None:
        return values[:, panel.column]
    if values.ndim > 1:  # fractions are summed, and spectral weights are summed in quadrature
        return np.linalg.norm(values, 1 if panel.variable == "multiplicity" else 2, axis=1)
    if panel.variable in ("train_loss", "validation_loss"):
        return np.log(values + 1e-300)
    return values


def _assign_styles(seed_sets: Sequence[SeedSet], names: list[str]) -> dict[str, tuple[str, str]]:
    """Map each label to a colour for the first of `names`, and a line style for the others.

    If there are too few line styles, the colour stands for all of `names`.
    """
    labels = [
        [format_label(seed_set.settings, subset) for seed_set in seed_sets]
        for subset in (names, names[:1], names[1:])
    ]
    if len(set(labels[2])) > len(LINE_STYLES):
        labels[1:] = labels[0], [""] * len(seed_sets)
    colour_labels, style_labels = (list(dict.fromkeys(subset)) for subset in labels[1:])
    colours = style.get_class_colours(len(colour_labels))
    return {
        text: (
            colours[colour_labels.index(colour_label)],
            LINE_STYLES[style_labels.index(style_label)],
        )
        for text, colour_label, style_label in zip(*labels, strict=True)
    }


def _draw_band(
    ax: Axes, grid: np.ndarray, values: np.ndarray, colour: str, line_style: str
) -> None:
    """Draw the mean and range of `values` (seeds, times), and single seeds once one has ended."""
    mean = values.mean(axis=0)
    ax.plot(grid, mean, color=colour, linestyle=line_style, linewidth=1.5)
    ax.fill_between(grid, values.min(axis=0), values.max(axis=0), color=colour, **_BAND_STYLE)
    remaining = np.where(np.isnan(np.append(mean[1:], mean[-1])), values, np.nan)
    ax.plot(grid, remaining[~np.isnan(remaining).all(axis=1)].T, c=colour, ls=line_style, lw=0.5)


def _label_figure(
    figure: Figure, seed_sets: Sequence[SeedSet], quantity: str, entries: list[Any]
) -> Figure:
    first = seed_sets[0].settings
    varying = find_varying_settings(seed_sets)
    defaults = seed_sets[0].histories[0].settings.get_defaults() | {"width": None, "tau": None}
    shared = [k for k, v in defaults.items() if first.get(k) not in (v, None) and k not in varying]
    seed_counts = [len(seed_set.histories) for seed_set in seed_sets]
    seed_text = "1 seed" if max(seed_counts) == 1 else f"{max(seed_counts)} seeds"
    if min(seed_counts) < max(seed_counts):
        seed_text = f"{min(seed_counts)} to {seed_text}"
    heading = ", ".join(filter(None, [format_label(first, shared), seed_text]))
    figure.suptitle(style.escape_label(heading), x=0.01, ha="left", fontsize="medium", wrap=True)
    figure.supylabel(quantity, fontsize="medium")
    if entries:
        layout = choose_legend_layout(entries, 0.85 * figure.get_figwidth())
        figure.set_figheight(figure.get_figheight() + 0.2 * len(entries) / layout["ncols"])
        figure.legend(handles=entries, loc="outside lower center", **layout)
    return figure
