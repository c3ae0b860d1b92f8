"""`plot`: draws a kind of figure by name, for one run or many, and writes it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from inspect import signature
from itertools import chain, islice
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from flowsim.analysis.history import History
from flowsim.experiments.dispatch import load
from flowsim.grokking.curves import Curve
from flowsim.grokking.run import GrokRun
from flowsim.network.run import Run
from flowsim.plots import (
    commitments,
    grokking,
    neurons,
    outputs,
    overlay,
    simplex,
    single_neuron,
    style,
    wide_model,
)
from flowsim.runs.record import Record
from flowsim.studies.results import MANIFEST, read_results
from flowsim.support.errors import InputError
from flowsim.support.options import (
    DEFAULT_DELTA,
    make_choice_parser,
    parse_key_threshold,
    parse_purity_threshold,
    parse_setting,
)
from flowsim.support.outputs import resolve_output_path

type Source = Record | str | os.PathLike[str]
KINDS: Mapping[str, Callable[..., Any]] = {  # the first is the default
    "commitment": commitments.commitment,
    "purity": neurons.purity,
    "times": commitments.times,
    "norms": neurons.norms,
    "heatmap": neurons.heatmap,
    "shares": simplex.shares,
    "neuron": single_neuron.neuron,
    "trajectory": single_neuron.trajectory,
    "loss": outputs.loss,
    "accuracy": outputs.accuracy,
    "margin": outputs.margin,
    "spectrum": outputs.spectrum,
    "wide": wide_model.wide,
}
KINDS_BY_TYPE: dict[type, Mapping[str, Callable[..., Any]]] = {
    Run: KINDS,
    GrokRun: grokking.KINDS,
    Curve: grokking.CURVE_KINDS,
}
_KINDS_WITH_WEIGHTS = ("neuron", "wide")


def plot(
    run: Source | Iterable[Source],
    out: str | os.PathLike[str] | None = None,
    kind: str | None = None,
    delta: float | None = None,
    overwrite: bool = False,
    epsilon: float | None = None,
    neuron: int | None = None,
    t: float | str | None = None,
) -> Figure:
    """Draw the figure `kind` of `run`: runs, run files or directories of them.

    The figure is also written to `out`, which ends in .png, .pdf or .svg, or in .gif for an
    animation of the kind "shares". An existing file is replaced only with `overwrite`. The
    thresholds `delta` and `epsilon`, the index `neuron` and the time `t` go to the kinds that use
    them.
    """
    options = {"neuron": neuron, "t": t}
    if delta is not None:
        options["delta"] = parse_setting("delta", delta, parse_purity_threshold)
    if epsilon is not None:
        options["epsilon"] = parse_setting("epsilon", epsilon, parse_key_threshold)
    is_animation = out is not None and Path(out).suffix.lower() == ".gif"
    if out is not None:
        (resolve_output_path if is_animation else style.check_figure_path)(out, overwrite)
    runs = _iterate_runs(run, weights=str(kind).strip().lower() in _KINDS_WITH_WEIGHTS)
    if not (first_runs := list(islice(runs, 2))):
        raise InputError("there is no run to plot; give runs, run files or a sweep directory")
    kinds = _get_kinds(first_runs[0])
    default = "shares" if is_animation else next(iter(kinds))
    kind = parse_setting("kind", default if kind is None else kind, make_choice_parser(*kinds))
    draw = _bind_options(kinds[kind], kind, options)
    if is_animation and out is not None:
        if (
            not isinstance(first_runs[0], Run)
            or kind != "shares"
            or len(first_runs) > 1
            or t is not None
        ):
            raise InputError(
                "a .gif shows the kind shares of one whole run; use .png, .pdf or .svg"
            )
        return simplex.write_animation(
            first_runs[0], out, draw.keywords.get("delta", DEFAULT_DELTA), overwrite
        )
    if len(first_runs) > 1:
        figure = _draw_runs(
            _require_same_type(chain(first_runs, runs), type(first_runs[0])),
            first_runs[0],
            kind,
            draw,
        )
    elif "ax" in signature(draw).parameters:
        figure, ax = style.figure()
        draw(ax, first_runs[0])
    else:
        figure = draw(first_runs[0])
    if out is not None:
        style.save(figure, out, overwrite)
    return figure


def _get_kinds(run: Record | Curve) -> Mapping[str, Callable[..., Any]]:
    for run_type, kinds in KINDS_BY_TYPE.items():
        if isinstance(run, run_type):
            return kinds
    raise InputError(f"there are no figures for a {type(run).__name__}; add them to KINDS_BY_TYPE")


def _bind_options(draw: Callable[..., Any], kind: str, options: dict[str, Any]) -> partial[Any]:
    parameters = signature(draw).parameters
    for name in ("neuron", "t"):
        if options[name] is not None and name not in parameters:
            raise InputError(f"{name} has no meaning with the kind {kind}; omit it")
    return partial(draw, **{name: value for name, value in options.items() if name in parameters})


def _draw_runs(runs: Iterator[Record], first_run: Record, kind: str, draw: partial[Any]) -> Figure:
    """Overlay curves and pool histograms. For any other `kind`, draw a panel for each run."""
    delta = draw.keywords.get("delta", DEFAULT_DELTA)
    overlaid_kinds = (
        (*overlay.OVERLAY_KINDS, "times") if isinstance(first_run, Run) else ("loss", "accuracy")
    )
    if isinstance(first_run, Record) and kind in overlaid_kinds:
        seed_sets = overlay.group_by_settings(History(run, delta) for run in runs)
        if kind == "times":
            return overlay.draw_pooled_times(seed_sets, delta)
        return overlay.draw_curves(seed_sets, kind, delta)
    if "ax" not in signature(draw).parameters:
        raise InputError(f"the kind {kind} shows one run; give only one")
    panel_runs = list(islice(runs, overlay.MAX_PANELS + 1))
    figure, axes = overlay.create_panel_grid(
        len(panel_runs),
        height=3.7,
        sharex=kind != "shares",
        sharey=kind not in ("heatmap", "shares"),
    )
    for ax, run in zip(axes, panel_runs, strict=True):
        draw(ax, run).tick_params(labelbottom=True)
    return figure


def _iterate_runs(source: Any, weights: bool) -> Iterator[Any]:
    """Yield the runs of `source` one at a time, since a study may not fit in memory."""
    if isinstance(source, Record | Curve):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if (path / MANIFEST).is_file():
            yield from (run for cell in read_results(path).cells for run in cell.runs(weights))
        else:
            files = sorted(path.glob("*.h5")) if path.is_dir() else [path]
            yield from (load(file, weights) for file in files)
    elif isinstance(source, Iterable):
        yield from (run for item in source for run in _iterate_runs(item, weights))
    else:
        raise InputError(
            f"cannot plot {type(source).__name__}; give runs, run files or a directory"
        )


def _require_same_type(runs: Iterable[Record], expected_type: type) -> Iterator[Record]:
    for run in runs:
        if type(run) is not expected_type:
            raise InputError(
                "networks, transformers and curves cannot share a figure; plot them separately"
            )
        yield run
