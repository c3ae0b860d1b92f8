"""The list of a report's figures, and the series in each."""

from collections.abc import Sequence
from functools import partial

from flowsim.plots.overlay import MAX_CLASS_PANELS
from flowsim.reports.conjecture import charts
from flowsim.reports.conjecture.measured import select_with_spread
from flowsim.reports.conjecture.model import has_model_curves
from flowsim.reports.conjecture.pages import Chart, Panel
from flowsim.reports.conjecture.run_statistics import BIN_COUNT
from flowsim.reports.conjecture.samples import Sample, Series, group_samples
from flowsim.reports.conjecture.summary import label_samples


def choose_figures(samples: Sequence[Sample]) -> list[Chart]:
    """List the figures of `samples`. One that does not apply has no panels."""
    measured = [sample for sample in samples if sample.run_count]
    # The surrogate has its own figure. It appears in the others only if it is the whole study.
    surrogates = [sample for sample in measured if sample.is_surrogate]
    plotted = [sample for sample in measured if not sample.is_surrogate] or surrogates
    width_panels = _make_panels(plotted, samples)
    delta = f"δ = {samples[0].thresholds.delta:g}"
    epsilon = samples[0].thresholds.epsilon
    spread_panels = [panel for panel in width_panels if len(select_with_spread(panel.series)) > 1]
    modelled = [sample for sample in plotted if has_model_curves(sample)]
    scales = {"linear": False, "logarithmic": True} if modelled else {}
    return [
        Chart(
            "model_fit",
            f"Measured multiplicities against the wide model at {delta}, for each class and width",
            "measured ν",
            charts.draw_model_fit,
            [Panel(name, modelled, "", (is_log,)) for name, is_log in scales.items()],
            uses_model=True,
        ),
        Chart(
            "multiplicities",
            f"Neurons pure for each class at {delta}. "
            "Bars are 95% intervals over seeds, with each run's own bounds.",
            "multiplicity ν",
            partial(charts.draw_multiplicities, samples=measured),
            width_panels,
            uses_model=bool(modelled),
        ),
        Chart(
            "uncommitted",
            "Neurons that end pure for no class (95% intervals)",
            "fraction",
            charts.draw_uncommitted,
            width_panels,
            uses_model=bool(modelled),
        ),
        Chart(
            "spread",
            f"Spread of ν over seeds at {delta} (95% intervals)",
            "spread",
            charts.draw_spread,
            spread_panels,
        ),
        Chart(
            "energy",
            "Shares weighted by each neuron's squared norm (95% intervals)",
            "fraction of energy",
            charts.draw_energy,
            width_panels,
        ),
        Chart(
            "growing",
            f"Neurons that grow without bound, by class at {delta}",
            "neurons",
            charts.draw_growing,
            [p for p in width_panels if all(s.statuses["limit"] for s in p.series)],
        ),
        Chart(
            "commitment",
            f"Neurons that stay pure at {delta} (95% bands)",
            "committed",
            charts.draw_commitment,
            _split_by_class(width_panels, "any class", 1),
        ),
        Chart(
            "initial_shares",
            f"Chance to end pure for a class at {delta}, by initial share in it (95% bands)",
            "probability",
            charts.draw_initial_shares,
            _split_by_class(width_panels, "mean over classes", BIN_COUNT),
        ),
        Chart(
            "key_sets",
            f"Key sets at ε = {epsilon:g} (95% intervals)",
            "probability",
            partial(charts.draw_key_sets, samples=plotted),
            width_panels,
        ),
        Chart(
            "surrogate",
            f"The surrogate's neurons that are pure for each class at {delta} (95% intervals)",
            "multiplicity ν",
            charts.draw_surrogate,
            [panel._replace(row="") for panel in _make_panels(surrogates, samples)],
        ),
    ]


def _make_panels(plotted: Sequence[Sample], samples: Sequence[Sample]) -> list[Panel]:
    all_series = group_samples(plotted, "width")
    titles = label_samples([series[-1] for series in all_series], "width")
    return [
        Panel(title + _format_incomplete_count(series, samples), series, series[0].group_name)
        for title, series in zip(titles, all_series, strict=True)
    ]


def _split_by_class(panels: Sequence[Panel], total_label: str, min_width: int) -> list[Panel]:
    """Split each of `panels` into a row with a panel for each class, unless there are many."""
    widths = sorted({sample.width for panel in panels for sample in panel.series})
    class_panels = []
    for title, all_widths, *_ in panels:
        class_slices = {
            name: slice(k, k + 1) for k, name in enumerate(all_widths[0].group.class_names)
        }
        if len(class_slices) > MAX_CLASS_PANELS:
            class_slices = {total_label: slice(None)}
        if series := [sample for sample in all_widths if sample.width >= min_width]:
            row = title if len(class_slices) > 1 else all_widths[0].group_name
            class_panels += [
                Panel(f"{title}: {k}", series, row, (v, widths)) for k, v in class_slices.items()
            ]
    return class_panels


def _format_incomplete_count(series: Series, samples: Sequence[Sample]) -> str:
    """Format the number of incomplete runs, including widths without a complete run."""
    if len(series) > 1:
        series = next(
            candidate for candidate in group_samples(samples, "width") if series[0] in candidate
        )
    incomplete = sum(sample.incomplete_count for sample in series)
    return f" ({incomplete} incomplete)" if incomplete else ""
