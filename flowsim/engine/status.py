"""Why a run has terminated. `flow/status_messages.py` has the message for each code."""

from enum import IntEnum


class Status(IntEnum):
    RUNNING = 0
    REACHED_END = 1
    LIMIT = 2
    STATIONARY = 3
    ZERO_WEIGHTS = 4
    EVALUATIONS_EXHAUSTED = 5
    PRECISION_EXHAUSTED = 6
    NO_LIMIT_CRITERION = 7
    # Every code from here on is a failure.
    STEP_UNDERFLOW = 8
    NON_FINITE_FIELD = 9
    WEIGHT_OVERFLOW = 10
