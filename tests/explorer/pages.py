"""Runs for the explorer's tests, and a decoder of the data in a page."""

import base64
import json
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from analysis.synthetic import make_synthetic_run
from studies.synthetic import make_run, write_study

import flowsim

DATA = Path(__file__).parents[1] / "data"
SAMPLE = Path(__file__).parents[2] / "data" / "sample.h5"  # of format 1, with the status limit


def decode_page(page):
    """Return the data of `page`, with numpy arrays."""
    metadata, buffer = (
        zlib.decompress(base64.b64decode(re.search(f'id="{name}"[^>]*>([^<]*)', page.html)[1]))
        for name in ("metadata", "arrays")
    )

    def decode_array(item):
        if "dtype" not in item:
            return item
        size = int(np.prod(item["shape"]))
        return np.frombuffer(buffer, item["dtype"], size, item["offset"]).reshape(item["shape"])

    return json.loads(metadata, object_hook=decode_array)


def make_large_run(group, width, frame_count, checkpoint_count=2):
    """Make a run on `group` with random shares, norms and weights, which do not compress."""
    rng = np.random.default_rng(0)
    group = flowsim.group(group)
    energies = np.exp(6 * rng.standard_normal((frame_count, width, len(group.class_names))))
    log_time = np.expm1(np.linspace(0, 40, frame_count))
    arrays = {
        "norms": rng.uniform(0.1, 10, (frame_count, width)),
        "checkpoint_log_time": np.expm1(np.linspace(0, 40, checkpoint_count)),
        "weights": rng.uniform(-1, 1, (checkpoint_count, 3, width, group.order)),
    }
    shares = energies / energies.sum(axis=-1, keepdims=True)
    return make_synthetic_run(shares, log_time, group, arrays=arrays)


def write_small_study(directory):
    """Write 2 widths × 2 values of τ × 3 seeds, of which one is missing and one unfinished."""

    def make(settings):
        key = (settings.width, settings.tau, settings.seed)
        if key == (80, 0.2, 2):
            return None
        return make_run(settings, [0.1, 0.4], "unfinished" if key == (80, 0.2, 1) else "limit")

    write_study(directory, {"width": [80, 320], "tau": [0.1, 0.2], "seeds": 3}, make)
    return directory


def make_grokked_run():
    """Return a stored transformer run with the curves of one that groks."""
    run = flowsim.load(DATA / "format-2/transformer.h5")
    rng = np.random.default_rng(0)
    steps = np.arange(0, 1001, 100)
    progress = np.linspace(0, 1, len(steps))
    shape = (len(steps), run.settings.neurons)
    arrays = dict.fromkeys(("train_loss", "validation_loss"), 1.01 - progress) | {
        "step": steps,
        "probe_step": steps,
        "seconds": progress,
        "train_accuracy": np.minimum(5 * progress, 1),
        "validation_accuracy": np.clip(4 * progress - 2, 0, 1),
        "neuron_class": rng.integers(len(run.class_names), size=shape),
        "neuron_share": rng.uniform(0.6, 1, shape),
        "update_rank": rng.uniform(1, 4, (len(steps), 6)),
        "gradient_rank": rng.uniform(1, 4, (len(steps), 6)),
    }
    return replace(run, arrays=run.arrays | arrays, status="horizon")
