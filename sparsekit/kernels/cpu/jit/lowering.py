"""Have numba turn a kernel's Python source into LLVM code, and stop there.

Left to itself, numba would go on to optimise that code twice, for this CPU whatever the target, and
to make machine code that nothing here can store.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import codegen, compiler

from .job import JOB

ENTRY = "sparsekit_kernel"


def lowered(kernel: Callable[[Any], None]) -> llvm.ModuleRef:
    """The kernel and all that it calls, not yet optimised. Only `ENTRY` is visible from outside."""
    options = {"error_model": "numpy", "boundscheck": False, "_nrt": False}
    compiled = numba.cfunc(numba.void(JOB), pipeline_class=_Compiler, **options)(kernel)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for symbol in [*module.functions, *module.global_variables]:
        if symbol.name == compiled.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    return module


class _Compiler(compiler.Compiler):
    def __init__(self, typing_context: Any, context: Any, _library: Any, *others: Any) -> None:
        super().__init__(typing_context, context, _Library(context.codegen(), ENTRY), *others)


class _Library(codegen.JITCodeLibrary):
    """Links modules together as numba's own does, but neither optimises nor loads them."""

    def _optimize_functions(self, _module: llvm.ModuleRef) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _name: str) -> int:
        self._ensure_finalized()
        return 0
