"""The statistics of each run that the neighbouring problems need."""

from collections.abc import Callable
from operator import methodcaller

import numpy as np

from flowsim.measures.outcomes import ALIGNS, DIES, MEMORISES, Outcomes
from flowsim.measures.purity import is_pure
from flowsim.network.outcomes import allows_inactive_neurons
from flowsim.network.run import Run

STATES = ("inactive at the start", "inactive", "pure", "mixed", "mixed and live")
EVENTS: dict[int, dict[str, Callable[[Outcomes], bool | None]]] = {  # by width
    1: {outcome: methodcaller("every", outcome) for outcome in (DIES, ALIGNS, MEMORISES)},
    2: {"both align": methodcaller("every", ALIGNS), "align with one class": Outcomes.same_class},
}


def compute_neighbour_statistics(run: Run, deltas: list[float]) -> dict[str, np.ndarray]:
    """Compute the statistics that apply to `run`, at the purity thresholds `deltas`.

    events (deltas, events): 1 or 0 for each of the width's `EVENTS`, and nan if it is undecided.
    purity (m,): each neuron's largest share at the end.
    starts_active (): whether every neuron is active at the start.
    states (3, deltas, states): the fraction of neurons in each of `STATES`, with its lower and
        upper bound from the shares' error. Only active neurons count as pure or mixed.
    """
    statistics = {}
    if events := EVENTS.get(run.settings.width):
        occurred = [
            [test(outcomes) for test in events.values()] for outcomes in map(run.outcomes, deltas)
        ]
        statistics["events"] = np.array(occurred, float)
        statistics["purity"] = run.shares[-1].max(axis=-1)
        statistics["starts_active"] = np.array(not run.inactive(0).any())
    if allows_inactive_neurons(run.settings.activation):
        statistics["states"] = np.stack(
            [_compute_state_fractions(run, delta) for delta in deltas], axis=1
        )
    return statistics


def _compute_state_fractions(run: Run, delta: float) -> np.ndarray:
    inactive_at_start = run.inactive(0)
    inactive_at_end = run.inactive()
    purity = run.shares[-1].max(axis=-1)
    errors = np.outer([0, 1, -1], run.share_error)
    pure = is_pure(purity - errors, delta) & ~inactive_at_end
    mixed = ~is_pure(purity + errors, delta) & ~inactive_at_end
    live = ~run.arrays.get("decayed", np.False_)
    return np.stack(
        np.broadcast_arrays(inactive_at_start, inactive_at_end, pure, mixed, mixed & live), -1
    ).mean(axis=1)
