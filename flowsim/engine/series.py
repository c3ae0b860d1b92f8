"""Bounded time series for a batch of runs."""

from collections.abc import Mapping

import numpy as np

from flowsim.support.arrays import Array, is_on_host, to_device_of

POSITION_RESOLUTION = 2.0**-36  # positions are integer multiples of it, so their sums are exact
_INITIAL_SLOT_COUNT = 32
_GROWTH_FACTOR = 3
_SPARE_BYTES = 4e6  # for one run's entries beyond the capacity, so that decimation is rare
_MAX_SPARE_SLOTS = 24
_KEEP = np.iinfo(np.int16).max  # the level of an entry that is never dropped


class DecimatedSeries:
    """For each run, at most `capacity` entries of named arrays, on the host or on a device.

    Each entry has an integer *position*, which increases along a run. Its *level* is the size of
    the coarsest cell of a binary grid in which it is the first entry. The entries with the highest
    levels are kept, along with the first and the last, so they are evenly spaced within a factor
    of two. The result does not depend on how the entries were grouped when they were appended.
    """

    def __init__(self, run_count: int, capacity: int) -> None:
        self._capacity = capacity
        self._buffers: dict[str, Array] = {}  # each (slots, runs, ...); entries never move
        self._slots = np.zeros((run_count, 0), int)  # each run's entries in order, then free slots
        self._levels = np.zeros((run_count, 0), np.int16)  # in the same order
        self._lengths = np.zeros(run_count, int)
        self._max_slot_count = 0
        self.last_positions = np.zeros(run_count, int)

    def append(
        self,
        runs: np.ndarray,
        ranks: np.ndarray,
        entries: Mapping[str, Array],
        positions: np.ndarray,
    ) -> None:
        """Add k `entries` (arrays (k, ...)) at `positions` (k,).

        `runs` (k,) gives each entry's run. Those of one run are adjacent, and numbered by `ranks`.
        """
        columns = self._lengths[runs] + ranks
        if columns.max() >= self._slots.shape[1]:
            self._make_room(runs, ranks, entries)
            columns = self._lengths[runs] + ranks
        slots = self._slots[runs, columns]
        for name, buffer in self._buffers.items():
            if type(buffer) is np.ndarray:
                buffer[slots, runs] = entries[name]
            else:
                buffer[to_device_of(slots, buffer), to_device_of(runs, buffer)] = entries[name]
        previous = np.where(
            ranks, positions[np.arange(-1, len(runs) - 1)], self.last_positions[runs]
        )
        self._levels[runs, columns] = np.frexp(positions ^ previous)[1]
        np.maximum.at(self.last_positions, runs, positions)
        np.maximum.at(self._lengths, runs, columns + 1)

    def get_last(self, runs: np.ndarray, name: str) -> np.ndarray:
        """Return the host array `name` (k, ...) of the last entry of each of the `runs` (k,)."""
        return self._buffers[name][self._slots[runs, self._lengths[runs] - 1], runs]

    def get_columns(self, run: int) -> dict[str, Array]:
        """Return a copy of the entries of `run`, as arrays (entries, ...) in order."""
        slots = self._slots[run, : min(self._lengths[run], self._capacity)]
        return {
            name: buffer[to_device_of(slots, buffer), run] for name, buffer in self._buffers.items()
        }

    def decimate(self, runs: np.ndarray) -> None:
        """Reduce each of the distinct `runs` to the capacity. `get_columns` requires this."""
        runs = runs[self._lengths[runs] > self._capacity]
        if not len(runs):
            return
        lengths = self._lengths[runs]
        rows = np.arange(len(runs))[:, None]
        priorities = np.where(
            np.arange(self._slots.shape[1]) < lengths[:, None], self._levels[runs], -1
        )
        priorities[:, 0] = _KEEP
        priorities[rows[:, 0], lengths - 1] = _KEEP
        order = np.argsort(-priorities, axis=1, stable=True)
        order[:, : self._capacity].sort(axis=1)
        self._slots[runs] = self._slots[runs][rows, order]
        self._levels[runs] = self._levels[runs][rows, order]
        self._lengths[runs] = self._capacity

    def _make_room(self, runs: np.ndarray, ranks: np.ndarray, entries: Mapping[str, Array]) -> None:
        slot_count = self._slots.shape[1]
        if not slot_count:
            entry_bytes = sum(values.nbytes for values in entries.values()) / len(runs)
            spare_count = max(1, min(_MAX_SPARE_SLOTS, int(_SPARE_BYTES // entry_bytes)))
            self._max_slot_count = self._capacity + spare_count
        if slot_count >= self._max_slot_count:
            self.decimate(runs[ranks == 0])
        required_count = (self._lengths[runs] + ranks).max() + 1
        if required_count <= slot_count:
            return
        new_count = min(max(_INITIAL_SLOT_COUNT, _GROWTH_FACTOR * slot_count), self._max_slot_count)
        new_count = max(new_count, required_count)
        run_count = len(self._lengths)
        for name, values in entries.items():
            shape = (new_count, run_count, *values.shape[1:])
            buffer = (
                np.empty(shape, values.dtype) if is_on_host(values) else values.new_empty(shape)
            )
            if slot_count:
                buffer[:slot_count] = self._buffers[name]
            self._buffers[name] = buffer
        new_slots = np.tile(np.arange(slot_count, new_count), (run_count, 1))
        self._slots = np.hstack([self._slots, new_slots])
        self._levels = np.hstack([self._levels, np.zeros(new_slots.shape, np.int16)])
