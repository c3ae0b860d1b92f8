"""The arguments of the compiled loops."""

from typing import NamedTuple

import numpy as np

# One run's scalars in the ODE phase. They have the meanings of the same fields in `BatchState`,
# `SolverState` and `Frame`.
ODE_ROW = np.dtype(
    [
        (name, float)
        for name in (
            "time",
            "end_time",
            "pause_time",  # a step that passes it must be the only one of its call
            "convergence_time",  # after it, the host tests for convergence
            "tolerance",
            "sensitivity",
            "step_size",
            "ideal_step_size",
            "was_rejected",
            "radius",
            "radius_time",
            "log_rate",
            "history_step_size",
            "attempt_count",
            "evaluations",
            "max_evaluations",
            "steps",
            "rejected_steps",
            "error_ratio",
            "frame_time",
            "change_since_frame",
            "frame_count",  # in this call
            "log_loss",
            "margin",
            "drift",  # see `estimate_rounding_drift`
        )
    ]
)


class OdeParameters(NamedTuple):
    order: int
    degree: float
    logit_scale: float
    tolerance: float  # the setting
    stable_interval: float
    target_error_ratio: float
    max_relative_change: float
    use_float32: bool
    allows_float32: bool
    converges_if_fitted: bool


class SchemeTables(NamedTuple):
    """See `solvers.multistep.build_schemes`."""

    intervals: np.ndarray
    matrices: np.ndarray
    nodes: np.ndarray


class FrameBuffers(NamedTuple):
    """Arrays (runs, slots, ...) for the frames of one call."""

    times: np.ndarray
    weights: np.ndarray  # flat
    shares: np.ndarray
    norms: np.ndarray
    scalars: np.ndarray  # with the columns named in `backends.cpu.parameters`


# One run's controller and counters in a macro step, as in `MacroStep`.
MACRO_CONTROL = np.dtype(
    [
        ("step_size", float),
        ("ideal_step_size", float),
        ("error_ratio", float),
        ("evaluations", int),
        ("attempt_count", int),
        ("was_rejected", bool),
    ],
    align=True,
)
# Rows of a run's per-neuron values in a macro step, as in `FastNeurons`.
MACRO_NORM = 0
MACRO_GROWTH_RATE = 1
MACRO_PATH_LENGTH = 2
