"""The two clocks of an edited run. Arrays have shape (runs,).

At an edit t may be too large for float64 to add a step to it, so the solver's clock restarts:
it is ln(1 + t − t₀), while files and users see ln(1 + t).
"""

import numpy as np


def to_solver_time(log_time: np.ndarray, edit_time: np.ndarray | None) -> np.ndarray:
    """Return ln(1 + max(t − t₀, 0)) for `log_time` = ln(1 + t) and `edit_time` = ln(1 + t₀)."""
    if edit_time is None:
        return log_time
    with np.errstate(divide="ignore"):
        log_elapsed = log_time + np.log(-np.expm1(np.minimum(edit_time - log_time, 0)))
    return np.logaddexp(0, log_elapsed)


def to_log_time(solver_time: np.ndarray, edit_time: np.ndarray | None) -> np.ndarray:
    """Return ln(1 + t). This is the inverse of `to_solver_time`, up to rounding."""
    if edit_time is None:
        return solver_time
    with np.errstate(divide="ignore"):
        return np.logaddexp(edit_time, solver_time + np.log(-np.expm1(-solver_time)))
