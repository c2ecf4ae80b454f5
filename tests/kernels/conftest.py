import llvmlite.binding as llvm
import pytest
from numba.core import codegen


@pytest.fixture
def cross_compiling(monkeypatch):
    """numba would also make machine code for this CPU, and abort on instructions that it lacks."""
    for step in ("_add_module", "set_env"):
        monkeypatch.setattr(codegen.JITCPUCodegen, step, lambda *_: None)
    monkeypatch.setattr(codegen.JITCodeLibrary, "_finalize_specific", lambda _: None)
    monkeypatch.setattr(
        codegen.JITCodeLibrary,
        "get_pointer_to_function",
        lambda self, _: self._ensure_finalized() or 1,
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
