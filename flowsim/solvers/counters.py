"""Work counters of a batch of runs."""

from typing import Any, NamedTuple

import numpy as np


class Counters(NamedTuple):
    """Integer arrays (runs,). The field names are keys of a run's `statistics`."""

    evaluations: np.ndarray
    steps: np.ndarray  # accepted ones
    rejected_steps: np.ndarray
    factorisations: np.ndarray
    steps_by_method: dict[str, np.ndarray]

    def add_steps(
        self,
        method: str,
        evaluations: Any,
        steps: Any,
        rejected_steps: Any = 0,
        factorisations: int = 0,
    ) -> "Counters":
        """Return the counters after `steps` of `method`. The increments are scalars or (runs,)."""
        method_steps = self.steps_by_method.get(method)
        if method_steps is None:
            method_steps = np.zeros_like(self.steps)
        return Counters(
            self.evaluations + evaluations,
            self.steps + steps,
            self.rejected_steps + rejected_steps,
            self.factorisations + factorisations,
            self.steps_by_method | {method: method_steps + steps},
        )

    def add_evaluations(self, evaluations: Any) -> "Counters":
        """Return the counters after `evaluations` (scalar or (runs,)) outside any step."""
        return self._replace(evaluations=self.evaluations + evaluations)
