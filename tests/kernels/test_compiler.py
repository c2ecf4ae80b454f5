import re

import pytest
from numba.core import codegen

from sparsekit.host.machine import Caches
from sparsekit.kernels.cpu.bitmask import gemm as bitmask_gemm
from sparsekit.kernels.cpu.bitmask import gemv as bitmask_gemv
from sparsekit.kernels.cpu.csr.layout import compress_rows
from sparsekit.kernels.cpu.dense import gemv as dense_gemv
from sparsekit.kernels.cpu.jit import compiler, lowering
from sparsekit.kernels.cpu.jit.target import PRECISIONS, Target, host_target
from sparsekit.kernels.cpu.lists import gemm as lists_gemm
from sparsekit.kernels.cpu.lists import gemv as lists_gemv
from sparsekit.kernels.cpu.pairs import gemm as pairs_gemm
from sparsekit.kernels.cpu.pairs import gemv as pairs_gemv
from sparsekit.kernels.cpu.simd.floats import Simd

from ..helpers import run_python

BITS = PRECISIONS["float32"].bits


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An empty cache, and a list that grows with each compilation."""
    monkeypatch.setenv("SPARSEKIT_CACHE_DIR", str(tmp_path / "cache"))
    done, compile_module = [], compiler._module
    monkeypatch.setattr(
        compiler, "_module", lambda *args: done.append(args) or compile_module(*args)
    )
    return done


def fetch(target=None):
    return compiler._object_code(compress_rows, target or host_target(), (BITS,))


def test_a_kernel_is_compiled_once_and_kept_privately(compilations, tmp_path):
    assert fetch() == fetch()
    assert len(compilations) == 1
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    ],
    ids=["emptied", "truncated", "flipped"],
)
def test_a_damaged_file_is_rebuilt(compilations, tmp_path, damage):
    fetch()
    (file,) = tmp_path.rglob("*.kernel")
    file.write_bytes(damage(file.read_bytes()))
    assert fetch() == fetch()
    assert len(compilations) == 2


def test_other_sources_or_another_cpu_do_not_share_code(compilations, monkeypatch):
    fetch()
    fetch(Target(host_target().triple, "generic", "" if host_target().features else "+sse2"))
    monkeypatch.setattr(compiler, "_toolchain", lambda: "edited")
    fetch()
    assert len(compilations) == 3


def test_nowhere_to_write_costs_only_time(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert fetch()
    assert fetch()
    assert len(compilations) == 2


def test_the_cache_can_be_turned_off(compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSEKIT_NO_CACHE", "1")
    assert fetch()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_numba_neither_optimises_a_kernel_nor_makes_machine_code_of_it(monkeypatch):
    """That rests on numba's private methods. If they are renamed, compiling takes twice as long."""
    kernel = dense_gemv.dense_gemv(host_target(), PRECISIONS["float32"])
    lowering.lowered(kernel)  # numba compiles its own helpers as usual, and only once
    loaded = []
    monkeypatch.setattr(codegen.JITCPUCodegen, "_add_module", lambda _, one: loaded.append(one))
    module = lowering.lowered(kernel)
    assert loaded == []
    assert str(module).count("alloca") > 50  # each `Variable` is still in memory


@pytest.mark.slow
def test_only_a_cold_start_compiles_and_it_says_so_once(tmp_path):
    code = """
        import torch, sparsekit as sk
        from sparsekit.kernels.cpu.jit import compiler
        packed = sk.prepare(torch.eye(40), backend="numba_lists_gemm_64")
        sk.linear(torch.ones(1, 40), packed)
        loaded = len(compiler._loaded)
        for rows in range(2, 300):
            assert sk.linear(torch.ones(rows, 40), packed).sum() == rows * 40
        assert len(compiler._loaded) == loaded
    """
    cold, warm = (run_python(code, SPARSEKIT_CACHE_DIR=tmp_path).stderr for _ in range(2))
    assert cold.count("compiling") == 1
    assert warm == ""


@pytest.mark.parametrize("name", ["float32", "float16"])
@pytest.mark.parametrize(
    "tiling",
    [
        lambda simd: bitmask_gemv.tiling(simd, Caches(), 64),
        lambda simd: bitmask_gemm.tiling(simd, Caches(), 512, 64),
        lambda simd: lists_gemv.tiling(simd, 128, True),
        lambda simd: lists_gemm.tiling(simd, 512, 128, 1, True),
        lambda simd: pairs_gemv.tiling(simd),
        lambda simd: pairs_gemm.tiling(simd, Caches(), 512),
        lambda simd: dense_gemv.tiling(simd, Caches(), 512),
    ],
    ids=[
        "bitmask_gemv",
        "bitmask_gemm",
        "lists_gemv",
        "lists_gemm",
        "pairs_gemv",
        "pairs_gemm",
        "dense_gemv",
    ],
)
@pytest.mark.slow
def test_the_portable_kernels_compile_to_neon(tiling, name, cross_compiling):
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    chosen = tiling(Simd(arm, PRECISIONS[name]))
    assembly = compiler.assembly(chosen.recipe, arm, PRECISIONS[name], *chosen.settings)
    assert re.search(r"fmla\s+v\d+\.4s", assembly)
    assert "tbl" in assembly or chosen.recipe not in (
        bitmask_gemv.bitmask_gemv,
        pairs_gemv.pairs_gemv,
    )
    called, defined = (
        set(re.findall(pattern, assembly)) for pattern in (r"\bbl\s+(\S+)", r"(\S+):\n")
    )
    assert called - defined <= {"memset", "memcpy"}
