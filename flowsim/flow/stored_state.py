"""The keys under which a run file stores the state for resuming.

The keys are part of the file format and never change. If a field is renamed, change its path here.
A key that is not listed is refused, because ignoring it could lose a run's error history.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowsim.engine.state import BatchState
from flowsim.support.arrays import to_device, to_host
from flowsim.support.errors import UnknownStateKeyError
from flowsim.support.trees import iterate_leaves

EDIT_TIME_KEY = "origin.log_time"
SCALING_KEY = "scaling.both"
MOMENTS_KEY = "updates.moments."

# Stored key → path in a `BatchState`. A key that ends with a dot stands for all that start with it.
STORED_KEYS = {
    # Any dynamics. "y" is stored only where it differs from the last weights, and the solver's
    # clock only after an edit.
    "y": "y",
    EDIT_TIME_KEY: "constants.edit_time",
    "origin.elapsed": "time",
    "anchor.time": "state.reference.time",
    "anchor.y": "state.reference.y",
    "anchor.log_scales": "state.reference.log_scales",
    SCALING_KEY: "state.scaling.parameters",
    "scaling.since": "state.scaling.reference_time",
    # An ODE in the clock ln(1 + t).
    "sensitivity.factor": "state.error_amplification",
    "stepping.rung": "state.solver.stepper_index",  # 0: `solver`; 1: Chebyshev; 2: Radau
    "stepping.control.step": "state.solver.controller.step_size",
    "stepping.control.ideal": "state.solver.controller.ideal_step_size",
    "stepping.control.was_rejected": "state.solver.controller.was_rejected",
    "stepping.window.time": "state.solver.switching.start_time",
    "stepping.window.evaluations": "state.solver.switching.start_evaluations",
    "stepping.window.steps": "state.solver.switching.attempt_count",
    "stepping.window.wait": "state.solver.switching.backoff",
    "stepping.window.retreats": "state.solver.switching.fallback_count",
    "stepping.stiffness.probe": "state.solver.spectrum.eigenvector",
    "stepping.stiffness.radius": "state.solver.spectrum.radius",
    "stepping.stiffness.time": "state.solver.spectrum.time",
    "stepping.stiffness.rate": "state.solver.spectrum.log_rate",
    "stepping.state.taylor": "state.solver.stepper_state.history",
    "stepping.state.span": "state.solver.stepper_state.step_size",
    "stepping.state.": "state.solver.stepper_state.",
    "neglected.turn": "state.neglected_angle",
    "recovery.scale": "state.edit_scaling.scale",
    "recovery.size": "state.edit_scaling.target_norm",
    "recovery.start": "state.edit_scaling.edited_weights",
    "retired.whole": "state.all_weights",
    "retired.moving": "state.active_neurons",
    # The asymptotic phase.
    "tail.pace": "state.multirate.growth_rate",
    "tail.travel": "state.multirate.path_length",
    "tail.core": "state.multirate.fast_count",
    "tail.log_scale": "state.multirate.log_scale",
    "tail.shadow_scale": "state.multirate.companion_log_scale",
    "tail.margin_pace": "state.multirate.margin_rate",
    "tail.control.step": "state.multirate.controller.step_size",
    "tail.control.ideal": "state.multirate.controller.ideal_step_size",
    "tail.control.was_rejected": "state.multirate.controller.was_rejected",
    "tail.probe": "state.multirate.eigenvector",
    "tail.drift": "state.multirate.companion_difference",
    "tail.crowd_speed": "state.multirate.slow_speed",
    "tail.sensitivity": "state.multirate.sensitivity",
    "tail.size": "state.multirate.squared_norm",
    "tail.radius": "state.multirate.spectral_radius",
    # The growing neurons' limit.
    "settling.neurons": "state.limit.neuron_index",
    "settling.doubt": "state.limit.share_uncertainty",
    "settling.margin": "state.limit.margin",
    "settling.evaluations": "state.limit.evaluations",
    "settling.wait": "state.limit.next_test_clock",
    "settling.raised": "state.limit.cap_factor",
    "settling.stiffness": "state.limit.stiffness",
    "settling.outcome": "state.limit.outcome",  # the values of `LimitOutcome`
    **{
        f"settling.{stored_solution}.{stored_name}": f"state.limit.{solution}.{name}"
        for stored_solution, solution in {"own": "primary", "shadow": "companion"}.items()
        for stored_name, name in {
            "weights": "weights",
            "shares": "shares",
            "low": "min_shares",
            "high": "max_shares",
            "probe": "eigenvector",
            "pace": "growth_rate",
            "control.step": "controller.step_size",
            "control.ideal": "controller.ideal_step_size",
            "control.was_rejected": "controller.was_rejected",
            "speed": "speed",
            "clock": "clock",
        }.items()
    },
    # An optimizer.
    MOMENTS_KEY: "state.moments.",
    "updates.calm": "state.small_update_count",
    "updates.log_loss": "state.log_loss",
    "updates.steepest": "state.max_gradient_norm",
}
# Paths that are recomputed when a run resumes.
TRANSIENT_PATHS = ("state.solver.is_initialised", "state.is_moving")
_HOST_PREFIX = "state.limit."
_WEIGHTS_DIMENSIONS = 3  # arrays with at least as many axes are on the device, except the limit's


def encode_state(
    batch: BatchState, extra_keys: Mapping[str, str], include_y: bool
) -> dict[str, np.ndarray]:
    """Return the stored state of a `batch` of one run, whose dynamics adds `extra_keys`."""
    leaves = dict(iterate_leaves(batch.state or {}, "state."))
    if include_y:
        leaves["y"] = batch.y
    if batch.constants.edit_time is not None:
        leaves["constants.edit_time"] = batch.constants.edit_time
        leaves["time"] = batch.time
    keys = _KEYS_BY_PATH | {path: key for key, path in extra_keys.items()}
    stored = {}
    for path, array in leaves.items():
        if key := keys.get(path) or _translate_prefix(path, keys):
            stored[key] = np.array(to_host(array[0]))
        elif path not in TRANSIENT_PATHS:
            raise KeyError(f"{path} has no stored key; add one to STORED_KEYS")
    return stored


def decode_states(
    states: Sequence[Mapping[str, np.ndarray]], extra_keys: Mapping[str, str], device: str
) -> dict[str, Any]:
    """Stack `states` with equal keys and shapes into nested dictionaries of arrays (runs, ...)."""
    paths = STORED_KEYS | dict(extra_keys)
    tree: dict[str, Any] = {}
    for key, first in states[0].items():
        path = paths.get(key) or _translate_prefix(key, paths)
        if not path:
            raise UnknownStateKeyError(key)
        array = np.array([state[key] for state in states])
        if first.ndim >= _WEIGHTS_DIMENSIONS and not path.startswith(_HOST_PREFIX):
            array = to_device(array, device)
        *parents, name = path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return tree


def apply_stored[T](defaults: T, stored: Mapping[str, Any]) -> T:
    """Return the `NamedTuple` `defaults` with the arrays of the nested dictionary `stored`."""
    changes = {
        name: apply_stored(getattr(defaults, name), value) if isinstance(value, dict) else value
        for name, value in stored.items()
    }
    return defaults._replace(**changes)  # type: ignore[attr-defined]


def _translate_prefix(name: str, table: Mapping[str, str]) -> str | None:
    prefix, dot, last = name.rpartition(".")
    return table[prefix + dot] + last if prefix + dot in table else None


_KEYS_BY_PATH = {path: key for key, path in STORED_KEYS.items()}
