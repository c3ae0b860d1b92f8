"""A run as a table with one row per neuron."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from flowsim.measures.fourier import ALIGNMENT_NAMES
from flowsim.network.run import Run
from flowsim.network.summary import get_decayed_mask, get_growing_mask
from flowsim.support.errors import InputError
from flowsim.support.options import DEFAULT_DELTA
from flowsim.support.tables import write_csv
from flowsim.support.times import format_time


def neuron_table(run: Run, delta: float = DEFAULT_DELTA) -> dict[str, Any]:
    """Return columns (m,) for the neurons of `run`, at the purity threshold 1 − `delta`.

    The result suits `pandas.DataFrame`. docs/analysis.md describes the columns.
    """
    history = run.commitments(delta)
    shares = run.shares[-1]
    names = np.array([*run.class_names, None])
    times = history.log_time.tolist()
    columns = {
        "neuron": np.arange(len(history)),
        "count": run.arrays.get("counts"),
        "class": names[history.class_index],
        "commitment_time": [format_time(time) if time >= 0 else None for time in times],
        "commitment_log_time": history.log_time,
        "first_passage_log_time": history.first_passage,
        "purity_losses": history.losses,
        "leading_class": names[np.where(shares.any(axis=-1), shares.argmax(axis=-1), -1)],
        "purity": shares.max(axis=-1),
        "share_error": run.share_error,
        "initial_norm": run.norms[0],
        "final_norm": run.norms[-1],
        "growing": get_growing_mask(run),
        **{name: run.arrays.get(name) for name in ("settled", "keeps_growing")},
        "decayed": get_decayed_mask(run),
        **{name: run.arrays.get(name) for name in ALIGNMENT_NAMES},
        **{f"share_{name}": column for name, column in zip(run.class_names, shares.T, strict=True)},
    }
    return {name: column for name, column in columns.items() if column is not None}


def export_neurons(
    run: Run, out: str | os.PathLike[str], delta: float = DEFAULT_DELTA, overwrite: bool = False
) -> Path:
    """Write `neuron_table(run, delta)` to the CSV file `out`, which `overwrite` may replace."""
    if run.KIND != "network":
        raise InputError(
            f"export lists the neurons of the two-layer network, and this is a {run.KIND} run; "
            "use inspect or plot"
        )
    return write_csv(out, neuron_table(run, delta), overwrite)
