"""The main results of a run or of a network, as text."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flowsim.network.settings import Settings
from flowsim.network.summary import summarise_run
from flowsim.support.options import DEFAULT_DELTA, DEFAULT_EPSILON
from flowsim.support.tables import align_columns
from flowsim.support.times import LN10, format_time

if TYPE_CHECKING:
    from flowsim.network.run import Run

MAX_ROWS = 20  # of a table of classes, so that it fits on a screen
_MAX_FLOAT_LOG_LOSS = 700  # beyond ± this, exp is close to overflow or underflow


def describe_run(run: "Run", delta: float = DEFAULT_DELTA, epsilon: float = DEFAULT_EPSILON) -> str:
    """Return the text of `flowsim inspect` for `run`, at the thresholds `delta` and `epsilon`."""
    summary = summarise_run(run, delta, epsilon)
    dynamics = run.settings.training
    time_text = dynamics.format_time(run.log_time[-1])
    bounds = summary["multiplicity_bounds"]
    medians = summary["median_commitment_log_time"]
    columns = {
        "bounds, t → ∞" if run.status == "limit" else "bounds": {
            name: f"{_format_fraction(low)} to {_format_fraction(high)}"
            for name, (low, high) in bounds.items()
        },
        "pure from t = 0": {
            name: f"{count:,}" for name, count in summary["pure_from_start"].items()
        },
        "the others from, median": {
            name: "-" if time is None else f"t = {format_time(time)}"
            for name, time in medians.items()
        },
    }
    if limit := summary["limit"]:
        growing = limit["keep_growing"]
        pure = limit["keep_growing_pure"]
        columns["growing: shares (pure)"] = {k: f"{growing[k]:,.1f} ({pure[k]:,})" for k in growing}
    if live := summary["live_multiplicity"]:
        columns = {
            "live ν": {name: _format_fraction(value) for name, value in live.items()}
        } | columns
    lines = [format_caption(run.settings), f"{run.status}: {run.message}", "", f"At {time_text}:"]
    lines += [
        *format_class_table(summary, columns),
        "",
        *_format_neuron_lines(summary),
        *format_output_lines(summary),
    ]
    if entries := run.settings.init and run.settings.init.entries:
        lines.append(f"start: read {', '.join(map(repr, entries))}")
    for edit in summary["edits"]:
        edit_time = dynamics.format_time(edit["log_time"])
        lines.append(f"edit: {edit['neurons']:,} neurons at {edit_time}")
    for name, error in run.statistics.get("observer_errors", {}).items():
        lines.append(f"observer {name!r} failed, and has NaN there: {error}")
    cost_templates = {"evaluations": "{:,} gradient evaluations", "seconds": "{:,.1f} s"}
    costs = [
        text.format(run.statistics[key])
        for key, text in cost_templates.items()
        if key in run.statistics
    ]
    return "\n".join([*lines, "cost: " + ", ".join([*costs, f"{summary['frames']} frames"])])


def format_caption(settings: Settings) -> str:
    """Format the distinguishing `settings`, as in "S3 (order 6), width 256, …"."""
    parts = [f"{settings.group.name} (order {settings.group.order})", f"width {settings.width:,}"]
    if settings.neurons < settings.width:
        parts[-1] += f" as {settings.neurons:,} weighted neurons"
    if settings.tau is None:
        parts.append("given weights")
    elif "tau" in settings.training.SETTINGS:
        parts.append(f"τ = {settings.tau:g}")
    templates = {
        "tau_out": "τ of w = {:g}",
        "architecture": "{}",
        "activation": "{}",
        "beta": "β = {:g}",
        "output_scale": "logits × {}",
        "loss": "{} loss",
        "dynamics": "{}",
        "learning_rate": "rate {:g}",
        "weight_decay": "λ = {:g}",
        "batch_size": "batches of {:,}",
        "train_fraction": "train fraction {:g}",
        "train_pairs": "given pairs",
    }
    for name, template in templates.items():
        if (value := getattr(settings, name)) != getattr(Settings, name):
            parts.append(template.format(value))
    return ", ".join([*parts, f"seed {settings.seed}"])


def format_class_table(
    summary: dict[str, Any], extra: Mapping[str, Mapping[str, str]]
) -> list[str]:
    """Return the lines of a table of the classes in `summary`, or of the `MAX_ROWS` most used.

    `extra` has additional columns: their titles, and for each the cells by class name.
    """
    pure = summary["pure_neurons"]
    weights = summary["spectral_weights"]
    names = list(pure)
    if len(names) > MAX_ROWS:
        used = [name for name in names if pure[name] or name in summary["key_set"]]
        top = sorted(used, key=lambda name: (-pure[name], -(weights[name] or 0)))[:MAX_ROWS]
        names = [name for name in used if name in top]
    columns = [
        ["class", *names],
        ["pure", *(f"{pure[name]:,}" for name in names)],
        [
            f"ν (δ = {summary['delta']:g})",
            *(_format_fraction(summary["multiplicity"][name]) for name in names),
        ],
        *([title, *(cells[name] for name in names)] for title, cells in extra.items()),
        ["spectral weight", *(_format_number(weights[name], ".3f") for name in names)],
    ]
    lines = align_columns(columns)
    if omitted_count := len(pure) - len(names):
        omitted_pure = sum(pure.values()) - sum(pure[name] for name in names)
        lines.append(
            f"... and {omitted_count} classes with {omitted_pure:,} pure neurons; "
            "--json lists them all"
        )
    return lines


def format_output_lines(summary: dict[str, Any]) -> list[str]:
    """Return the lines on the alignment, the key set and the fit in `summary`."""
    keys = summary["key_set"]
    key_text = ", ".join(keys[:MAX_ROWS]) + (f", ... ({len(keys)})" if len(keys) > MAX_ROWS else "")
    fit = (
        f"loss {format_loss(summary['log_loss'])}, "
        f"margin {_format_number(summary['margin'], '.3g')}, "
        f"accuracy {_format_number(summary['accuracy'], '.1%')}"
    )
    if summary.get("test_accuracy") is not None:
        fit += f"; test loss {format_loss(summary['test_log_loss'])}"
        fit += f", accuracy {summary['test_accuracy']:.1%}"
    alignment_text = (
        f"alignment: rank one {_format_number(summary['median_alignment'], '.4f')}, "
        f"between the layers {_format_number(summary['median_layer_alignment'], '.4f')} "
        "(medians over pure neurons)"
    )
    return [
        *[alignment_text] * (summary["median_alignment"] is not None),
        f"key set (ε = {summary['epsilon']:g}): {key_text or 'empty'}; "
        f"spectral count {summary['spectral_count']}",
        f"fit: {fit}",
    ]


def _format_neuron_lines(summary: dict[str, Any]) -> list[str]:
    pure = sum(summary["pure_neurons"].values())
    lines = [
        f"neurons: {pure:,} committed, {summary['width'] - pure:,} not "
        f"({summary['never_committed']:.1%}); "
        f"{summary['neurons_that_lost_purity']:,} lost purity at some time"
    ]
    if summary["dead_neurons"]:
        lines[0] += f"; {summary['dead_neurons']:,} dead"
    if summary["growing_neurons"] is not None:
        state = "growing" if summary["status"] == "limit" else "not shown to have stopped"
        lines.append(
            f"motion: {summary['frozen_neurons']:,} frozen, {summary['growing_neurons']:,} {state}"
        )
    if limit := summary["limit"]:
        basis = "by the sample" if summary["sampling_error"] else "proved from the last weights"
        lines[-1] = (
            f"{basis}: {summary['frozen_neurons']:,} neurons are frozen; "
            f"the other {summary['growing_neurons']:,} count as growing"
        )
        margin = limit["normalised_margin"]
        lines.append(
            f"estimated: {limit['settled_neurons']:,} of those are settled"
            + (f", and the normalised margin tends to {margin:.5g}" if margin else "")
        )
    if summary["sampling_error"]:
        lines.append("sample: the bounds are estimates: three standard errors, and the bias")
    if summary["decayed_neurons"] is not None:
        lines.append(
            f"decay: {summary['decayed_neurons']:,} decayed, among them "
            f"{summary['decayed_pure_neurons']:,} of the {pure:,} pure"
        )
    return lines


def _format_fraction(value: float) -> str:
    return f"{value:.1e}" if 0 < value < 5e-5 else f"{value:.4f}"


def _format_number(value: float | None, template: str) -> str:
    return "-" if value is None else format(value, template)


def format_loss(log_loss: float | None) -> str:
    """Format exp(`log_loss`), even if it is outside the range of floats."""
    if log_loss is None:
        return "-"
    if abs(log_loss) < _MAX_FLOAT_LOG_LOSS:
        return f"{math.exp(log_loss):.3g}"
    return f"10^({log_loss / LN10:.3g})"
