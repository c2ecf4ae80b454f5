import llvmlite.binding as llvm
import pytest


@pytest.fixture
def cross_compiling():
    """Let LLVM compile for other architectures than this machine's."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
