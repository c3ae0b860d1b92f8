"""The transformer's data: the table of answers, its split, and the batches."""

import numpy as np

from flowsim.grokking.settings import GrokSettings
from flowsim.groups import Group, group
from flowsim.support.randomness import make_generator

# Random streams of a seed. The initial weights use its root stream.
_SPLIT_STREAM = 1
_BATCH_STREAM = 2


def build_answer_table(settings: GrokSettings) -> np.ndarray:
    """Build the answers (n, n) of the task in `settings`, with −1 where a pair has none."""
    if settings.group is not None:
        return np.array(settings.group.table)
    n = settings.elements
    a, b = np.ogrid[:n, :n]
    if settings.task == "division":
        inverses = np.array([0] + [pow(x, -1, n) for x in range(1, n)])
        return np.where(b == 0, -1, a * inverses % n)
    operations = {"addition": np.add, "subtraction": np.subtract, "multiplication": np.multiply}
    return operations[str(settings.task)](a, b) % n


def find_symmetry_group(settings: GrokSettings) -> tuple[Group, np.ndarray]:
    """Return the group of the task in `settings`, and the token of each of its elements.

    For multiplication and division these are the invertible residues. If they are the powers of
    one residue, the least such is the generator, so a class is a frequency of the logarithm.
    """
    n = settings.elements
    if settings.task not in ("division", "multiplication"):
        return settings.group or group(f"C{n}"), np.arange(n)
    units = np.flatnonzero(np.gcd(np.arange(n), n) == 1)
    for root in units.tolist():
        powers = [pow(root, k, n) for k in range(len(units))]
        if len(set(powers)) == len(units):
            return group(f"C{len(units)}"), np.array(powers)
    return group(np.searchsorted(units, np.outer(units, units) % n)), units


def select_train_pairs(table: np.ndarray, settings: GrokSettings) -> np.ndarray:
    """Select the training pairs of `table` (n, n) for `settings`, as a mask of the same shape."""
    rng = make_generator(settings.seed, _SPLIT_STREAM)
    is_train = np.zeros(table.shape, bool)
    is_train.flat[rng.permutation(np.flatnonzero(table >= 0))[: settings.train_size]] = True
    return is_train


def select_batch_indices(settings: GrokSettings, step: int) -> np.ndarray:
    """Return the indices of the training pairs for `settings` at `step`, which counts from 1.

    Each epoch is shuffled, and its remainder skipped. The indices depend only on the seed and the
    step, so a resumed run needs no generator state.
    """
    size = settings.train_size
    batch = settings.batch
    epoch, batch_index = divmod(step - 1, size // batch)
    order = make_generator(settings.seed, _BATCH_STREAM, epoch).permutation(size)
    return order[batch_index * batch : (batch_index + 1) * batch]
