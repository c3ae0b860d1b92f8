"""A different subset of the neurons for each run of a batch, as one padded array."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flowsim.support.arrays import Array, copy_array, namespace, to_device_of


@dataclass(frozen=True)
class NeuronSubset:
    """Entry j says that neuron `neurons[j]` of run `runs[j]` is in column `columns[j]`."""

    runs: np.ndarray
    neurons: np.ndarray
    columns: np.ndarray
    width: int  # the most neurons of any run; the others are padded

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Return the subset of the neurons in `mask` (runs, m), in ascending order."""
        runs, neurons = mask.nonzero()
        counts = np.bincount(runs, minlength=len(mask))
        columns = np.arange(len(runs)) - (counts.cumsum() - counts)[runs]
        return cls(runs, neurons, columns, int(counts.max()))

    @classmethod
    def from_index(cls, index: np.ndarray) -> Self:
        """Return the subset of the neurons at `index` (runs, k), which needs no padding."""
        runs, columns = np.divmod(np.arange(index.size), index.shape[1])
        return cls(runs, index.ravel(), columns, index.shape[1])

    def gather(self, whole: Array, padding: float = 0) -> Array:
        """Return the subset (runs, ..., width) of `whole` (runs, ..., m)."""
        runs, neurons, columns = self._get_indices(whole)
        shape = (*whole.shape[:-1], self.width)
        part = namespace(whole).full(shape, padding, dtype=whole.dtype, device=whole.device)
        part[runs, ..., columns] = whole[runs, ..., neurons]
        return part

    def scatter(self, whole: Array, part: Array, in_place: bool = False) -> Array:
        """Return `whole` (runs, ..., m) with the subset replaced by `part`, by default a copy."""
        runs, neurons, columns = self._get_indices(whole)
        result = whole if in_place else copy_array(whole)
        result[runs, ..., neurons] = part[runs, ..., columns]
        return result

    def _get_indices(self, reference: Array) -> tuple[Array, Array, Array]:
        if isinstance(reference, np.ndarray):
            return self.runs, self.neurons, self.columns
        return tuple(to_device_of(np.array([self.runs, self.neurons, self.columns]), reference))
