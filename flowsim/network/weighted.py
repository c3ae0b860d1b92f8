"""Which settings support weighted neurons, and the sensitivity of a very wide network's field."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from flowsim.network.array_settings import MAX_WEIGHTED_WIDTH
from flowsim.support.errors import InputError
from flowsim.wide.scope import explain_unsupported_settings

if TYPE_CHECKING:
    from flowsim.network.run import Run
    from flowsim.network.settings import Settings

# The logits' condition number, their change per relative change of the weights, is about m·τ³.
_MAX_CONDITION = 1.001e12  # above it, a few rounding errors of the weights change a logit by 1
_MAX_RESOLVED_CONDITION = 1e4  # up to it, the default tolerance on the weights resolves the logits


def estimate_field_sensitivity(run: Run, scale: float) -> float:
    """Return the factor ≥ 1 by which the field of `run`, with logits × `scale`, is ill-conditioned.

    It is proportional to the initial m·τ³ over the logits' size, and large only if they cancel.
    """
    cubed_scales = (run.norms[0] / math.sqrt(3 * run.group.order)) ** 3
    condition = scale * float(run.counts @ cubed_scales) / (1 + abs(run.margin[0]))
    return max(1.0, condition / _MAX_RESOLVED_CONDITION)


def explain_unsupported_sample(settings: Settings) -> str | None:
    """Return why the wide model cannot draw a sample for `settings`, or None if it can."""
    return explain_unsupported_settings(vars(settings) | {"until": "limit"})


def require_weighted_support(settings: Settings, has_frozen_limit: bool) -> None:
    """Check the weighted neurons of `settings`, which need a flow that `has_frozen_limit`."""
    if settings.sample and (reason := explain_unsupported_sample(settings)):
        raise InputError(f"the wide model chooses the neurons of a sample, and {reason}")
    if settings.counts and not has_frozen_limit:
        raise InputError(
            "weighted neurons need cubic logits, the cross-entropy and no weight decay; "
            "repeat the neurons in init instead"
        )
    if settings.width > MAX_WEIGHTED_WIDTH:
        raise InputError(
            f"a sample can represent {MAX_WEIGHTED_WIDTH:.0e} neurons at most; use predict"
        )
    condition = settings.width * (settings.tau or 0) ** 3
    if condition > _MAX_CONDITION:
        max_tau = (_MAX_CONDITION / settings.width) ** (1 / 3)
        raise InputError(
            f"width × τ³ is {condition:.3g}, and float64 resolves the logits up to 1e12; "
            f"choose τ of at most {max_tau:.2g}, since so wide a network has about the same "
            "limit from any such τ"
        )
