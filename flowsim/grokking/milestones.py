"""Grokking metrics: whether and when an accuracy curve groks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowsim.support.errors import InputError
from flowsim.support.options import make_choice_parser, make_real_parser, parse_setting

GROKKED_ACCURACY = 0.95
MAXIMUM_TOLERANCE = 0.01
MEMORISED_ACCURACY = 0.99

_ROUNDING = 1e-7  # so that 0.99 is within 0.01 of 1, also in float32
_GRID_POINTS = 1000  # points up to the grokking point, on which derivatives are taken
_KERNEL_WIDTH = 0.02  # standard deviation, as a fraction of the steps up to that point
# A rise ends where the slope is below this fraction of its peak. The curvature peaks within that
# range: at half the peak slope for a smoothed corner, and at two thirds for a logistic curve.
_MIN_RELATIVE_SLOPE = 0.25
# A plateau separates two rises if the second starts at this multiple of the first's last step.
_PLATEAU_FACTOR = 3
_MIN_RISE = 0.05  # gain over the best accuracy so far; a smaller rise after a plateau is noise
_LABELS = {
    "memorised": ("memorised", f"training accuracy reaches {MEMORISED_ACCURACY}"),
    "start": ("grokking_start", "grokking start"),
    "point": ("grokking_point", "grokking point"),
    "stable_point": ("stable_point", "stays near the maximum from"),
    "duration": ("duration", "duration (point − start)"),
    "delay": ("delay", f"delay (point − training at {MEMORISED_ACCURACY})"),
}


@dataclass(frozen=True)
class Metrics:
    """Milestones of a curve, in steps. One that was not reached is None.

    Attributes:
        grokked: Whether validation accuracy ever reaches 0.95. If not, the curve is censored at
            `last_step`.
        point: The first evaluation within 0.01 of the maximum validation accuracy.
        stable_point: The evaluation from which accuracy stays that high.
        start: Where the rise to the point begins; see `metrics`.
        memorised: The first evaluation with a training accuracy of at least 0.99.
        point_seconds: The wall time at the point, if it is known.
        source: For a curve from a file, its `columns`, `scale` and `superseded_rows`.
    """

    grokked: bool
    max_accuracy: float
    last_step: float
    point: float | None = None
    stable_point: float | None = None
    start: float | None = None
    memorised: float | None = None
    point_seconds: float | None = None
    tokens_per_step: float | None = None
    source: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def duration(self) -> float | None:
        return None if self.point is None or self.start is None else self.point - self.start

    @property
    def delay(self) -> float | None:
        return None if self.point is None or self.memorised is None else self.point - self.memorised

    @property
    def delay_factor(self) -> float | None:
        """The grokking point divided by the step at which the training set is fitted."""
        return self.point / self.memorised if self.point and self.memorised else None

    def tokens(self, name: str = "point") -> float | None:
        """Return the metric `name` in training tokens."""
        steps = getattr(self, name)
        return None if steps is None or not self.tokens_per_step else steps * self.tokens_per_step

    def summary(self) -> dict[str, Any]:
        """Return every metric in steps and in tokens, as values that strict JSON accepts."""
        keys = {name: key for name, (key, _) in _LABELS.items()} | {"last_step": "last_step"}
        return {
            "grokked": self.grokked,
            "max_validation_accuracy": self.max_accuracy,
            **{key: getattr(self, name) for name, key in keys.items()},
            **{f"{key}_tokens": self.tokens(name) for name, key in keys.items()},
            "delay_factor": self.delay_factor,
            "grokking_point_seconds": self.point_seconds,
            **self.source,
        }

    def describe(self) -> str:
        """Format the metrics as text."""
        verdict = (
            "Grokked" if self.grokked else f"Not grokked by step {self.last_step:,.12g} (censored)"
        )
        lines = [f"{verdict}: validation accuracy reaches {self.max_accuracy:.1%} at best"]
        for name, (_, label) in _LABELS.items():
            if (steps := getattr(self, name)) is not None:
                line = f"  {label:34}{steps:>9,.12g} steps"
                if self.tokens_per_step:
                    line += f"{self.tokens(name):>14,.0f} tokens"
                if name == "point" and self.point_seconds is not None:
                    line += f"{self.point_seconds:>8.1f} s"
                lines.append(line)
        if (factor := self.delay_factor) is not None:
            lines.append(f"  generalising takes {factor:,.1f} times as many steps as fitting")
        if self.grokked and self.stable_point is None:
            lines.append("  the curve ends more than 0.01 below its maximum")
        if self.source:
            column_texts = [
                f"{role} from {name!r}" for role, name in self.source["columns"].items() if name
            ]
            lines.append(f"Read {', '.join(column_texts)}; scale: {self.source['scale']}")
            if count := self.source["superseded_rows"]:
                lines.append(f"Left out {count:,} evaluations that later rows supersede")
        return "\n".join(lines)


def metrics(
    steps: ArrayLike,
    validation_accuracy: ArrayLike,
    train_accuracy: ArrayLike | None = None,
    *,
    tokens_per_step: float | None = None,
    seconds: ArrayLike | None = None,
    scale: str | None = None,
) -> Metrics:
    """Compute the grokking metrics of `validation_accuracy` and `train_accuracy` at `steps`.

    These and the wall times `seconds` have shape (evaluations,). Steps may be uneven, and NaN means
    "not measured at this step". `tokens_per_step` converts steps to tokens. `scale` is "fraction"
    or "percent"; see `to_fractions`.

    The start is the earlier of the steps at which the first and the second derivative of the
    smoothed validation accuracy peak, between the beginning of the steepest rise and the grokking
    point. A jump before the plateau is ignored.
    """
    step_values = _parse_vector("steps", steps)
    if not np.isfinite(step_values).all():
        raise InputError("steps must be finite numbers; remove the rows that have none")
    if len(decreasing := np.flatnonzero(np.diff(step_values) <= 0)):
        previous, current = step_values[decreasing[0] : decreasing[0] + 2]
        raise InputError(
            f"steps must increase, but {current:.12g} follows {previous:.12g}; "
            "give one run, in order"
        )
    accuracies = [_parse_vector("validation accuracy", validation_accuracy, len(step_values))]
    if train_accuracy is not None:
        accuracies.append(_parse_vector("training accuracy", train_accuracy, len(step_values)))
    accuracy, *train = to_fractions(accuracies, scale)[0]
    is_measured = ~np.isnan(accuracy)
    if not is_measured.any():
        raise InputError("the curve has no validation accuracy; give at least one value")
    fields: dict[str, Any] = {}
    if train:
        is_fitted = train[0] >= MEMORISED_ACCURACY - _ROUNDING
        fields["memorised"] = (
            _to_python_number(step_values[is_fitted.argmax()]) if is_fitted.any() else None
        )
    if tokens_per_step is not None:
        token_count = parse_setting(
            "tokens_per_step", tokens_per_step, make_real_parser(0, ends="(]")
        )
        fields["tokens_per_step"] = _to_python_number(token_count)
    wall_times = (
        None
        if seconds is None
        else _parse_vector("seconds", seconds, len(step_values))[is_measured]
    )
    step_values = step_values[is_measured]
    accuracy = accuracy[is_measured]
    max_accuracy = float(accuracy.max())
    if grokked := max_accuracy >= GROKKED_ACCURACY - _ROUNDING:
        is_near_maximum = accuracy >= max_accuracy - MAXIMUM_TOLERANCE - _ROUNDING
        stays_near_maximum = np.logical_and.accumulate(is_near_maximum[::-1])[::-1]
        point = int(is_near_maximum.argmax())
        fields |= {
            "point": _to_python_number(step_values[point]),
            "stable_point": _to_python_number(step_values[stays_near_maximum.argmax()])
            if stays_near_maximum.any()
            else None,
            "start": _to_python_number(
                _find_start(step_values[: point + 1], accuracy[: point + 1])
            ),
            "point_seconds": None if wall_times is None else float(wall_times[point]),
        }
    return Metrics(grokked, max_accuracy, _to_python_number(step_values[-1]), **fields)


def _find_start(steps: np.ndarray, accuracy: np.ndarray) -> float:
    """Return the evaluation nearest to the grokking start, for a curve that ends at its point.

    What comes later is left out, because the recovery from a collapse can be the steepest rise.
    So is what comes before the steepest rise: the small jump while the training pairs are fitted
    can bend more sharply than grokking does.
    """
    from scipy.ndimage import gaussian_filter1d, median_filter  # slow to import

    if len(steps) < 3:
        return steps[0]
    despiked = median_filter(accuracy, 5, mode="nearest")
    grid = np.linspace(steps[0], steps[-1], _GRID_POINTS)
    # A kernel narrower than the evaluations would see only the corners of the interpolation.
    spacing = np.interp(
        despiked[[0, -1]].mean(), np.maximum.accumulate(despiked)[1:], np.diff(steps)
    )
    kernel_width = max(_KERNEL_WIDTH * _GRID_POINTS, spacing / (grid[1] - grid[0]) / 2)
    smooth = gaussian_filter1d(
        np.interp(grid, steps, despiked), kernel_width, mode="nearest", truncate=5
    )
    slope = np.gradient(smooth)
    steepest = int(slope.argmax())
    while (later_peak := _find_rise_after_plateau(smooth, slope, steepest)) is not None:
        steepest = later_peak
    rise_start, _ = _find_rise_ends(slope, steepest)
    start = grid[min(steepest, rise_start + np.gradient(slope)[rise_start:].argmax())]
    return steps[abs(steps - start).argmin()]


def _find_rise_ends(slope: np.ndarray, peak: int) -> tuple[int, int]:
    """Return the indices around `peak` at which `slope` falls below `_MIN_RELATIVE_SLOPE`."""
    flat = np.flatnonzero(slope < _MIN_RELATIVE_SLOPE * slope[peak])
    return int(flat[flat < peak].max(initial=0)), int(flat[flat > peak].min(initial=len(slope) - 1))


def _find_rise_after_plateau(accuracy: np.ndarray, slope: np.ndarray, peak: int) -> int | None:
    """Return the index of the steepest rise that a plateau separates from the rise at `peak`.

    With a commutative operation, fitting the training pairs already answers their mirror images.
    That jump can reach half of the validation pairs, and be steeper than grokking.
    """
    plateau_end = _PLATEAU_FACTOR * _find_rise_ends(slope, peak)[1]
    best_accuracy = np.maximum.accumulate(accuracy)
    is_peak = (slope > 0) & (slope >= np.roll(slope, 1)) & (slope >= np.roll(slope, -1))
    for later_peak in sorted(np.flatnonzero(is_peak).tolist(), key=lambda index: -slope[index]):
        start, end = _find_rise_ends(slope, later_peak)
        if (
            start > max(peak, plateau_end)
            and best_accuracy[end] - best_accuracy[start] >= _MIN_RISE
        ):
            return later_peak
    return None


def _parse_vector(name: str, values: ArrayLike, length: int | None = None) -> np.ndarray:
    try:
        numbers = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a sequence of numbers") from None
    if numbers.ndim != 1 or length not in (None, len(numbers)):
        expected = "one-dimensional" if length is None else f"one number for each of {length} steps"
        raise InputError(f"{name} must be {expected}, not of shape {numbers.shape}")
    return numbers


def to_fractions(
    accuracies: Sequence[np.ndarray],
    scale: str | None,
    percent_flags: Sequence[bool] = (False, False),
) -> tuple[list[np.ndarray], str]:
    """Convert `accuracies` (validation, and optionally training) to fractions.

    Return them with the scale of the validation accuracy. If `scale` is None, both are in percent
    if either exceeds 1 or has its entry of `percent_flags` set. Further flags stand for the other
    accuracies in the same file.
    """
    maxima = [np.nanmax(values, initial=0) / (1 + 10 * _ROUNDING) for values in accuracies]
    is_percent = [maximum > 1 or flag for maximum, flag in zip(maxima, percent_flags, strict=False)]
    has_percent = any(is_percent) or any(percent_flags)
    if scale is not None:
        scale = parse_setting("scale", scale, make_choice_parser("fraction", "percent"))
    elif has_percent and not is_percent[0] and _spans_unit_interval(accuracies[0]):
        raise InputError(
            "another accuracy is in percent, but validation accuracy runs from 0 to 1; "
            "give --scale fraction or --scale percent"
        )
    scale = scale or ("percent" if has_percent else "fraction")
    # A network that trains below 1% does not validate above 10%, so that would be a fraction.
    in_percent = [scale == "percent", is_percent[-1] or (scale == "percent" and maxima[0] < 10)]
    fractions = [
        values / (100 if percent else 1)
        for values, percent in zip(accuracies, in_percent, strict=False)
    ]
    for split, original, values in zip(
        ("validation", "training"), accuracies, fractions, strict=False
    ):
        if len(invalid := original[(values < 0) | (values > 1 + 10 * _ROUNDING)]):
            raise InputError(
                f"{split} accuracy must lie from 0 to 1, or to 100 in percent, not {invalid[0]:g}"
            )
    return fractions, scale


def _spans_unit_interval(accuracy: np.ndarray) -> bool:
    """Test whether `accuracy` rises from near 0 to near 1. A percentage near chance does not."""
    measured = accuracy[~np.isnan(accuracy)]
    return bool(len(measured) and measured[0] < 0.1 and measured.max() >= GROKKED_ACCURACY)


def _to_python_number(number: float) -> float:
    """Convert `number` to an int if it is whole, and otherwise to a float."""
    return int(number) if number == int(number) else float(number)
