"""The figure that compares one run with the wide model."""

import numpy as np
from matplotlib.axes import Axes

from flowsim.network.run import Run
from flowsim.plots.labels import add_legend, add_note, make_legend_entry, set_title
from flowsim.plots.style import FOREGROUND, GREY, PALETTE_SIZE, get_class_colours

_MAX_POINTS = 12_000  # more points only make the figure darker and slower


def wide(ax: Axes, run: Run) -> Axes:
    """Draw on `ax` the final shares of the neurons of `run` against the wide model's prediction."""
    from flowsim.analysis.wide_check import check_wide_model  # SciPy is slow to import

    check = check_wide_model(run)
    names = run.class_names
    colours = get_class_colours(len(names))
    frozen = np.flatnonzero(~run.growing)
    frozen_sample = frozen[:: -(-len(frozen) * len(names) // _MAX_POINTS)]
    for neurons, properties in (
        (frozen_sample, {"s": 4, "alpha": 0.45}),
        (run.growing, {"s": 22, "marker": "X"}),
    ):
        x = check.predicted[neurons]
        y = run.shares[-1, neurons]
        ax.scatter(
            x.ravel(), y.ravel(), c=colours * len(x), linewidths=0, rasterized=True, **properties
        )
    ax.axline((0, 0), slope=1, color=FOREGROUND, linewidth=0.8)
    error_text = (
        f"mean error {check.summary()['share_error']:.3f} over {len(frozen):,} frozen neurons"
    )
    add_note(ax, error_text)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.08))
    ax.set(xlabel="share by the wide model", ylabel="share at the end of the run")
    set_title(ax, run.caption())
    entries = [
        make_legend_entry(f"{name}: T = {t:.3f}", colour, "o")
        for name, colour, t in zip(names, colours, check.clocks, strict=True)
    ]
    return add_legend(
        ax, [*entries[:: -(-len(entries) // PALETTE_SIZE)], make_legend_entry("growing", GREY, "X")]
    )
