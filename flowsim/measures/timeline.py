"""A time scale from t = 0 to 10^(10^100), for figures and for grids that runs share.

Times are given as log_time = ln(1 + t). `unit` is the time scale of the first change in loss, and
s = ln(1 + t / unit). A short run is laid out by t, and a longer one by s. Past t = 1e20 the scale
stays nearly logarithmic for the first decades and then compresses smoothly: the position is
asinh(asinh(asinh(s / ln 1e5))).
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from flowsim.support.times import LN10

_MAX_LINEAR_UNITS = 300  # up to this many units, t itself shows the start well enough
_MAX_UNCOMPRESSED_LOG_TIME = 20.001 * LN10
_COMPRESSION_SCALE = 5 * LN10  # gives the asymptotic phase about half of the scale
_MIN_LOG_LOSS_CHANGE = 0.1  # the first change of ln L by this much sets the unit
_MIN_UNIT_EXPONENT = -12
_MAX_POSITION = 2.65  # of a compressed scale; the inverse map overflows beyond it


@dataclass(frozen=True)
class Timeline:
    """The map between log_time and the position along an axis."""

    end: float  # log_time
    unit: float = 1.0

    @classmethod
    def from_frames(cls, log_time: Any, log_loss: np.ndarray | None = None) -> Self:
        """Return the scale up to the largest `log_time` (frames,), or to t = 1 if that is 0.

        The unit is 1, or the power of ten before `log_loss` (frames,) first changes if that is
        earlier.
        """
        end = max(float(np.max(log_time)), 0) or math.log(2)
        changed_times = (
            [] if log_loss is None else log_time[abs(log_loss - log_loss[0]) > _MIN_LOG_LOSS_CHANGE]
        )
        first_change = min([1, *(np.expm1(min(time, 1)) for time in changed_times if time > 0)])
        return cls(end, 10.0 ** max(math.floor(math.log10(first_change)), _MIN_UNIT_EXPONENT))

    def __or__(self, other: Self) -> Self:
        """Return the scale that covers both this one and `other`."""
        return type(self)(max(self.end, other.end), min(self.unit, other.unit))

    @property
    def is_linear(self) -> bool:
        return self.end <= math.log1p(_MAX_LINEAR_UNITS * self.unit)

    @property
    def is_compressed(self) -> bool:
        return self.end > _MAX_UNCOMPRESSED_LOG_TIME

    def get_position(self, log_time: Any) -> Any:
        """Return the position along the axis of each `log_time`."""
        if self.is_linear:
            return np.expm1(np.minimum(log_time, 700))
        s = _rescale_log_time(log_time, 1 / self.unit)
        return (
            np.arcsinh(np.arcsinh(np.arcsinh(s / _COMPRESSION_SCALE))) if self.is_compressed else s
        )

    def log_time(self, position: Any) -> Any:
        """Return ln(1 + t) at each `position` along the axis."""
        if self.is_linear:
            return np.log1p(np.maximum(position, -0.99))
        if self.is_compressed:
            position = _COMPRESSION_SCALE * np.sinh(
                np.sinh(np.sinh(np.clip(position, -_MAX_POSITION, _MAX_POSITION)))
            )
        return _rescale_log_time(position, self.unit)

    def build_grid(self, count: int) -> np.ndarray:
        """Return `count` values of log_time that are equally spaced along the axis."""
        positions = np.linspace(0, self.get_position(self.end), count)[:-1]
        return np.append(self.log_time(positions), self.end)


def _rescale_log_time(x: Any, factor: float) -> Any:
    """Return ln(1 + `factor` · t) for `x` = ln(1 + t), without overflow; odd in x, for panning."""
    return x + np.sign(x) * np.log1p((1 - factor) * np.expm1(-np.abs(x)))


def interpolate_frames(times: np.ndarray, values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Interpolate `values` (frames, ...) at `times` (frames,) linearly onto `grid` (points,).

    The result is constant outside `times`. Of two frames at one time, the first applies before that
    time and the second from it.
    """
    later = np.minimum(np.searchsorted(times, grid, side="right"), len(times) - 1)
    earlier = np.maximum(later - 1, 0)
    gap = times[later] - times[earlier]
    fraction = np.divide(grid - times[earlier], gap, out=np.ones(len(grid)), where=gap > 0)
    fraction = fraction.clip(0, 1).reshape(-1, *[1] * (values.ndim - 1))
    with np.errstate(invalid="ignore"):  # a loss of 0 has no logarithm
        return (1 - fraction) * values[earlier] + fraction * values[later]
