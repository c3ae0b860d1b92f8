"""Creating a new run: its initial weights, its training pairs and its first frame."""

import numpy as np

from flowsim.network.frames import compute_frame
from flowsim.network.run import Run
from flowsim.network.settings import Settings
from flowsim.support.errors import InputError
from flowsim.support.randomness import make_generator
from flowsim.support.threads import configure_numerics


def draw_initial_weights(settings: Settings) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """(3, m, n), and the run's variables that describe the neurons if they are weighted.

    Plain ones are drawn neuron by neuron, so that a wider network extends a narrower one.
    """
    if settings.init and settings.init.value:
        counts = settings.counts
        return settings.init.value[0], {"counts": counts.value[0]} if counts else {}
    if settings.tau is None:
        raise InputError("tau is None, which stands for given weights; give init, or a number")
    random = make_generator(settings.seed, 0)
    group = settings.group
    variables = {}
    if settings.sample:
        from flowsim.wide.sampling import draw_sample  # other runs do not wait for SciPy

        with configure_numerics():
            sample = draw_sample(group, settings.width, settings.sample, random)
        draws = sample.weights
        variables = {"counts": sample.counts, "sample_imbalance": sample.imbalance}
    else:
        draws = random.standard_normal((settings.width, 3, group.order)).transpose(1, 0, 2)
    outer = settings.tau if settings.tau_out is None else settings.tau_out
    return np.reshape([settings.tau, settings.tau, outer], (3, 1, 1)) * draws, variables


def select_training_pairs(settings: Settings) -> np.ndarray:
    """Return the mask (n, n) of the training pairs of `settings`.

    The pairs that `init` was trained on are chosen first, so that they do not become test pairs.
    """
    if settings.train_pairs:
        return settings.train_pairs.value[0]
    n = settings.group.order
    rank = make_generator(settings.seed, 1).permutation(n * n).reshape(n, n)
    if settings.init and (trained := settings.init.value[1]) is not None:
        rank = rank - n * n * trained
    return rank < np.sort(rank, axis=None)[settings.training_pairs]


def start(settings: Settings) -> Run:
    """Return the run of `settings` at t = 0."""
    dynamics = settings.training
    group = settings.group
    width = settings.neurons
    weights, variables = draw_initial_weights(settings)
    weights = dynamics.prepare_weights(weights)
    arrays = {
        "table": group.table,
        "element_name": np.array(group.elements),
        "class": np.array(group.class_names),
        "characters": group.characters,
        "vector": np.array(["u", "v", "w"]),
        "log_time": np.zeros(1),
        "checkpoint_log_time": np.zeros(1),
        "weights": weights[None],
        "growing": np.ones(width, bool),
        "decayed": np.zeros(width, bool),
        "share_error": np.zeros(width),
        **variables,
    }
    if settings.train_pairs or settings.train_fraction < 1:
        arrays["train_pairs"] = select_training_pairs(settings)
    return Run(settings, arrays | compute_frame(dynamics, weights, arrays))
