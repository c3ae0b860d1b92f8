"""Control logic that is written once, for arrays with a run axis and for one run in a kernel.

A function marked `@elementwise` has no branches on its data. It uses arithmetic, numpy's ufuncs,
`where` and other such functions, so it gives the same result on arrays (runs,) and on scalars.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

type Values = Any  # an array (runs,), or one run's scalar in a kernel
KERNEL_FUNCTIONS: list[Callable[..., Any]] = []  # `backends.cpu.compiler` registers them with Numba


def elementwise[F: Callable[..., Any]](function: F) -> F:
    """Allow kernels to call `function`, which stays a plain Python function."""
    KERNEL_FUNCTIONS.append(function)
    return function


def where(condition: Values, if_true: Values, if_false: Values) -> Values:
    """Return `np.where` of the arguments. In a kernel it is a conditional expression."""
    return np.where(condition, if_true, if_false)
