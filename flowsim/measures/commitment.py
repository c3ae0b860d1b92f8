"""When each neuron becomes pure, and whether it stays so."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowsim.measures.purity import is_pure
from flowsim.support.times import format_time

_MAX_EXPONENT = 709.78  # exp overflows a float above it


class Crossings(NamedTuple):
    """Every crossing of 1 − δ by a share, as arrays of equal length.

    A neuron that is pure in the first frame counts as gaining purity there.
    """

    neuron: np.ndarray
    class_index: np.ndarray
    log_time: np.ndarray
    gained: np.ndarray  # False for a loss of purity


class Commitment(NamedTuple):
    """The class that a neuron ends in, and ln(1 + t) of the time from which it stays pure."""

    class_index: int
    class_name: str
    log_time: float

    @property
    def time(self) -> float:
        """t itself, or infinity if it overflows a float."""
        return math.expm1(self.log_time) if self.log_time < _MAX_EXPONENT else math.inf

    def __str__(self) -> str:
        return f"{self.class_name} from t = {format_time(self.log_time)}"


@dataclass(frozen=True, eq=False)
class Commitments:
    """Arrays (m,) over the neurons. Indexing or iterating gives a `Commitment` or None for each.

    Attributes:
        class_index: The class that the neuron is pure for in the last frame, or −1.
        log_time: ln(1 + t) of the time from which it stays pure, or nan.
        first_passage: ln(1 + t) of the time when it is first pure for any class, or nan.
        losses: How often it loses purity after that.
        counts: How many neurons each one represents.
        crossings: The gains and losses of purity from which the other arrays derive.
    """

    class_names: list[str]
    class_index: np.ndarray
    log_time: np.ndarray
    first_passage: np.ndarray
    losses: np.ndarray
    counts: np.ndarray
    crossings: Crossings

    @property
    def committed(self) -> np.ndarray:
        return self.class_index >= 0

    def compute_curves(self, log_time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pure and the committed fractions (times, classes) at increasing `log_time`."""
        events = self.crossings
        is_committed = self.committed

        def accumulate(times: np.ndarray, classes: np.ndarray, changes: np.ndarray) -> np.ndarray:
            steps = np.zeros((len(log_time) + 1, len(self.class_names)), np.int64)
            np.add.at(steps, (np.searchsorted(log_time, times), classes), changes)
            return steps[:-1].cumsum(axis=0) / self.counts.sum()

        changes = np.where(events.gained, 1, -1) * self.counts[events.neuron]
        return (
            accumulate(events.log_time, events.class_index, changes),
            accumulate(
                self.log_time[is_committed],
                self.class_index[is_committed],
                self.counts[is_committed],
            ),
        )

    def __len__(self) -> int:
        return len(self.class_index)

    def __getitem__(self, neuron: int) -> Commitment | None:
        index = int(self.class_index[neuron])
        if index < 0:
            return None
        return Commitment(index, self.class_names[index], float(self.log_time[neuron]))

    def __iter__(self) -> Iterator[Commitment | None]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Commitments: {self.counts[self.committed].sum()} of {self.counts.sum()} neurons>"


def compute_commitments(
    log_time: np.ndarray,
    shares: np.ndarray,
    delta: float,
    class_names: Sequence[str],
    counts: np.ndarray | None = None,
) -> Commitments:
    """Return each neuron's history of purity at the threshold 1 − `delta`.

    `shares` is (frames, m, classes) at `log_time` (frames,), with `class_names` along its last
    axis. `counts` (m,) is the number of neurons that each one represents, by default 1.
    """
    events = _find_crossings(log_time, shares, delta)
    width = shares.shape[1]
    gains = (events.neuron[events.gained], events.log_time[events.gained])
    first_gain, last_gain = np.full((2, width), np.nan)
    np.fmin.at(first_gain, *gains)
    np.fmax.at(last_gain, *gains)
    classes = find_pure_class(shares[-1], delta)
    last_gain[classes < 0] = np.nan
    loss_counts = np.bincount(events.neuron[~events.gained], minlength=width)
    counts = np.ones(width, np.int64) if counts is None else counts
    return Commitments(
        list(class_names), classes, last_gain, first_gain, loss_counts, counts, events
    )


def find_pure_class(shares: np.ndarray, delta: float) -> np.ndarray:
    """Return (...): the class with a share ≥ 1 − `delta` in `shares` (..., classes), or −1."""
    pure = is_pure(shares, delta)
    return np.where(pure.any(axis=-1), pure.argmax(axis=-1), -1)


def _find_crossings(log_time: np.ndarray, shares: np.ndarray, delta: float) -> Crossings:
    """Find where `shares` cross 1 − `delta`, interpolating linearly in ln(1 + `log_time`).

    That coordinate is t near the start and ln ln t in the asymptotic phase, where shares move like
    a power of ln t. Frames are compared one at a time, so no temporary is larger than a frame.
    """
    was_pure = np.zeros(shares.shape[1:], bool)
    changed = []
    for frame in shares:
        pure = is_pure(frame, delta)
        changed.append(np.flatnonzero(pure != was_pure))
        was_pure = pure
    later = np.repeat(np.arange(len(shares)), [len(indices) for indices in changed])
    earlier = np.maximum(later - 1, 0)
    neuron, class_index = np.divmod(np.concatenate(changed), shares.shape[2])

    start = shares[earlier, neuron, class_index]
    end = shares[later, neuron, class_index]
    change = (end - start).astype(float)
    fraction = np.divide(
        1 - float(delta) - start, change, out=np.ones(len(change)), where=abs(change) > 0
    )
    coordinate = np.log1p(log_time)
    times = np.expm1(coordinate[earlier] + fraction * (coordinate[later] - coordinate[earlier]))
    times = np.clip(times, log_time[earlier], log_time[later])
    return Crossings(neuron, class_index, times, is_pure(end, delta))
