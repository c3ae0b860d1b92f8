"""Figures of one neuron: its vectors and Fourier blocks, and its shares and norm over time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowsim.groups import Group
from flowsim.measures.commitment import compute_commitments
from flowsim.measures.fourier import compute_alignments, compute_block_moduli
from flowsim.measures.purity import compute_shares_and_norms
from flowsim.network.run import Run
from flowsim.plots import style
from flowsim.plots.labels import add_legend, label_axes, make_class_entries, set_title
from flowsim.support.options import DEFAULT_DELTA, make_integer_parser, parse_setting

_MAX_ELEMENT_TICKS = 32
_MAX_CLASSES = 15  # the blocks of more classes would be too small to read
_MAX_LINEAR_RATIO = 10  # a logarithmic axis over less than a decade has too few ticks


def neuron(run: Run, neuron: int | None = None, t: float | str | None = None) -> Figure:
    """Draw the neuron of `run` with index `neuron` at time `t`; by default the largest, at the end.

    Blocks are scaled so that the squared moduli of all entries sum to 1, and those of one class
    to its share.
    """
    weights = run.weights_at(t)
    group = run.group
    index = resolve_neuron_index(run, neuron)
    neuron_weights = weights[:, [index]]
    shares = compute_shares_and_norms(neuron_weights.mT, group)[0][0]
    figure, grid = style.figure(3, 2, figsize=(10, 6.5), width_ratios=[3, 2], sharex="col")
    for ax, name, vector in zip(grid[:, 0], "uvw", neuron_weights[:, 0], strict=True):
        _draw_vector(ax, vector, group, style.get_class_colours(len(shares))[shares.argmax()])
        ax.set(ylabel=f"${name}$", ylim=np.array([-1.1, 1.1]) * (abs(neuron_weights).max() or 1))
    _draw_blocks(grid[:, 1], neuron_weights, group, shares)
    rank_alignment, layer_alignment = (
        values[0] for values in compute_alignments(neuron_weights, group).values()
    )
    heading = (
        f"{run.caption()}: neuron {index} at {'the end' if t is None else f't = {t}'}",
        f"share of {group.class_names[shares.argmax()]} {shares.max():.3f}, rank-one alignment "
        f"{rank_alignment:.3f}, alignment between the layers {layer_alignment:.3f}",
    )
    figure.suptitle(
        "\n".join(map(style.escape_label, heading)), x=0.01, ha="left", fontsize="medium"
    )
    return figure


def trajectory(run: Run, neuron: int | None = None, delta: float = DEFAULT_DELTA) -> Figure:
    """Draw the shares and norm over time of the index `neuron` of `run`; by default the largest.

    Lines mark the purity threshold 1 − `delta` and the neuron's commitment time.
    """
    index = resolve_neuron_index(run, neuron)
    shares = run.shares[:, index]
    norms = run.norms[:, index]
    commitment = compute_commitments(run.log_time, shares[:, None], delta, run.class_names)[0]
    marker = "o" if len(run.log_time) == 1 else ""
    figure, (share_ax, norm_ax) = style.figure(
        2, 1, figsize=(7, 5.5), height_ratios=[3, 2], sharex=True
    )
    for values, colour in zip(shares.T, style.get_class_colours(shares.shape[1]), strict=True):
        share_ax.plot(run.log_time, values, color=colour, linewidth=1.7, marker=marker)
    threshold = 1 - float(delta)
    lines = [
        share_ax.axhline(threshold, c=style.GREY, lw=0.9, ls="--", label=f"pure: {threshold:g}")
    ]
    if commitment:
        lines.append(
            share_ax.axvline(commitment.log_time, c=style.FOREGROUND, lw=0.9, label="commitment")
        )
    norm_ax.plot(run.log_time, norms, color=style.FOREGROUND, linewidth=1.7, marker=marker)
    if (positive := norms[norms > 0]).size and positive.max() > _MAX_LINEAR_RATIO * positive.min():
        norm_ax.set_yscale("log")
    label_axes(share_ax, run, "share").set(xlabel="", ylim=(-0.02, 1.02))
    set_title(label_axes(norm_ax, run, "norm"), "")
    set_title(share_ax, f"{run.caption()}: neuron {index}, {commitment or 'not committed'}")
    add_legend(norm_ax, [*make_class_entries(run.class_names, shares.max(axis=0)), *lines])
    return figure


def resolve_neuron_index(run: Run, neuron: int | None) -> int:
    """Return the validated index `neuron` of `run`, or that of the largest neuron for None."""
    if neuron is None:
        return int(run.norms[-1].argmax())
    return parse_setting("neuron", neuron, make_integer_parser(0, run.norms.shape[1] - 1))


def _draw_vector(ax: Axes, values: np.ndarray, group: Group, colour: str) -> None:
    ax.bar(range(group.order), values, color=colour)
    ticks = range(0, group.order, -(-group.order // _MAX_ELEMENT_TICKS))
    labels = [style.escape_label(group.elements[tick][:24]) for tick in ticks]
    ax.set_xticks(
        ticks, labels, fontsize="small", rotation=90 * (len(labels) * max(map(len, labels)) > 48)
    )
    ax.grid(False, axis="x")


def _draw_blocks(axes: np.ndarray, weights: np.ndarray, group: Group, shares: np.ndarray) -> None:
    """Draw the moduli of the Fourier blocks of the classes with the largest shares."""
    moduli = [block[:, 0] for block in compute_block_moduli(weights, group)]
    class_indices = np.sort(np.argsort(-shares, kind="stable")[:_MAX_CLASSES])
    dimensions = group.dimensions[class_indices]
    max_modulus = max(block.max() for block in moduli) or 1
    left_edges = np.cumsum(dimensions + 0.4) - dimensions
    for row, ax in enumerate(axes):
        for k, left, d in zip(class_indices, left_edges, dimensions, strict=True):
            x = left + np.arange(d + 1)
            y = d / 2 - np.arange(d + 1)
            mesh = ax.pcolormesh(
                x,
                y,
                moduli[k][row],
                cmap="Greys",
                clim=(0, max_modulus),
                ec="0.7",
                lw=0.4,
            )
        ax.set(aspect=1, yticks=[], frame_on=False)
        ax.grid(False)
    labels = [f"{style.escape_label(group.class_names[k])}: {shares[k]:.2f}" for k in class_indices]
    ax.set_xticks(
        left_edges + dimensions / 2,
        labels,
        fontsize="small",
        rotation=90 * (len(class_indices) > 2),
    )
    ax.figure.colorbar(mesh, ax=axes, label="modulus in the Fourier block", shrink=0.6, aspect=30)
