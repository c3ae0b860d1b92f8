"""Statistics of a transformer study: when each setting groks, and ratios between settings.

Seeds are the independent units, and means are geometric. A censored run gives only a lower bound on
its grokking point, the step where it was cut off, and means and ratios carry that bound through. It
has no start and no duration, so the means of those cover only the runs that grokked.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from flowsim.grokking.run import GrokRun
from flowsim.studies.results import Cell, find_varying_settings
from flowsim.studies.statistics import Interval, compute_mean_interval, compute_proportion_interval

Row = dict[str, Any]
UNITS = ("steps", "tokens")  # of the grokking point
PHASES = ("fit_steps", "start_steps", "duration_steps")
TUNED_SETTINGS = ("learning_rate", "weight_decay")
DERIVED_COLUMNS = {
    "mlp_neurons": "mlp_width",
    "batch_pairs": "batch_size",
}  # column: source setting
MIN_PLATEAU_FACTOR = 5  # the smallest delay factor that counts as a plateau
_MEDIAN_COLUMNS = (
    *("grokking_start", "duration", "delay", "delay_factor", "plateau_train_accuracy"),
    *("mlp_gradient_rank", "mlp_update_rank"),
)


def find_study_axes(cells: Sequence[Cell]) -> list[str]:
    """List the settings that vary in `cells`, except a rate or decay that the optimizer fixes."""
    settings = [cell.settings for cell in cells]
    optimizer_count = len(group_rows(settings, ["optimizer"]))
    return [
        name
        for name in find_varying_settings(cells)
        if name not in TUNED_SETTINGS
        or len(group_rows(settings, ["optimizer", name])) > optimizer_count
    ]


def is_searched(rows: Sequence[Row], axes: Sequence[str], name: str) -> bool:
    """Test whether the setting `name` varies in `rows` while the untuned `axes` stay fixed."""
    untuned = [axis for axis in axes if axis not in TUNED_SETTINGS]
    return name in axes and len(group_rows(rows, [*untuned, name])) > len(group_rows(rows, untuned))


def group_rows(rows: Sequence[Row], names: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    """Group `rows` by the columns `names`. Return (values, rows) pairs, numbers before text."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)

    def get_sort_key(key: tuple[Any, ...]) -> list[tuple[int, Any]]:
        return [(0, value) if isinstance(value, int | float) else (1, str(value)) for value in key]

    return [
        (dict(zip(names, key, strict=True)), groups[key])
        for key in sorted(groups, key=get_sort_key)
    ]


def build_run_row(run: GrokRun, names: Sequence[str]) -> Row:
    """Build the row of `run`: the settings in `names`, its metrics, `UNITS` and `PHASES`."""
    metrics = run.metrics()
    settings = run.settings.to_dict()
    summary = run.summary()
    # A run that overflowed would not have grokked within its budget either.
    cut_off = run.settings.evaluation_budget if run.status == "failed" else run.last_step
    steps = max(1, cut_off if metrics.point is None else metrics.point)
    phases = metrics.memorised, metrics.start, metrics.duration
    # AdamW's training accuracy can drop repeatedly between the fit and the grokking point.
    fit_step = np.inf if metrics.memorised is None else metrics.memorised
    on_plateau = (fit_step <= run.step) & (run.step <= steps)
    is_early_probe = run.probe_step[1:] <= max(steps, run.probe_step[1:2].sum())
    return {
        **{name: settings[name] for name in (*names, "seed")},
        "mlp_neurons": run.settings.neurons,
        "batch_pairs": run.settings.batch,
        "status": run.status,
        "steps": steps,
        "tokens": steps * (metrics.tokens_per_step or 0),
        # A geometric mean cannot take 0, which only means less than the time between evaluations.
        **{
            name: None if value is None else max(value, run.settings.measure_every)
            for name, value in zip(PHASES, phases, strict=True)
        },
        **metrics.summary(),
        "plateau_train_accuracy": float(run.train_accuracy[on_plateau].mean())
        if on_plateau.any()
        else None,
        "single_frequency_fraction": summary["single_frequency_fraction"],
        **{
            f"mlp_{name}": float(run.arrays[name][1:][is_early_probe, -2:].mean())
            if is_early_probe.any()
            else None
            for name in ("gradient_rank", "update_rank")
        },
    }


