"""The work of a run, counted in evaluations of its full gradient.

Seconds come from timing the job itself; this model gives only the completed fraction. A flow has an
early phase at full width. It may continue with an asymptotic phase, which mostly steps the fast
partition, and with a limit phase.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flowsim.flow.tolerances import ASYMPTOTIC_START, SHORT_RANGE_END
from flowsim.models.network import LOSS_WIDTH
from flowsim.network.resources import count_weight_bytes, get_capacity
from flowsim.network.settings import Settings


@dataclass(frozen=True)
class Constants:
    """The fitted constants. `python scripts/calibrate_estimate.py` prints new values."""

    early_evaluations: float = 660  # at order 12 and τ = 0.1
    early_order_exponent: float = 0.74
    early_time_exponent: float = 1.6  # of ln(1 + ln(1 + t))
    small_tau_factor: float = 4.1  # per decade below 0.1, for saddles
    large_tau_factor: float = 2.4  # per decade above it, for sharp turns
    decay_factor: float = 34  # this and the next two are for flows whose neurons do not freeze
    nonsmooth_factor: float = 90
    smooth_factor: float = 18
    onset_log_time: float = 6.3  # the ln t from which those three apply in full
    independent_factor: float = 2.4  # for independent neurons
    fast_evaluations: float = 9300  # of the fast partition in a whole asymptotic phase, at order 12
    fast_order_exponent: float = 0.12
    limit_evaluations: float = 7600  # of the fast partition in the limit phase, at order 12
    limit_order_exponent: float = 0.25
    fast_neurons_per_term: float = 1.9  # per term of the classes' matrix products
    full_evaluations: float = 150  # at full width, until the fast partition is small, at m·τ³ = 1
    full_size_exponent: float = 0.21  # of m·τ³: in a lazy network the partitions separate slowly
    weighted_evaluations: float = 670  # more at full width, per factor e in width / sample
    overhead: float = 1200000  # of an evaluation, in multiplications
    fast_overhead: float = 74000  # likewise for the fast partition, whose stages are compiled


class _AsymptoticWork(NamedTuple):
    """The work from the start of the asymptotic phase to t = ∞, in full evaluations."""

    fast: float = 0.0  # on the fast partition
    full: float = 0.0  # on all neurons
    limit: float = 0.0  # in the limit phase


FITTED = Constants()
_SEPARATED_LOG_TIME = 1e5  # the ln t by which the fast partition is small
_FINAL_LOG_TIME = 1e40  # the ln t by which the asymptotic phase has ended
_MAX_LAZINESS = 100  # beyond this factor from 1, m·τ³ no longer changes the work
# These exponents of the tolerance follow from the orders of the methods.
_ASYMPTOTIC_TOLERANCE_EXPONENT = 0.6
_EARLY_TOLERANCE_EXPONENT = 0.1
_MAX_TAU_DECADES = 2  # further decades only lengthen a plateau, which costs little
# Within these limits, a probe takes several steps in a second or two.
_PROBE_MULTIPLICATIONS = 1e8
_PROBE_WEIGHT_COUNT = 4e5
_MIN_PROBE_WIDTH = 256
_PROBE_GROUP = "C60"
_SIZE_DEPENDENT_SETTINGS = ("init", "train_pairs", "observe")
_MAX_PREDICTABLE_UPDATES = 20_000  # in more, an optimizer may converge even without decay
_MIN_TAU = 0.001  # this and _MAX_TAU span the values at which the model was checked
_MAX_TAU = 3.0
# The typical numbers of frames in each phase.
_EARLY_FRAMES = 90
_ASYMPTOTIC_FRAMES = 150


class CostModel:
    """`early` and `asymptotic` are the evaluations before and from the asymptotic phase."""

    def __init__(self, settings: Settings, constants: Constants = FITTED) -> None:
        dynamics = settings.training
        self._settings = settings
        self._fit = constants
        self._has_frozen_limit = dynamics.has_frozen_limit
        self._is_discrete = dynamics.is_discrete
        self._end_log_time = settings.log_horizon
        early_end = ASYMPTOTIC_START if self._has_frozen_limit else SHORT_RANGE_END
        self.early = self._estimate_early_work(min(self._end_log_time, early_end))
        self._work = self._estimate_total_work() if self._has_frozen_limit else _AsymptoticWork()
        self.asymptotic = self._estimate_asymptotic_work(self._end_log_time)
        if self._end_log_time == math.inf:
            self.asymptotic += self._work.limit

    @property
    def evaluations(self) -> float:
        return min(self.early + self.asymptotic, self._settings.evaluation_budget)

    def estimate_progress(
        self,
        time: float,
        margin: float,
        spent: int,
        max_evaluations: float,
        limit_evaluations: int | None,
    ) -> float:
        """Return the completed fraction of a run at ln(1 + t) = `time`, with that `margin`.

        It has `spent` evaluations of `max_evaluations`, and `limit_evaluations` in the limit phase
        if that has begun. An early phase that overruns is expected to take another 50%.
        """
        total = self.early + self.asymptotic
        if self._is_discrete:
            return spent / min(max_evaluations, self._update_count)
        if limit_evaluations is not None:
            expected = self._limit_evaluations
            remaining = self._work.limit * expected / (expected + limit_evaluations)
            fraction = 1 - remaining / total
        elif self._has_frozen_limit and time > ASYMPTOTIC_START:
            fraction = (self.early + self._estimate_asymptotic_work(time)) / total
        else:
            remaining = max(self.early - spent, spent / 2)
            if self._has_frozen_limit and margin > 0:  # the unpredictable part is over
                remaining = self.early - self._estimate_early_work(time)
            fraction = spent / (spent + remaining + self.asymptotic + 1)
        return max(fraction, spent / max_evaluations)

    def _estimate_early_work(self, log_time: float) -> float:
        settings = self._settings
        fit = self._fit
        dynamics = settings.training
        if self._is_discrete:
            return min(settings.evaluation_budget, self._update_count)
        decades = math.log10(10 * _get_effective_tau(settings))
        factor_per_decade = fit.large_tau_factor if decades > 0 else fit.small_tau_factor
        factor = factor_per_decade ** min(abs(decades), _MAX_TAU_DECADES)
        if dynamics.has_independent_neurons:
            factor = fit.independent_factor
        elif not self._has_frozen_limit:
            late_factor = fit.decay_factor if dynamics.penalty else fit.smooth_factor
            if dynamics.network.is_nonsmooth:
                late_factor = fit.nonsmooth_factor
            factor *= late_factor ** (min(1.0, log_time / fit.onset_log_time) ** 2)
        factor *= (math.log1p(log_time) / math.log1p(ASYMPTOTIC_START)) ** fit.early_time_exponent
        factor *= (1e-6 / settings.tolerance) ** _EARLY_TOLERANCE_EXPONENT
        order_factor = (settings.group.order / 12) ** fit.early_order_exponent
        return 1 + fit.early_evaluations * factor * order_factor

    def _estimate_asymptotic_work(self, log_time: float) -> float:
        """The fast partition is largest at first, so its work grows as the root of the steps."""
        fast_fraction = math.sqrt(_get_step_fraction(log_time, _FINAL_LOG_TIME))
        full_fraction = _get_step_fraction(log_time, _SEPARATED_LOG_TIME)
        return self._work.fast * fast_fraction + self._work.full * full_fraction

    def _estimate_total_work(self) -> _AsymptoticWork:
        settings = self._settings
        fit = self._fit
        group = settings.group
        tau = _get_effective_tau(settings)
        fast_width = fit.fast_neurons_per_term * (group.ranks @ group.dimensions) * max(1, 10 * tau)
        fast_width = min(fast_width, settings.neurons)
        fast_cost = _count_multiplications(group.order, fast_width) + fit.fast_overhead
        full_cost = _count_multiplications(group.order, settings.neurons) + fit.overhead
        fast_count = fit.fast_evaluations * (group.order / 12) ** fit.fast_order_exponent
        laziness = min(max(settings.width * tau**3, 1 / _MAX_LAZINESS), _MAX_LAZINESS)
        full_count = fit.full_evaluations * laziness**fit.full_size_exponent
        if settings.neurons < settings.width:  # all are stepped until the largest ones dominate
            full_count += fit.weighted_evaluations * math.log(settings.width / settings.neurons)
        tolerance_factor = (1e-6 / settings.tolerance) ** _ASYMPTOTIC_TOLERANCE_EXPONENT
        fast_factor = tolerance_factor * fast_cost / full_cost
        return _AsymptoticWork(
            fast=fast_factor * fast_count,
            full=tolerance_factor * full_count,
            limit=fast_factor * self._limit_evaluations,
        )

    @property
    def _limit_evaluations(self) -> float:
        order_factor = (self._settings.group.order / 12) ** self._fit.limit_order_exponent
        return self._fit.limit_evaluations * order_factor

    @property
    def _update_count(self) -> float:
        return math.expm1(min(self._end_log_time, 700))  # the cap avoids overflow


def _get_effective_tau(settings: Settings) -> float:
    """Return the τ of a run with unscaled logits that would take the same path."""
    init = settings.init
    tau = float(init.value[0].std()) if init and init.value else settings.tau
    return (tau or 0.1) * settings.logit_scale ** (1 / 3)


def _get_step_fraction(log_time: float, end: float) -> float:
    """Return the fraction at `log_time` of the asymptotic steps up to `end`, uniform in ln ln t."""
    clipped = min(max(log_time, ASYMPTOTIC_START), end)
    return math.log(clipped / ASYMPTOTIC_START) / math.log(end / ASYMPTOTIC_START)


def _count_multiplications(order: int, width: float) -> float:
    """Return the approximate number of multiplications in one evaluation."""
    return (width + LOSS_WIDTH) * order**2 * (order + 16)


def estimate_cost(settings: Settings) -> float:
    """Return the cost of a run with `settings`, in multiplications."""
    per_evaluation = (
        _count_multiplications(settings.group.order, settings.neurons) + FITTED.overhead
    )
    return per_evaluation * CostModel(settings).evaluations


def is_predictable(settings: Settings) -> bool:
    """Return whether `CostModel` holds for `settings` within a factor of 3.

    It cannot predict when a run will converge.
    """
    dynamics = settings.training
    if settings.weight_decay or settings.loss != "cross_entropy":
        return False
    if dynamics.is_discrete:
        return CostModel(settings).evaluations <= _MAX_PREDICTABLE_UPDATES
    is_wide = settings.width >= settings.group.order  # a narrower one can stall near saddles
    tau = _get_effective_tau(settings)
    is_calibrated = settings.architecture == "additive" and _MIN_TAU <= tau <= _MAX_TAU
    return dynamics.has_frozen_limit and is_wide and is_calibrated


def make_proxy_settings(settings: Settings) -> Settings:
    """Return `settings`, or if they are too slow to probe, a smaller width and perhaps group."""
    order = settings.group.order
    max_width = min(_PROBE_MULTIPLICATIONS / (order**2 * (order + 16)), _PROBE_WEIGHT_COUNT / order)
    width = max(int(max_width), _MIN_PROBE_WIDTH)
    is_large_group = _count_multiplications(order, 0) > _PROBE_MULTIPLICATIONS
    # Such a user-defined function may depend on the width or the order.
    has_fixed_shape = {"architecture", "loss"} & set(settings.get_user_function_names())
    if settings.sample:  # the proxy is too narrow to need a sample
        settings = settings.replace(width=settings.sample, sample=None)
    if has_fixed_shape or settings.counts or (settings.neurons <= width and not is_large_group):
        return settings
    values = {k: value for k, value in vars(settings).items() if k not in _SIZE_DEPENDENT_SETTINGS}
    values |= {"width": min(width, settings.neurons), "tau": settings.tau or Settings.tau}
    return Settings.from_dict(values | ({"group": _PROBE_GROUP} if is_large_group else {}))


def estimate_file_bytes(settings: Settings) -> float:
    """Return the expected file size of a finished run with `settings`."""
    capacity = get_capacity(settings)
    model = CostModel(settings)
    frame_count: float = _EARLY_FRAMES
    if model.asymptotic:
        fraction = _get_step_fraction(settings.log_horizon, _FINAL_LOG_TIME)
        frame_count += _ASYMPTOTIC_FRAMES * fraction
    if settings.weight_decay or settings.training.is_discrete:
        frame_count = capacity.frame_count / 2  # the neurons keep rotating
    frame_count = min(frame_count, capacity.frame_count, model.evaluations)
    checkpoint_count = min(capacity.checkpoint_count, frame_count) + len(settings.save_times) + 2
    weight_bytes = checkpoint_count * count_weight_bytes(settings)
    return frame_count * capacity.frame_bytes + weight_bytes + 16 * settings.group.order**2 + 4e4
