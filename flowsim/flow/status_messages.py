"""The public status and the message of a terminated run."""

import math

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.engine.status import Status
from flowsim.flow.asymptotic.limit import LimitOutcome
from flowsim.flow.dynamics import Dynamics

# Weights can diverge along a valley in which the loss stays finite. A message says so once a norm
# is this many times the largest initial one.
_DIVERGENCE_FACTOR = 10

_LIMIT_OUTCOMES = {
    LimitOutcome.STRICT_MAXIMUM: "settle at a local maximum of the margin",
    LimitOutcome.FLAT_MAXIMUM: (
        "reach a flat family of maxima of the margin, along which some may still move"
    ),
    LimitOutcome.NOT_CONVERGED: (
        "were still moving at the fixed limit on their evaluations, which no budget changes"
    ),
    LimitOutcome.NOT_TESTABLE: "are too many to test, or of a model without second derivatives",
    LimitOutcome.WEIGHTED: "include a weighted one, which stands for many",
}
_FAILURES = {
    Status.STEP_UNDERFLOW: "the flow is too stiff for float64, and the step size underflowed",
    Status.NON_FINITE_FIELD: "the field is not finite at any step size",
    Status.WEIGHT_OVERFLOW: "the weights were about to overflow, so lower the learning rate",
}


def describe_termination(
    dynamics: Dynamics,
    batch: BatchState,
    log_time: float,
    initial_norms: np.ndarray,
    decayed: np.ndarray,
) -> tuple[str, str]:
    """Return the status and the message of a terminated `batch` of one run.

    `log_time` is its ln(1 + t). `initial_norms` and `decayed` have shape (m,).
    """
    status = Status(batch.status[0])
    value = float(batch.status_value[0])
    frame = batch.frame
    time = dynamics.format_time(log_time)
    match status:
        case Status.REACHED_END:
            return "horizon", f"reached {time}"
        case Status.LIMIT:
            outcome = _LIMIT_OUTCOMES[LimitOutcome(int(value))]
            return "limit", f"the frozen neurons are final, and the growing ones {outcome}"
        case Status.ZERO_WEIGHTS:
            return "stationary", "the weights are all zero, where the gradient vanishes"
        case Status.STATIONARY:
            if decayed.all():
                return "stationary", "the network collapsed to zero: every neuron decayed away"
            message = dynamics.describe_convergence(value)
            if decayed.any():
                message += f"; {decayed.sum():,} of {len(decayed):,} neurons decayed away"
            return "stationary", message
        case Status.EVALUATIONS_EXHAUSTED:
            detail = ", with the table not fitted" if frame.margin[0] <= 0 else ""
            return "budget", (
                f"the budget of {dynamics.settings.evaluation_budget:,.0f} evaluations ran out at "
                f"{time}{detail}; `flowsim resume` grants it again"
            )
        case Status.PRECISION_EXHAUSTED:
            detail = ""
            max_norm = frame.max_norm[0]
            if frame.margin[0] <= 0 and max_norm > _DIVERGENCE_FACTOR * initial_norms.max():
                detail = f", the table not fitted and a neuron's norm grown to {max_norm:.3g}"
            return "budget", (
                f"float64 precision ran out at {time}, with the loss still "
                f"{math.exp(frame.log_loss[0]):.4g}{detail}: rounding would now dominate the flow"
            )
        case Status.NO_LIMIT_CRITERION:
            return "budget", (
                "without decay, flowsim has no argument for a limit of this model, and stops it at "
                "t = 1e12; resume with a later `until` to continue"
            )
    causes = filter(None, [dynamics.network.get_nan_message(), _FAILURES[status]])
    return "failed", f"at {time} {', and '.join(causes)}; earlier frames are valid"
