"""A Numba pipeline for functions that only kernels call.

Numba optimises each function together with all that it calls, and emits machine code for them. A
kernel then does both again for its whole call tree. Helpers skip that work, which is never used.
tests/test_dependencies.py checks the undocumented methods that are overridden here.
"""

from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler

_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"


class _HelperLibrary(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        """Define only the variables to which Numba writes each function's environment."""
        names = [variable.name for variable in self._final_module.global_variables]
        definitions = [
            f'@"{name}" = common global ptr null'
            for name in names
            if name.startswith(_ENVIRONMENT_PREFIX)
        ]
        self._codegen._add_module(binding.parse_assembly("\n".join(definitions)))
        self._finalized = True


class HelperCompiler(compiler.Compiler):
    """The `pipeline_class` of a helper. Its result can be linked into a kernel, but not called."""

    def __init__(self, typing_context: Any, context: Any, _: Any, *arguments: Any) -> None:
        library = _HelperLibrary(context.codegen(), "helper")
        super().__init__(typing_context, context, library, *arguments)
