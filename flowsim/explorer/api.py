"""`view`: choose the page for runs, run files or directories, and write it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flowsim.experiments.dispatch import load
from flowsim.explorer.network import build_network_data
from flowsim.explorer.page import Page, render_page
from flowsim.explorer.study import build_study_data
from flowsim.explorer.study_runs import RunSource
from flowsim.explorer.transformer import build_transformer_data
from flowsim.grokking.run import SINGLE_FREQUENCY_THRESHOLD, GrokRun
from flowsim.network.run import Run
from flowsim.reports.conjecture.run_statistics import Thresholds
from flowsim.runs.record import Record
from flowsim.studies.results import MANIFEST, Cell, read_results
from flowsim.support.errors import InputError
from flowsim.support.options import (
    DEFAULT_DELTA,
    DEFAULT_EPSILON,
    parse_purity_threshold,
    parse_setting,
)
from flowsim.support.outputs import resolve_output_path

type Source = Record | str | os.PathLike[str]

_TRANSFORMER_DELTA = round(1 - SINGLE_FREQUENCY_THRESHOLD, 12)


def view(
    run: Source | Iterable[Source],
    out: str | os.PathLike[str] | None = None,
    delta: float | None = None,
    neuron: int | None = None,
    overwrite: bool = False,
) -> Page:
    """Return the interactive page of `run`: runs, run files, or directories of a sweep or of runs.

    The page is also written to `out`, where an existing file is replaced only with `overwrite`. It
    starts at the purity threshold `delta`, and for one network with the index `neuron` selected.
    """
    if delta is not None:
        delta = parse_setting("delta", delta, parse_purity_threshold)
    if out is not None:
        resolve_output_path(out, overwrite)
    items = [run] if isinstance(run, str) or not isinstance(run, Iterable) else list(run)
    sources = [source for item in enumerate(items) for source in _iterate_sources(*item)]
    if not sources:
        raise InputError("there is no run to view; give runs, run files or a sweep directory")
    first = sources[0].location
    if len(sources) == 1 and not isinstance(first, Cell):
        page = _view_run(first if isinstance(first, Record) else load(first), delta, neuron)
    else:
        _require_no_neuron(neuron)
        title = f"{len(sources):,} runs"
        if len(items) == 1 and not isinstance(items[0], Record):
            title = Path(items[0]).expanduser().resolve().name
        default_delta = _TRANSFORMER_DELTA if _is_transformer(first) else DEFAULT_DELTA
        thresholds = Thresholds(delta or default_delta, DEFAULT_EPSILON)
        page = render_page("study", build_study_data(title, sources, thresholds))
    if out is not None:
        page.save(out, overwrite)
    return page


def _view_run(run: Record, delta: float | None, neuron: int | None) -> Page:
    if isinstance(run, Run):
        delta = delta or DEFAULT_DELTA
        deltas = Thresholds(delta, DEFAULT_EPSILON).deltas
        return render_page("network", build_network_data(run, deltas, delta, neuron))
    if not isinstance(run, GrokRun):
        raise InputError(f"there is no page for a run of the kind {run.KIND}; use inspect")
    _require_no_neuron(neuron)
    delta = delta or _TRANSFORMER_DELTA
    deltas = Thresholds(delta, DEFAULT_EPSILON).deltas
    return render_page("transformer", build_transformer_data(run, deltas, delta))


def _require_no_neuron(neuron: int | None) -> None:
    if neuron is not None:
        raise InputError("neuron has a meaning only for one run of the two-layer network; omit it")


def _is_transformer(location: Record | Path | Cell) -> bool:
    if isinstance(location, Cell):
        return "task" in location.settings
    return isinstance(load(location, False) if isinstance(location, Path) else location, GrokRun)


def _iterate_sources(index: int, item: Any) -> Iterator[RunSource]:
    """Yield the runs in `item`, the argument at `index`. Their names reveal no absolute path."""
    if isinstance(item, Record):
        yield RunSource(f"run {index}", item)
        return
    if not isinstance(item, str | os.PathLike):
        raise InputError(f"cannot view {type(item).__name__}; give runs, run files or a directory")
    path = Path(item).expanduser()
    if (path / MANIFEST).is_file():
        for cell in read_results(path).cells:
            for seed in cell.seeds:
                yield RunSource("/".join(cell.path(seed).parts[-3:]), cell, seed)
    elif path.is_dir():
        yield from (RunSource(f"{path.name}/{f.name}", f) for f in sorted(path.glob("*.h5")))
    else:
        yield RunSource(path.name if path.is_absolute() else path.as_posix(), path)
