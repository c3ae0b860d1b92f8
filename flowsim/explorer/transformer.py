"""The data of the page of one transformer run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowsim.explorer.description import describe_record
from flowsim.explorer.figures import Figure, make_figure, make_line, thin_indices
from flowsim.grokking.run import GrokRun
from flowsim.grokking.weights import HIDDEN_MATRICES
from flowsim.plots.grokking import build_frequency_layers
from flowsim.plots.style import FOREGROUND, GREY, get_class_colours

_MAX_POINTS = 4000  # of a curve: enough to zoom in by a factor of ten
_MAX_PROBES = 1000


def build_transformer_data(run: GrokRun, deltas: Sequence[float], delta: float) -> dict[str, Any]:
    """Build the data for assets/transformer.js from `run`, for each threshold in `deltas`.

    The page starts at `delta`. Its time cursor moves over the probes.
    """
    frames = thin_indices(len(run.step), _MAX_POINTS)
    probes = thin_indices(len(run.probe_step), _MAX_PROBES)
    steps = run.probe_step[probes]
    metrics = run.metrics()
    marks = (("grokking start", metrics.start, "dot"), ("grokking point", metrics.point, "dash"))
    notes = [
        f"The page shows {len(shown):,} of the {len(stored):,} {name}."
        for name, shown, stored in (
            ("frames", frames, run.step),
            ("probes", probes, run.probe_step),
        )
        if len(shown) < len(stored)
    ]
    return describe_record(run) | {
        "notes": notes,
        "summary": metrics.describe(),
        "classes": run.class_names,
        "neuron_count": run.settings.neurons,
        "deltas": deltas,
        "delta": delta,
        "time_axis": {"title": {"text": "step"}, "range": [0, max(run.step[-1], steps[-1], 1)]},
        "frames": probes.tolist(),
        "positions": steps.astype(float),
        "times": [f"step {step:,}" for step in steps],
        "fits": [_describe_fit(run, step) for step in steps],
        "marks": [
            {"name": f"{name}: {step:,}", "position": step, "dash": dash}
            for name, step, dash in marks
            if step is not None
        ],
        "figures": [
            make_figure(
                "accuracy", "Accuracy", _make_splits(run, frames, "accuracy"), range=[-0.02, 1.02]
            ),
            make_figure("loss", "Loss", _make_splits(run, frames, "loss"), type="log"),
            _make_rank_figure(run, probes),
        ],
        "frequencies": [_build_frequency_data(run, probes, 1 - threshold) for threshold in deltas],
    }


def _describe_fit(run: GrokRun, step: int) -> str:
    frame = max(int(np.searchsorted(run.step, step, side="right")) - 1, 0)
    return (
        f"accuracy at step {run.step[frame]:,}: {run.train_accuracy[frame]:.1%} in training, "
        f"{run.validation_accuracy[frame]:.1%} in validation"
    )


def _make_splits(run: GrokRun, frames: np.ndarray, quantity: str) -> list[dict[str, Any]]:
    return [
        make_line(split, run.step[frames], run.arrays[f"{split}_{quantity}"][frames], colour)
        for split, colour in zip(("train", "validation"), get_class_colours(2), strict=True)
    ]


def _make_rank_figure(run: GrokRun, probes: np.ndarray) -> Figure:
    steps = run.probe_step[probes]
    lines = []
    for index, colour in enumerate(get_class_colours(len(HIDDEN_MATRICES))):
        name = HIDDEN_MATRICES[index]
        update = make_line(name, steps, run.update_rank[probes, index], colour)
        gradient = make_line(
            f"{name}, gradient", steps, run.gradient_rank[probes, index], colour, dash="dot"
        )
        lines += [
            update | {"legendgroup": name},
            gradient | {"legendgroup": name, "showlegend": False},
        ]
    title = "Effective rank of updates and gradients (dotted)"
    return make_figure("ranks", title, lines, rangemode="tozero")


def _build_frequency_data(run: GrokRun, probes: np.ndarray, threshold: float) -> dict[str, Any]:
    """Build the counts (probes, classes) of single-frequency neurons, and their stacked curves."""
    steps = run.probe_step[probes]
    counts = run.single_frequency(threshold)[probes]
    layers = build_frequency_layers(run, counts / run.settings.neurons)
    colours = {name: colour for name, colour, _ in layers}
    lines = [
        make_line(name, steps, values, colour, width=0)
        | {"stackgroup": "classes", "fillcolor": colour}
        for name, colour, values in layers
        if values.any()
    ]
    committed = run.committed(threshold)[probes].mean(axis=1)
    return {
        "counts": counts.astype(np.int32),
        "totals": counts.sum(axis=1).tolist(),
        "max_count": counts.max(initial=1),
        "colours": [colours.get(name, GREY) for name in run.class_names],
        "traces": [*lines, make_line("committed", steps, committed, FOREGROUND)],
    }
