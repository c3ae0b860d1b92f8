"""Synthetic runs, whose expected results are known without a solver."""

import numpy as np

from flowsim.network.run import Run
from flowsim.network.settings import Settings


def sample_random_walk_shares(rng, frames, width, classes):
    """Return shares (`frames`, `width`, `classes`) that gain and lose purity many times."""
    energy = np.exp(np.cumsum(rng.normal(0, 1.5, (frames, width, classes)), axis=0))
    return energy / energy.sum(axis=-1, keepdims=True)


def make_synthetic_run(shares, log_time, group="S3", status="limit", arrays=None, **settings):
    """Return a run with `shares` (frames, m, classes) at `log_time`, and any other `arrays`."""
    frames, width, classes = shares.shape
    run_settings = Settings(group=group, width=width, **settings)
    log_time = np.asarray(log_time, float)
    table = run_settings.group.table
    default_arrays = {
        "table": table,
        "class": np.array(run_settings.group.class_names),
        "characters": run_settings.group.characters,
        "log_time": log_time,
        "log_loss": 0.5 - log_time,
        "margin": log_time - 0.1,
        "accuracy": np.linspace(0.2, 1, frames),
        "spectral_weights": np.full((frames, classes), 0.1),
        "norms": np.ones((frames, width)),
        "shares": shares,
        "checkpoint_log_time": log_time[[0, -1]],
        "weights": np.random.default_rng(0).normal(size=(2, 3, width, len(table))),
        "growing": np.zeros(width, bool),
        "decayed": np.zeros(width, bool),
        "share_error": np.zeros(width),
    }
    return Run(
        run_settings,
        default_arrays | (arrays or {}),
        status,
        "synthetic",
        {"evaluations": 7, "seconds": 1},
    )


def make_five_neuron_run(**options):
    """Return a run of five neurons.

    At δ = 0.05, neuron 0 commits to class 0, and neuron 1 to class 1 after a loss of purity. Neuron
    2 loses purity, neuron 3 is never pure, and neuron 4 is dead.
    """
    sign_shares = np.array(
        [
            [0.5, 0.90, 1.00, 1.0, 1.00],
            [0.5, 0.99, 0.50, 0.1, 0.00],
            [1.0, 1.00, 1.00, 0.9, 0.94],
            [0.5, 0.50, 0.50, 0.5, 0.50],
        ]
    ).T
    shares = np.zeros((5, 5, 2))
    shares[:, :4] = np.stack([sign_shares, 1 - sign_shares], axis=-1)
    arrays = {
        "growing": np.array([0, 0, 0, 1, 0], bool),
        "decayed": np.array([1, 0, 0, 1, 0], bool),
        "share_error": np.array([0, 0.06, 0.02, 1, 0]),
    }
    arrays |= options.pop("arrays", {})
    return make_synthetic_run(shares, np.expm1([0, 2, 4, 20, 40]), arrays=arrays, **options)
