"""The report's tables on the neighbouring problems. A sample has rows only in those that apply."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from flowsim.measures import key_orbits
from flowsim.measures.outcomes import DIES
from flowsim.measures.spectrum import find_key_set
from flowsim.network.outcomes import allows_inactive_neurons
from flowsim.reports.conjecture.neighbour_statistics import EVENTS, STATES
from flowsim.reports.conjecture.samples import Sample
from flowsim.reports.conjecture.tables import Row, make_count_columns, make_interval_columns
from flowsim.studies.statistics import (
    compute_bounded_fraction,
    compute_multinomial_p_value,
    compute_proportion_interval,
)

_MAX_KEY_SETS = 2000  # of one size; with more, an orbit would rarely occur twice
_MIN_PRIME = 11  # below it, each size has one orbit


def _make_columns(sample: Sample, name: str, *interval: float) -> Row:
    return make_interval_columns(map(float, interval), name) | make_count_columns(sample)


def tabulate_outcomes(sample: Sample) -> Iterator[Row]:
    """Yield the probability of each outcome in a `sample` of width 1 or 2.

    Seeds with an inactive neuron at the start are dropped, which conditions on an active start.
    Incomplete runs are undecided, and the limits allow either outcome in an undecided run.
    """
    if "events" not in sample.arrays:
        return
    events = sample.arrays["events"][sample.arrays["starts_active"]]
    purity = sample.arrays["purity"][sample.arrays["starts_active"]]
    purity_columns = (
        {"median_purity": np.median(purity), "max_purity": purity.max()} if purity.size else {}
    )
    total = len(events) + sample.incomplete_count
    for (index, column), count in np.ndenumerate((events == 1).sum(axis=0)):
        event = list(EVENTS[sample.width])[column]
        if event == DIES and not allows_inactive_neurons(sample.cell.settings["activation"]):
            continue
        undecided = int(np.isnan(events[:, index, column]).sum()) + sample.incomplete_count
        lower, upper = (
            compute_proportion_interval(count + extra, total) for extra in (0, undecided)
        )
        yield {
            "delta": sample.thresholds.deltas[index],
            "event": event,
            "count": int(count),
            "undecided": undecided,
            "among": total,
            **purity_columns,
        } | _make_columns(sample, "probability", lower.mean, lower.low, upper.high)


def tabulate_activity(sample: Sample) -> Iterator[Row]:
    """Yield the fraction of the ReLU neurons of `sample` in each state, for each δ."""
    if "states" not in sample.arrays:
        return
    states = sample.arrays["states"]
    intervals = np.stack(sample.estimate_mean(states).interval, axis=-1)
    for (index, column), count in np.ndenumerate((states[:, 1] > 0).sum(axis=0)):
        row = {"delta": sample.thresholds.deltas[index], "state": STATES[column]}
        yield (
            row
            | _make_columns(sample, "mean", *intervals[index, column])
            | {"runs_with_one": count}
        )


def tabulate_orbits(sample: Sample) -> Iterator[Row]:
    """Yield the key sets of `sample` by size and orbit, with a test of uniformity.

    Only a group of prime order has rows.
    """
    p = sample.group.order
    frequencies = key_orbits.compute_frequencies(sample.group)
    if frequencies is None or p < _MIN_PRIME:
        return
    names = dict(zip(frequencies.tolist(), sample.group.class_names, strict=True))
    complete = [row for row in sample.rows if row["complete"]]
    orbit_counts: dict[tuple[bool, int], Counter[key_orbits.Frequencies]] = defaultdict(Counter)
    for row, weights in zip(complete, sample.arrays["spectral_weight"], strict=True):
        keys = frequencies[find_key_set(weights, sample.thresholds.epsilon)]
        orbit_counts[row["collapsed"], len(keys)][
            key_orbits.find_orbit_representative(keys, p)
        ] += 1
    for (collapsed, size), counts in sorted(orbit_counts.items()):
        set_count = math.comb(len(names), size)
        total = counts.total()
        uniform: dict[key_orbits.Frequencies, float] = {}
        if set_count <= _MAX_KEY_SETS:
            uniform = {
                key_orbit: n / set_count
                for key_orbit, n in key_orbits.count_orbit_sizes(p, size).items()
            }
        p_value = math.nan
        if len(uniform) > 1:
            p_value = compute_multinomial_p_value(
                [counts[key_orbit] for key_orbit in uniform], list(uniform.values())
            )
        for orbit in uniform or sorted(counts):
            yield {
                "epsilon": sample.thresholds.epsilon,
                "collapsed": collapsed,
                "size": size,
                "orbit": "{" + ", ".join(names[k] for k in orbit) + "}",
                "count": counts[orbit],
                "among": total,
                "uniform": uniform.get(orbit),
                "p_value": p_value,
            } | _make_columns(
                sample, "probability", *sample.estimate_probability(counts[orbit], total)
            )


def tabulate_sparsity(sample: Sample) -> Iterator[Row]:
    """Yield the mean spectral count of `sample`, also divided by the order of the group."""
    order = sample.group.order
    classes = len(sample.group.class_names)
    complete = [row for row in sample.rows if row["complete"]]
    fractions = np.outer([row["spectral_count"] for row in complete], np.ones(3)) / classes
    count = classes * np.array(
        compute_bounded_fraction(fractions, classes, sample.incomplete_count).interval
    )
    yield (
        {"delta": sample.thresholds.delta, "order": order, "classes": classes}
        | dict(zip(("count", "count_low", "count_high"), count.tolist(), strict=True))
        | _make_columns(sample, "over_order", *count / order)
        | {"collapsed": sum(row["collapsed"] for row in complete)}
    )


TABLES: dict[str, Callable[[Sample], Iterator[Row]]] = {
    "outcomes": tabulate_outcomes,
    "activity": tabulate_activity,
    "key_orbits": tabulate_orbits,
    "sparsity": tabulate_sparsity,
}
