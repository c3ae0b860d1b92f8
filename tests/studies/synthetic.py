"""Synthetic runs and samples with known statistics."""

from pathlib import Path

import numpy as np

from flowsim import Run, Settings
from flowsim.reports.conjecture.run_statistics import DELTAS, Thresholds
from flowsim.reports.conjecture.samples import Sample
from flowsim.storage.writer import RunFile
from flowsim.studies.results import Cell, write_manifest
from flowsim.studies.study import parse_study

THRESHOLDS = Thresholds(delta=0.05, epsilon=0.005)


def make_run(settings, fractions, status="limit", frames=12):
    """Make a run in which a neuron ends pure for class k with probability `fractions[k]`."""
    group = settings.group
    width = settings.width
    class_count = len(fractions)
    rng = np.random.default_rng([settings.seed, width, int(1000 * settings.tau)])
    classes = rng.choice(class_count + 1, width, p=[*fractions, max(1 - sum(fractions), 0)])
    initial_shares = rng.dirichlet(1.5 * group.ranks, width)
    final_shares = np.vstack([np.eye(class_count), np.full(class_count, 1 / class_count)])[classes]
    progress = np.clip(np.linspace(0, 1, frames)[:, None] / rng.uniform(0.3, 1, width), 0, 1)
    growing = np.arange(width) < min(3, width - 1)
    end = np.log1p(settings.evaluation_budget) if settings.training.is_complete_at_budget else 1e20
    arrays = {
        "table": group.table,
        "class": np.array(group.class_names),
        "characters": group.characters,
        "log_time": np.expm1(np.log1p(end) * np.linspace(0, 1, frames) ** 3),
        "log_loss": -np.arange(frames, dtype=float),
        "margin": np.arange(frames, dtype=float),
        "weights": np.zeros((1, 3, width, group.order)),
        "accuracy": np.ones(frames),
        "spectral_weights": np.tile(0.3 * (rng.random(class_count) < 0.8), (frames, 1)),
        "norms": np.tile(np.where(growing, 10.0, 1.0), (frames, 1)),
        "shares": initial_shares + progress[..., None] * (final_shares - initial_shares),
        "growing": growing,
        "share_error": np.where(growing & (status == "limit"), 1.0, 1e-4),
    }
    return Run(settings, arrays, status, "synthetic")


def write_study(directory, study, make):
    """Write `study` into `directory`, with the run `make(settings)` for each seed, unless None."""
    directory.mkdir(exist_ok=True)
    parsed = parse_study(study)
    cells = write_manifest(directory, parsed).cells
    for cell, (settings, seeds) in zip(cells, parsed.cells.values(), strict=True):
        cell.directory.mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            if (run := make(settings.replace(seed=seed))) is not None:
                with RunFile(cell.path(seed), overwrite=True) as file:
                    file.save(run)


def make_sample(rng, fractions, seeds, *, loose=0.0, open_neurons=0, incomplete=0, **values):
    """Make a sample of multinomial counts, for `fractions` of shape (K,) or (seeds, K).

    A further fraction `loose` is pure for the first class only at the loosest threshold.
    """
    settings = Settings(**values)
    width = settings.width
    fractions = np.broadcast_to(fractions, (seeds, np.shape(fractions)[-1]))
    rest = np.maximum(1 - fractions.sum(axis=1) - loose, 0)
    probabilities = np.column_stack([fractions, np.full(seeds, loose), rest])
    counts = rng.multinomial(width, probabilities / probabilities.sum(axis=1, keepdims=True))
    pure = np.repeat(counts[:, None, :-2], len(DELTAS), axis=1)
    pure[:, -1, 0] += counts[:, -2]
    pure = np.concatenate([pure, pure.sum(axis=-1, keepdims=True)], axis=-1)
    bounded = np.stack([pure, pure - open_neurons, pure + open_neurons], axis=1) / width
    rows = [{"status": "limit", "complete": True}] * seeds
    rows += [{"status": "budget", "complete": False}] * incomplete
    stored = {name: value for name, value in settings.to_dict().items() if name != "seed"}
    cell = Cell(Path(), stored, list(range(len(rows))))
    growing_counts = np.tile(settings.group.ranks * 2.0, (seeds, 1))
    return Sample(
        cell,
        THRESHOLDS,
        rows,
        {"pure": bounded.clip(0, 1), "growing_counts": growing_counts},
        settings,
    )