def compute_geometric_mean(values: Sequence[float]) -> Interval:
    """Compute the geometric mean of `values`, with its 95% interval."""
    if not values:
        return Interval(np.nan, np.nan, np.nan)
    with np.errstate(over="ignore"):
        return Interval(*np.exp(compute_mean_interval(np.log(values))).tolist())


def estimate_cost(runs: Sequence[Row], unit: str) -> Interval:
    """Estimate the mean grokking point of `runs` in `unit`; a lower bound if one is censored."""
    interval = compute_geometric_mean(get_defined_values(runs, unit))
    return interval._replace(high=np.inf) if _count_censored(runs) else interval


def build_cell_rows(runs: Sequence[Row], names: Sequence[str]) -> Iterator[Row]:
    """Yield the counts and mean costs of `runs` for each combination of the settings `names`."""
    for settings, members in group_rows(runs, names):
        row = settings | {name: members[0][name] for name in DERIVED_COLUMNS}
        row |= {"runs": len(members), "censored": _count_censored(members)}
        row["never_fitted"] = len(members) - len(get_defined_values(members, "memorised"))
        row["plateaus"] = sum(
            factor >= MIN_PLATEAU_FACTOR for factor in get_defined_values(members, "delay_factor")
        )
        for unit in UNITS:
            row |= _make_interval_columns(unit, estimate_cost(members, unit))
        for unit in PHASES:
            row |= _make_interval_columns(
                unit, compute_geometric_mean(get_defined_values(members, unit))
            )
        for name in _MEDIAN_COLUMNS:
            values = get_defined_values(members, name)
            row[f"median_{name}"] = float(np.median(values)) if values else None
        yield row


def has_plateau(cell: Row) -> bool:
    """Test whether all runs of `cell` fit and grok, and the median delay factor is a plateau."""
    is_complete = not (cell["censored"] or cell["never_fitted"])
    return is_complete and (cell["median_delay_factor"] or 0) >= MIN_PLATEAU_FACTOR


def get_defined_values(rows: Sequence[Row], name: str) -> list[float]:
    """Return the values of the column `name` in `rows` that are not None."""
    return [row[name] for row in rows if row[name] is not None]


def build_ratio_rows(
    runs: Sequence[Row], axes: Sequence[str], axis: str, within: Sequence[str]
) -> Iterator[Row]:
    """Yield the cost of `runs` at each value of `axis` over the baseline's, grouped by `within`.

    Runs are paired by their seed and all other `axes`, and a seed's pairs are averaged first. A
    value without a pair has a row too, whose `unmatched` names the settings that prevent one.
    """
    pairing_columns = [*(name for name in axes if name != axis), "seed"]
    for settings, members in group_rows(runs, within):
        levels = group_rows(members, [axis])
        # The baseline of `rank_cap` is "full", which sorts last.
        baseline, baseline_runs = levels.pop(-1 if axis == "rank_cap" else 0)
        partners = {tuple(run[name] for name in pairing_columns): run for run in baseline_runs}
        for level, level_runs in levels:
            pairs = [
                {"seed": run["seed"], "numerator": run, "denominator": partners[key]}
                for run in level_runs
                if (key := tuple(run[name] for name in pairing_columns)) in partners
            ]
            if not pairs and axis in TUNED_SETTINGS:  # a search need not be a full grid
                continue
            row = {"setting": axis, "value": level[axis], "baseline": baseline[axis]}
            unmatched = "" if pairs else _name_unmatched(level_runs, baseline_runs, pairing_columns)
            yield row | settings | _compute_ratio(pairs) | {"unmatched": unmatched}


