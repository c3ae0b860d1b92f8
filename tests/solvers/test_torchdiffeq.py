"""Failures of torchdiffeq's methods are detected without its assertions."""

import subprocess
import sys

import numpy as np
import pytest

from flowsim.solvers.base import Problem
from flowsim.support.registry import SOLVERS

FAILING_SEGMENTS = """
import numpy as np
from flowsim.solvers.base import Problem
from flowsim.support.registry import SOLVERS

def compute_error(method, field, start):
    calls = []
    def counted_field(t, y):
        calls.append(t)
        if len(calls) > 5000:
            raise SystemExit(f"{method} does not stop")
        return field(t, y)
    one = np.ones(1)
    norm = lambda error, y: abs(error).max(axis=-1)
    problem = Problem(counted_field, one, np.full((1, 1), start), 9 * one, 0 * one, norm, one / 1e9)
    return SOLVERS[method]().step(problem, [True], one).error.item()

for method in ("dopri5", "adaptive_heun"):
    print(compute_error(method, lambda t, y: -y, np.nan))
    print(compute_error(method, lambda t, y: y * (np.nan if t > 1 else 1), 1.0))
    print(compute_error(method, lambda t, y: -1e6 * y, 1.0))
"""


def test_nan_and_too_many_steps_end_a_segment_under_python_optimize():
    output = subprocess.check_output([sys.executable, "-O", "-c", FAILING_SEGMENTS], text=True)
    assert output.split() == ["nan"] * 6


def test_an_assertion_in_the_field_is_not_reported_as_nan():
    def evaluate_field(t, y):
        raise AssertionError("from the field")

    one = np.ones(1)
    problem = Problem(evaluate_field, 0 * one, np.ones((1, 1)), one, 0 * one, np.subtract, one)
    with pytest.raises(AssertionError, match="from the field"):
        SOLVERS["dopri5"]().step(problem, [True], one)
