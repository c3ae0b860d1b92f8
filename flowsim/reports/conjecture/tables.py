"""The report's tables. Each is a function from a sample, or a series of them, to tidy rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from flowsim.reports.conjecture.model import get_wide_model
from flowsim.reports.conjecture.run_statistics import BIN_COUNT
from flowsim.reports.conjecture.samples import Sample, predict_by_dimension
from flowsim.runs.record import STATUSES
from flowsim.studies.statistics import Interval, compute_fraction_interval, compute_mean_interval

Row = dict[str, Any]
NO_CLASS = "(none)"


def _build_tidy_rows(axes: dict[str, Sequence[Any]], columns: dict[str, Any]) -> Iterator[Row]:
    """Yield a row for each combination of the labels in `axes`. `columns` broadcast to them."""
    shape = [len(labels) for labels in axes.values()]
    cells = [np.broadcast_to(column, shape).ravel().tolist() for column in columns.values()]
    for labels, *values in zip(product(*axes.values()), *cells, strict=True):
        yield dict(zip([*axes, *columns], [*labels, *values], strict=True))


def make_interval_columns(interval: Iterable[Any], name: str = "mean") -> Row:
    """Map `interval` (mean, low, high) to the columns `name`, ci_low and ci_high."""
    return dict(zip((name, "ci_low", "ci_high"), interval, strict=True))


def make_count_columns(sample: Sample) -> Row:
    """Return the numbers of complete and incomplete runs of `sample` as columns."""
    return {"runs": sample.run_count, "incomplete": sample.incomplete_count}


def tabulate_runs(sample: Sample) -> Iterator[Row]:
    """Yield the row of each seed of `sample`, with the path of its file."""
    for row in sample.rows:
        path = sample.cell.path(row["seed"])
        yield row | {"file": path.relative_to(path.parents[2]).as_posix()}


def tabulate_statuses(sample: Sample) -> Iterator[Row]:
    """Yield one row with the count of each status in `sample`."""
    counts = {name: sample.statuses[name] for name in (*STATUSES, "missing", "unreadable")}
    yield {"seeds": len(sample.rows), **make_count_columns(sample), **counts}


def _make_fraction_columns(sample: Sample, values: np.ndarray) -> Row:
    """Make the columns for the mean of `values` (seeds, 3, ...) and its intervals."""
    interval, floor, ceiling = sample.estimate_mean(values)
    sampling = sample.estimate_sampling_interval(values)
    return {
        **make_interval_columns(np.clip(interval, 0, 1)),
        **make_count_columns(sample),
        "sampling_low": sampling.low,
        "sampling_high": sampling.high,
        "bound_low": floor,
        "bound_high": ceiling,
        "sd": values[:, 0].std(axis=0, ddof=1) if sample.run_count > 1 else np.nan,
    }


def tabulate_multiplicities(sample: Sample) -> Iterator[Row]:
    """Yield ν of `sample` for each δ and class."""
    columns = _make_fraction_columns(sample, sample.get_multiplicities(slice(None))) | {
        "mean_so_far": sample.mean_so_far[:, :-1],
        "initial": compute_mean_interval(sample.arrays["initial"]).mean[:, :-1],
        **{f"{name}_prediction": values for name, values in predict_by_dimension(sample).items()},
    }
    if sample.has_decay:
        live = (part[:, :-1] for part in sample.estimate_live(slice(None)))
        columns |= zip(("live", "live_low", "live_high"), live, strict=True)
    return _build_tidy_rows(
        {"delta": sample.thresholds.deltas, "class": sample.group.class_names}, columns
    )


def tabulate_uncommitted(sample: Sample) -> Iterator[Row]:
    """Yield the uncommitted fraction of `sample` for each δ."""
    columns = _make_fraction_columns(sample, sample.get_uncommitted(slice(None)))
    columns["mean_so_far"] = 1 - sample.mean_so_far[:, -1]
    if sample.has_decay:
        columns["live_pure"] = sample.estimate_live(slice(None)).mean[:, -1]
    return _build_tidy_rows({"delta": sample.thresholds.deltas}, columns)


def estimate_class_means(sample: Sample, quantity: str) -> Interval:
    """Estimate `quantity` for each class of `sample`, over the seeds in which it is defined."""
    values = sample.arrays[quantity]
    if quantity == "growing":
        fractions = compute_fraction_interval(values / sample.neuron_count, sample.neuron_count)
        return Interval(*np.multiply(fractions, sample.neuron_count))
    intervals = [compute_mean_interval(column[~np.isnan(column)]) for column in values.T]
    return Interval(*np.clip(intervals, 0, 1).T)


def tabulate_classes(sample: Sample) -> Iterator[Row]:
    """Yield the energy, growing neurons, spectral weight and AUC of each class of `sample`."""
    names = [*sample.group.class_names, NO_CLASS]
    for quantity in ("energy", "growing", "spectral_weight", "auc"):
        if quantity != "growing" or (sample.settings and sample.settings.training.has_frozen_limit):
            defined = (~np.isnan(sample.arrays[quantity])).sum(axis=0)
            columns = (
                make_interval_columns(estimate_class_means(sample, quantity))
                | make_count_columns(sample)
                | {"runs": defined}
            )
            yield from _build_tidy_rows(
                {"quantity": [quantity], "class": names[: len(defined)]}, columns
            )


def count_values(sample: Sample, column: str) -> Counter[tuple[Any, bool]]:
    """Count the complete runs of `sample` by (value of `column`, collapsed).

    The key set of a network that collapsed is the direction in which its logits vanish.
    """
    return Counter((row[column], row["collapsed"]) for row in sample.rows if row["complete"])


def format_key_set(keys: str, collapsed: bool) -> str:
    """Format the key set `keys`, with a suffix if the network `collapsed`."""
    return f"{keys}, collapsed" if collapsed else keys


def _tabulate_distribution(sample: Sample, column: str, threshold: str) -> Iterator[Row]:
    for (value, collapsed), count in count_values(sample, column).most_common():
        row = {threshold: getattr(sample.thresholds, threshold), column: value}
        row |= {"collapsed": collapsed, "count": count}
        yield (
            row
            | make_interval_columns(sample.estimate_probability(count), "probability")
            | make_count_columns(sample)
        )


def count_pair_events(sample: Sample) -> dict[str, tuple[int, int]]:
    """Return (occurrences, eligible runs) of each event, for a `sample` of width 2."""
    pure = np.rint(2 * sample.get_multiplicities()[:, 0])
    same = int((pure.max(axis=1) == 2).sum())
    both = int((pure.sum(axis=1) == 2).sum())
    return {
        "both pure": (both, sample.run_count),
        "same class": (same, sample.run_count),
        "same class, given both pure": (same, both),
        "same largest share": (int((sample.arrays["leading"] == 2).sum()), sample.run_count),
    }


def tabulate_pairs(sample: Sample) -> Iterator[Row]:
    """Yield the probability of each event of two neurons, if `sample` has width 2."""
    for event, (count, total) in count_pair_events(sample).items() if sample.width == 2 else ():
        row = {"delta": sample.thresholds.delta, "event": event, "count": count, "among": total}
        yield (
            row
            | make_interval_columns(sample.estimate_probability(count, total), "probability")
            | make_count_columns(sample)
        )


def tabulate_initial_shares(sample: Sample) -> Iterator[Row]:
    """Yield the probability of ending pure in `sample`, by class and decile of initial share."""
    if sample.run_count and sample.width >= BIN_COUNT:
        axes = {"tenth": range(1, BIN_COUNT + 1), "class": sample.group.class_names}
        bin_size = sample.neuron_count / BIN_COUNT
        columns = make_interval_columns(
            compute_fraction_interval(sample.arrays["by_initial_share"], bin_size)
        )
        yield from _build_tidy_rows(axes, columns | make_count_columns(sample))


def tabulate_commitment(sample: Sample) -> Iterator[Row]:
    """Yield the committed and pure fractions of `sample`, by time and class."""
    if sample.run_count:
        axes = {"log_time": sample.curve_times.tolist(), "class": sample.group.class_names}
        columns = make_interval_columns(
            compute_fraction_interval(sample.arrays["curves"][:, 1], sample.neuron_count),
            "committed",
        )
        columns["pure"] = sample.arrays["curves"][:, 0].mean(axis=0)
        yield from _build_tidy_rows(axes, columns | make_count_columns(sample))


def tabulate_extrapolation(series: Sequence[Sample]) -> Iterator[Row]:
    """Yield the model's limit for `series`. It is a closed form, so its interval has no width."""
    model = get_wide_model(series)
    names = [*series[0].group.class_names, NO_CLASS]
    limits = np.column_stack([model.limit[:, :-1], 1 - model.limit[:, -1]])
    follows = model.is_followed[:, None]
    values = np.where(follows, limits.astype(object), np.array(None))
    columns = make_interval_columns([values] * 3) | {
        "follows_model": np.where(follows, "yes", "no" if model.tested_samples else "untested"),
        "misfit": model.misfit,
        "widths": " ".join(str(sample.width) for sample in model.tested_samples),
    }
    return _build_tidy_rows({"delta": series[0].thresholds.deltas, "class": names}, columns)


TABLES_OF_ALL_SAMPLES: dict[str, Callable[[Sample], Iterator[Row]]] = {
    "runs": tabulate_runs,
    "statuses": tabulate_statuses,
}
# These need the group, which only a started run provides.
TABLES_OF_STARTED_SAMPLES: dict[str, Callable[[Sample], Iterator[Row]]] = {
    "multiplicities": tabulate_multiplicities,
    "uncommitted": tabulate_uncommitted,
    "classes": tabulate_classes,
    "key_sets": lambda sample: _tabulate_distribution(sample, "key_set", "epsilon"),
    "spectral_counts": lambda sample: _tabulate_distribution(sample, "spectral_count", "delta"),
    "pairs": tabulate_pairs,
    "initial_shares": tabulate_initial_shares,
    "commitment": tabulate_commitment,
}
