"""The public interface of the wide model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowsim.groups import Group
from flowsim.network.description import MAX_ROWS
from flowsim.network.init_setting import create_settings
from flowsim.network.run import Run
from flowsim.network.settings import Settings
from flowsim.network.summary import to_json_value
from flowsim.support.errors import InputError
from flowsim.support.options import (
    DEFAULT_DELTA,
    make_real_parser,
    parse_purity_threshold,
    parse_setting,
)
from flowsim.support.tables import align_columns
from flowsim.wide.blocks import get_kinds
from flowsim.wide.estimates import LEAKAGE, estimate_multiplicity
from flowsim.wide.growing import GrowingCounts, compute_omission_factors, estimate_growing_counts
from flowsim.wide.scope import (
    MAX_GROWING_FRACTION,
    SMALL_GROWING_FRACTION,
    explain_unsupported_settings,
    require_modelled,
)

MAX_WIDTH = 1e100


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What `predict` returns. The arrays have shape (classes,).

    Attributes:
        multiplicity: ν at t = ∞.
        low, high: Where a run's ν should lie. It is an estimate, not a bound.
        limit: ν at infinite width, which is the fraction that is pure at the start.
        growing: The number k of growing neurons that was assumed.
        runs: From how many runs k comes; with none, it is from an empirical formula.
    """

    group: Group
    width: float
    tau: float
    delta: float
    multiplicity: np.ndarray
    low: np.ndarray
    high: np.ndarray
    limit: np.ndarray
    growing: np.ndarray
    runs: int

    @property
    def class_names(self) -> list[str]:
        return self.group.class_names

    @property
    def warnings(self) -> list[str]:
        """Why the model is inaccurate here. The interval is wider to match."""
        reasons = []
        if (fraction := self.growing.sum() / self.width) > SMALL_GROWING_FRACTION:
            reasons.append(f"about {fraction:.0%} of the neurons grow, and the model needs few")
        if self.delta < 3 * LEAKAGE and self.width < math.inf:
            reasons.append("at so strict a δ the model overstates ν, since the classes leak")
        if compute_omission_factors(self.group, min(self.width, MAX_WIDTH), self.tau).min() < 0.1:
            reasons.append("from so small a τ the network may skip a class that it does not need")
        return reasons

    def summary(self) -> dict[str, Any]:
        """Return what `flowsim predict --json` prints. An infinite width is None."""
        scalar_names = ("width", "tau", "delta", "runs", "warnings")
        values = {name: getattr(self, name) for name in scalar_names}
        for name in ("multiplicity", "low", "high", "limit", "growing"):
            values[name] = dict(zip(self.class_names, getattr(self, name), strict=True))
        return to_json_value({"group": self.group.name, "order": self.group.order, **values})

    def describe(self) -> str:
        """Return what `flowsim predict` prints."""
        row_index = np.sort(np.argsort(-self.multiplicity, kind="stable")[:MAX_ROWS])
        columns = [
            ["class", *(self.class_names[k] for k in row_index)],
            [f"ν (δ = {self.delta:g})", *map(_format_fraction, self.multiplicity[row_index])],
        ]
        notes = [f"uncommitted: {max(0, 1 - self.multiplicity.sum()):.4f}"]
        if self.width < math.inf:
            intervals = zip(self.low[row_index], self.high[row_index], strict=True)
            columns += [
                [
                    "interval",
                    *(
                        f"{_format_fraction(low)} to {_format_fraction(high)}"
                        for low, high in intervals
                    ),
                ],
                ["at m = ∞", *map(_format_fraction, self.limit[row_index])],
                ["growing", *(f"{k:,.1f}" for k in self.growing[row_index])],
            ]
            source = f"scaled to {self.runs:,} runs" if self.runs else "by an empirical formula"
            notes += [f"growing neurons: {source}"]
            notes += [f"the interval is wider: {reason}" for reason in self.warnings]
        lines = align_columns(columns)
        if omitted_count := len(self.class_names) - len(row_index):
            lines.append(
                f"... and {omitted_count:,} classes with no larger ν; --json lists them all"
            )
        width = f"{self.width:,.7g}".replace("inf", "∞")
        heading = f"{self.group.name} (order {self.group.order}), width {width}, τ = {self.tau:g}"
        model = "the wide model at t = ∞: a heuristic, not a theorem"
        return "\n".join([heading, model, "", *lines, "", *notes])

    def __repr__(self) -> str:
        return self.describe()


def predict(
    group: Any = Settings.group,
    width: float | str = math.inf,
    delta: float = DEFAULT_DELTA,
    *,
    runs: Iterable[Run] = (),
    **settings: Any,
) -> Prediction:
    """Predict the multiplicities at t = ∞ on `group`, for the purity threshold `delta`.

    `width` may be up to 1e100, or `math.inf`. Of the `settings`, `tau` matters; those for which the
    model does not hold are refused. `runs` of this group, of any width, give the number of growing
    neurons.
    """
    size = parse_setting("width", width, _parse_width)
    delta = parse_setting("delta", delta, parse_purity_threshold)
    parsed = create_settings({"group": group, **settings})
    require_modelled(parsed.to_dict())
    group = parsed.group
    tau = parsed.tau or 0
    observations = _count_growing_neurons(runs, parsed)
    growing = estimate_growing_counts(get_kinds(group), min(size, MAX_WIDTH), tau, observations)
    if growing.sum() > MAX_GROWING_FRACTION * size:
        raise InputError(
            f"about {growing.sum():,.0f} neurons grow on {group.name}, and the wide model "
            f"needs them to be few; width {size:,.0f} is too narrow for it, so simulate it instead"
        )
    deltas = np.array([delta])
    mean, low, high = (
        array[0, :-1] for array in estimate_multiplicity(group, size, tau, growing, deltas)
    )
    limit = estimate_multiplicity(group, math.inf, tau, growing, deltas).mean[0, :-1]
    return Prediction(group, size, tau, delta, mean, low, high, limit, growing, len(observations))


def _parse_width(value: Any) -> float:
    try:
        if str(value).strip().lower() in ("inf", "infinity", "∞"):
            return math.inf
        if (width := make_real_parser(1, MAX_WIDTH)(value)).is_integer():
            return width
    except ValueError:
        pass
    raise ValueError(f"an integer from 1 to {MAX_WIDTH:g}, or inf")


def _count_growing_neurons(runs: Iterable[Run], settings: Settings) -> list[GrowingCounts]:
    """Count them in the `runs` that the model applies to; only at this τ, if any run has it."""
    observations = []
    run_count = 0
    for run in runs:
        if not isinstance(run, Run):
            raise InputError("runs must be runs of the two-layer network, as `read_runs` gives")
        run_count += 1
        has_same_table = np.array_equal(run.group.table, settings.group.table)
        is_modelled = not (
            explain_unsupported_settings(run.settings.to_dict()) or len(run.edit_log_time)
        )
        if has_same_table and is_modelled and run.status == "limit":
            growing = run.shares[-1, run.growing].sum(axis=0)
            observations.append(GrowingCounts(run.settings.width, run.settings.tau or 0, growing))
    if run_count and not observations:
        raise InputError(
            f"none of the {run_count:,} runs followed the flow on {settings.group.name} to its "
            "limit, so they cannot tell how many neurons grow; leave them out"
        )
    return [row for row in observations if row.tau == settings.tau] or observations


def _format_fraction(value: float) -> str:
    return f"{value:.4f}" if value >= 1e-3 or value == 0 else f"{value:.1e}"
