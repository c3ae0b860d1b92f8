"""The transformer's weights: their names, shapes and initial values."""

import numpy as np

from flowsim.grokking.settings import GrokSettings
from flowsim.storage.variables import Variable
from flowsim.support.randomness import make_generator

# A matrix maps its last axis to its first. Head h owns the h-th block of the "attention" axis.
WEIGHTS = {
    "w_embed": Variable(
        ("token", "embedding"), "embedding of the elements, =, and the operator", True
    ),
    "w_position": Variable(("position", "embedding"), "position embedding", True),
    "w_query": Variable(("attention", "embedding"), "queries", True),
    "w_key": Variable(("attention", "embedding"), "keys", True),
    "w_value": Variable(("attention", "embedding"), "values", True),
    "w_output": Variable(("embedding", "attention"), "output of the attention", True),
    "w_in": Variable(("neuron", "embedding"), "input of the MLP", True),
    "w_out": Variable(("embedding", "neuron"), "output of the MLP", True),
    "w_unembed": Variable(("element", "embedding"), "unembedding", True),
    "b_in": Variable(("neuron",), "bias of the neurons, in the nanda architecture", True),
    "b_out": Variable(("embedding",), "bias of the MLP's output, in the nanda architecture", True),
}
HIDDEN_MATRICES = ("w_query", "w_key", "w_value", "w_output", "w_in", "w_out")


def get_weight_shapes(settings: GrokSettings) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight of the architecture in `settings`."""
    sizes = {
        "token": settings.elements + settings.sequence_length - 2,
        "position": settings.sequence_length,
        "embedding": settings.embedding,
        "attention": settings.embedding,
        "neuron": settings.neurons,
        "element": settings.elements,
    }
    return {
        name: tuple(sizes[dimension] for dimension in variable.dimensions)
        for name, variable in WEIGHTS.items()
        if name.startswith("w_") or settings.architecture == "nanda"
    }


def draw_initial_weights(settings: GrokSettings) -> dict[str, np.ndarray]:
    """Draw float32 weights for `settings`, from torch's default distributions or Nanda et al.'s."""
    rng = make_generator(settings.seed)

    def draw_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.startswith("b_"):
            return np.zeros(shape)
        if settings.architecture == "nanda":
            size = settings.elements + 1 if name == "w_unembed" else settings.embedding
            return rng.normal(size=shape) / np.sqrt(size)
        if name in ("w_embed", "w_position"):
            return rng.normal(size=shape)
        return rng.uniform(-1, 1, shape) / np.sqrt(shape[1])

    return {
        name: draw_weight(name, shape).astype(np.float32)
        for name, shape in get_weight_shapes(settings).items()
    }
