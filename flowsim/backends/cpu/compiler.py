"""The decorators of kernels. This module loads Numba, so it is imported only on demand."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba import extending, types
from numba.core import config, event
from numba.np.unsafe import ndarray

from flowsim.backends.cpu.helper_compiler import HelperCompiler
from flowsim.backends.cpu.kernel_cache import KernelCache
from flowsim.support import clock, elementwise

to_fixed_tuple: Any = ndarray.to_fixed_tuple  # (array, constant length) ↦ tuple, in a kernel
_OPTIONS: Any = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS: Any = _OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": HelperCompiler}


class _Listener(event.Listener):
    def on_start(self, _: Any) -> None:
        clock.pause()

    def on_end(self, _: Any) -> None:
        clock.resume()


event.register("numba:compile", _Listener())


def is_jit_enabled() -> bool:
    """Return False under NUMBA_DISABLE_JIT=1. Kernels use LLVM intrinsics and cannot run then."""
    return not config.DISABLE_JIT  # type: ignore[attr-defined]


def compiled(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, and cache the machine code on disk."""
    while elementwise.KERNEL_FUNCTIONS:
        extending.register_jitable(error_model="numpy")(elementwise.KERNEL_FUNCTIONS.pop())
    kernel: Any = numba.njit(function, **_OPTIONS)
    with suppress(RuntimeError):  # neither directory is writable
        kernel._cache = KernelCache(function)
    return kernel


def allocating_helper(function: Callable[..., Any]) -> Any:
    """Compile a `function` that only kernels call."""
    return numba.njit(function, **_HELPER_OPTIONS)


def helper(function: Callable[..., Any]) -> Any:
    """Do the same for one that allocates no array, and so needs no atomic reference counts."""
    return numba.njit(function, **_HELPER_OPTIONS | {"_nrt": False})


@extending.type_callable(elementwise.where)
def _type_where(context: Any) -> Any:
    return lambda condition, if_true, if_false: context.unify_types(if_true, if_false)


@extending.lower_builtin(elementwise.where, types.Boolean, types.Any, types.Any)
def _lower_where(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    if_true, if_false = (
        context.cast(builder, arguments[k], signature.args[k], signature.return_type)
        for k in (1, 2)
    )
    return builder.select(arguments[0], if_true, if_false)
