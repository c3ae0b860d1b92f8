"""The data of the page of one run of the two-layer network."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowsim.explorer import neurons
from flowsim.explorer.description import WEIGHT_LABELS, describe_record
from flowsim.explorer.figures import (
    Figure,
    convert_mathtext,
    make_figure,
    make_line,
    make_time_axis,
    thin_indices,
)
from flowsim.explorer.multiplicities import append_total, compute_all_multiplicities
from flowsim.measures.weighting import WEIGHT_NAMES
from flowsim.network.description import format_loss
from flowsim.network.run import Run
from flowsim.plots.labels import get_timeline
from flowsim.plots.neurons import MIXED_SATURATION
from flowsim.plots.outputs import TEST_COLOUR, compress_values, select_compressed_ticks
from flowsim.plots.single_neuron import resolve_neuron_index
from flowsim.plots.style import FOREGROUND, PALETTE_SIZE, get_class_colours

_MAX_FRAMES = 400  # about one for each pixel of a panel
_MAX_CURVE_POINTS = 30_000  # frames × classes; limits the curves to 2.4 MB for a large group
_MIN_FRAMES = 16


def build_network_data(
    run: Run, deltas: Sequence[float], delta: float, neuron: int | None
) -> dict[str, Any]:
    """Build the data for assets/network.js from `run`, for each purity threshold in `deltas`.

    The page starts at `delta`, with the index `neuron` selected; by default the largest neuron.
    """
    selected = resolve_neuron_index(run, neuron)
    class_count = len(run.class_names)
    max_frames = max(min(_MAX_FRAMES, _MAX_CURVE_POINTS // class_count), _MIN_FRAMES)
    frames = thin_indices(len(run.log_time), max_frames)
    log_time = run.log_time[frames]
    timeline = get_timeline(run)
    positions = timeline.get_position(log_time)
    dynamics = run.settings.training
    multiplicities = compute_all_multiplicities(run, deltas, frames)
    commitments = [run.commitments(threshold) for threshold in deltas]
    committed = append_total(np.array([item.compute_curves(log_time)[1] for item in commitments]))
    bounds = [run.multiplicity_bounds(threshold, any_class=True) for threshold in deltas]
    neuron_data = neurons.build_neuron_data(run, frames, deltas, commitments, selected)
    return describe_record(run) | {
        "notes": list(_iterate_notes(run, len(frames), len(neuron_data["indices"]))),
        "classes": run.class_names,
        "colours": get_class_colours(class_count),
        "is_stacked": class_count > PALETTE_SIZE,
        "mixed_saturation": MIXED_SATURATION,
        "is_limit": run.status == "limit",
        "deltas": deltas,
        "delta": delta,
        "weights": [
            [name, WEIGHT_LABELS[name]]
            for name in WEIGHT_NAMES
            if name != "logit" or dynamics.network.degree
        ],
        "time_axis": make_time_axis(timeline, dynamics.time_label),
        "frames": frames.tolist(),
        "positions": positions,
        "times": [dynamics.format_time(time) for time in log_time],
        "fits": [_describe_fit(run, frame) for frame in frames],
        "edits": timeline.get_position(run.edit_log_time).tolist(),
        "multiplicities": multiplicities.astype(np.float32),
        # A commitment by an edit may be rounded to the time of the frame before that edit.
        "committed": np.minimum(committed.mT, multiplicities[:, 0]).astype(np.float32),
        "bounds": np.array(bounds),
        "figures": [
            figure | {"is_shown": False} for figure in _iterate_figures(run, frames, positions)
        ],
        "neurons": neuron_data,
        "selected": selected,
    }


def _iterate_notes(run: Run, frame_count: int, neuron_count: int) -> Iterator[str]:
    if run.settings.neurons < run.settings.width:
        yield (
            f"{run.settings.neurons:,} weighted neurons represent {run.settings.width:,}. The "
            "curves count each by its weight; the heat map gives each one row."
        )
    if run.settings.sample:
        yield "The bounds are estimates: three standard errors, and the bias."
    if neuron_count < run.settings.neurons:
        yield (
            f"The page shows a sample of {neuron_count:,} of the {run.settings.neurons:,} neurons, "
            "with the largest among them. The curves count all of them."
        )
    if frame_count < len(run.log_time):
        yield f"The page shows {frame_count:,} of the {len(run.log_time):,} frames."
    for name, error in run.statistics.get("observer_errors", {}).items():
        yield f"The observer {name} failed: {error}"


def _describe_fit(run: Run, frame: int) -> str:
    text = f"loss {format_loss(run.log_loss[frame])}, accuracy {run.accuracy[frame]:.1%}"
    if "test_accuracy" in run.arrays:
        text += f"; test loss {format_loss(run.test_log_loss[frame])}"
        text += f", accuracy {run.test_accuracy[frame]:.1%}"
    return text


def _iterate_figures(run: Run, frames: np.ndarray, positions: np.ndarray) -> Iterator[Figure]:
    """Yield the figures of the loss, the accuracy and each observer that has few components."""

    def make_split_lines(name: str) -> list[dict[str, Any]]:
        splits = (("training", name, FOREGROUND), ("test", f"test_{name}", TEST_COLOUR))
        return [
            make_line(label, positions, run.arrays[key][frames], colour)
            for label, key, colour in splits
            if key in run.arrays
        ]

    yield _make_loss_figure(make_split_lines("log_loss"))
    yield make_figure("accuracy", "Accuracy", make_split_lines("accuracy"), range=[-0.02, 1.02])
    for name, values in run.observed.items():
        if 0 < values[0].size <= PALETTE_SIZE and not np.iscomplexobj(values):
            columns = values[frames].reshape(len(frames), -1).T
            lines = [
                make_line(str(index), positions, columns[index], colour)
                for index, colour in enumerate(get_class_colours(len(columns)))
            ]
            yield make_figure("observers", f"Observer {name}", lines)


def _make_loss_figure(lines: list[dict[str, Any]]) -> Figure:
    values = np.concatenate([line["y"] for line in lines])
    y_axis: dict[str, Any] = {"title": {"text": "ln loss"}}
    if ticks := select_compressed_ticks(values[np.isfinite(values)]):
        y_axis["tickvals"] = compress_values(np.array(list(ticks))).tolist()
        y_axis["ticktext"] = list(map(convert_mathtext, ticks.values()))
        lines = [
            line | {"y": compress_values(line["y"]), "customdata": line["y"]} for line in lines
        ]
    return make_figure("loss", "Loss", lines, **y_axis)
