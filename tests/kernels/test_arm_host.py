"""Whether an Arm host's kernels get `sdot`, which LLVM leaves out of the host's features."""

import dataclasses
import os

import pytest

from sparsekit.backends.contract import host_cpu
from sparsekit.backends.registry import BACKENDS
from sparsekit.kernels.cpu.jit import compiler, target
from sparsekit.kernels.cpu.simd.int8 import byte_simd

from ..helpers import problem
from .targets import ARM


@pytest.mark.parametrize(
    ("core", "extensions", "expected"),
    [
        ("neoverse-n1", {"baseline": ["ASIMD"], "found": ["ASIMDDP"]}, True),
        ("apple-m1", {"baseline": ["ASIMD", "ASIMDDP"]}, True),
        ("cortex-a72", {"baseline": ["ASIMD"]}, False),
        ("neoverse-n1", {"baseline": ["ASIMD"]}, False),  # a hypervisor may hide it
        ("generic", {"found": ["ASIMDDP"]}, True),  # a core that is newer than LLVM
    ],
)
def test_the_system_must_report_it(core, extensions, expected, monkeypatch):
    monkeypatch.setattr(target.llvm, "get_process_triple", lambda: ARM)
    monkeypatch.setattr(target.llvm, "get_host_cpu_name", lambda: core)
    monkeypatch.setattr(target.codegen, "get_host_cpu_features", lambda: "+neon")
    monkeypatch.setattr(target.np, "show_config", lambda _: {"SIMD Extensions": extensions})
    for setting in ("CPU_NAME", "CPU_FEATURES"):
        monkeypatch.setattr(target.config, setting, None)
    assert byte_simd(target.host_target.__wrapped__()).has_sdot == expected


def test_a_kernel_compiles_for_sdot_on_a_core_that_llvm_does_not_know(cross_compiling):
    generic = target.Target(ARM, "generic", "+neon,+dotprod")
    cpu = dataclasses.replace(host_cpu(), target=generic)
    tiling = BACKENDS["numba_int8_dense"].tiling(problem(cpu=cpu))
    precision = target.PRECISIONS["float32"]
    assert "sdot" in compiler.assembly(tiling.recipe, generic, precision, *tiling.settings)


@pytest.mark.skipif("SPARSEKIT_TEST_CORE" not in os.environ, reason="it is for .ci/arm")
def test_the_emulated_core_is_the_one_that_was_asked_for():
    core, host = os.environ["SPARSEKIT_TEST_CORE"], target.host_target()
    assert (host.cpu, byte_simd(host).has_sdot) == (core, core != "cortex-a72")