def _name_unmatched(runs: Sequence[Row], baseline_runs: Sequence[Row], names: Sequence[str]) -> str:
    """List the `names` that differ between the most similar of `runs` and `baseline_runs`."""
    differences = (
        [name for name in names if values[name] != baseline_values[name]]
        for (values, _), (baseline_values, _) in product(
            group_rows(runs, names), group_rows(baseline_runs, names)
        )
    )
    shortest = min(differences, key=len)
    return " and ".join(shortest)


def _compute_ratio(pairs: Sequence[Row]) -> Row:
    """Compute the ratio in each unit. In the `UNITS` it is a bound, or NaN, if a run is censored.

    `<unit>_side` is −1 or 1 if the ratio is below or above 1 at 95% confidence, and otherwise 0.
    """
    numerator_censored = _count_censored([pair["numerator"] for pair in pairs])
    denominator_censored = _count_censored([pair["denominator"] for pair in pairs])
    seeds = [members for _, members in group_rows(pairs, ["seed"])]
    row: Row = {
        "pairs": len(pairs),
        "censored": numerator_censored,
        "baseline_censored": denominator_censored,
    }
    row["seeds"] = len(seeds)
    runs = [pair[role] for pair in pairs for role in ("numerator", "denominator")]
    for unit in UNITS:
        by_seed = [_bound_ratio(members, unit) for members in seeds]
        mean, low, high = compute_geometric_mean([ratio.mean for ratio in by_seed])
        low = 0.0 if denominator_censored else low
        high = np.inf if numerator_censored else high
        below_count = sum(ratio.high < 1 for ratio in by_seed)
        above_count = sum(ratio.low > 1 for ratio in by_seed)
        side = (low > 1) - (high < 1)
        if (
            numerator_censored and denominator_censored
        ):  # no bound holds, so only a sign test remains
            mean = np.nan
            cut_offs = {run[unit] for run in runs if not run["grokked"]}
            # Seeds of unknown order are ties only if both sides have the same cut-off.
            total = below_count + above_count if len(cut_offs) == 1 else len(seeds)
            side = _is_majority(above_count, total) - _is_majority(below_count, total)
        row |= _make_interval_columns(unit, Interval(mean, low, high))
        row |= {f"{unit}_seeds_below_1": below_count, f"{unit}_seeds_above_1": above_count}
        row[f"{unit}_side"] = side
    for unit in PHASES:
        complete = [pair for pair in pairs if pair["numerator"][unit] and pair["denominator"][unit]]
        means = [_average_ratio(members, unit) for _, members in group_rows(complete, ["seed"])]
        row |= _make_interval_columns(unit, compute_geometric_mean(means))
    return row


def _average_ratio(pairs: Sequence[Row], unit: str) -> float:
    return compute_geometric_mean(
        [pair["numerator"][unit] / pair["denominator"][unit] for pair in pairs]
    ).mean


def _bound_ratio(pairs: Sequence[Row], unit: str) -> Interval:
    """The mean ratio of `pairs` at their cut-offs, and the range that censoring leaves for it."""
    mean = _average_ratio(pairs, unit)
    low = 0.0 if _count_censored([pair["denominator"] for pair in pairs]) else mean
    high = np.inf if _count_censored([pair["numerator"] for pair in pairs]) else mean
    return Interval(mean, low, high)


def _is_majority(count: int, total: int) -> int:
    """Return 1 if `count` of `total` seeds shows a probability above ½, and otherwise 0."""
    return int(compute_proportion_interval(count, total).low > 0.5)


def _count_censored(runs: Sequence[Row]) -> int:
    return sum(not run["grokked"] for run in runs)


def _make_interval_columns(unit: str, interval: Interval) -> Row:
    return dict(zip((unit, f"{unit}_ci_low", f"{unit}_ci_high"), interval, strict=True))
