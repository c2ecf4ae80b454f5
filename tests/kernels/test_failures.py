"""A kernel that cannot be compiled costs speed, and nothing else."""

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsekit as sk
from sparsekit.cli.main import main
from sparsekit.kernels.cpu.csr import launch
from sparsekit.kernels.cpu.jit import compiler

from ..helpers import (
    DTYPES,
    INT8_BACKENDS,
    NUMBA,
    assert_product,
    pruned_linear,
    rounded,
    weight_for,
)


@pytest.fixture
def break_compiler(monkeypatch):
    """After a call of this, no kernel is loaded, and none can be. It lists the attempts."""
    attempts = []

    def fail(recipe, *_):
        attempts.append(recipe.__name__)
        raise RuntimeError("LLVM cannot select\nand so on")

    def now():
        for name, value in [("_loaded", {}), ("_failures", {}), ("_object_code", fail)]:
            monkeypatch.setattr(compiler, name, value)
        launch.bind.cache_clear()
        launch.bind_by_columns.cache_clear()
        return attempts

    return now


def warns():
    return pytest.warns(sk.SparsekitWarning, match=r"compiled \(RuntimeError: LLVM cannot select\)")


@pytest.mark.parametrize("options", [{}, {"backend": "numba"}, {"measure": True}])
def test_when_packing(break_compiler, options):
    linear, x, attempts = (
        pruned_linear(256, 256, sparsity=0.95),
        torch.randn(3, 256),
        break_compiler(),
    )
    with warns():
        layers = [sk.SparseLinear.from_linear(linear, **options) for _ in range(2)]
    assert_product(layers[1](x), x, linear.weight, linear.bias)
    assert layers[1].plan(3).backend == "dense"
    assert "could not be compiled" in layers[1].plan(3).reason
    if "measure" in options and attempts[0] == "refill_bitmask":  # a bitmask is among those timed
        del attempts[0]
    assert attempts == ["compress_rows"]


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("backend", NUMBA)
def test_at_the_first_call_when_not_even_unpacking_compiles(break_compiler, backend, dtype):
    weight, x = weight_for(backend, (36, 132)).to(dtype), torch.randn(3, 132).to(dtype)
    packed = sk.prepare(weight, backend=backend)
    assert packed.plan(3).backend == backend
    break_compiler()
    with warns():
        y = sk.linear(x, packed)
    assert_product(y, x, weight)
    assert (packed.plan(3).backend, packed.nbytes) == ("dense", weight.nbytes)
    assert torch.equal(packed.to_dense(), weight)


def test_a_huge_matrix_is_not_made_dense(break_compiler):
    break_compiler()
    a, b = scipy.sparse.eye_array(500_000, format="csr"), np.ones(500_000)
    packed = sk.prepare(a, backend="numba")
    for operand in (packed, a, packed.with_values(b)):
        with warns():
            assert (sk.matmul(operand, b) == 1).all()
    assert packed.plan(1).backend == "torch_csr"


@pytest.mark.filterwarnings("ignore:a kernel could not be compiled")
def test_a_benchmark_does_not_time_dense_under_a_kernels_name(break_compiler, capsys):
    break_compiler()
    assert main(["bench", "--shape=32x32", "--sparsity=0.9", "--rows=1"]) == 2
    assert "could not be compiled" in capsys.readouterr().err


@pytest.mark.parametrize("backend", INT8_BACKENDS)
def test_an_int8_weight_keeps_its_rounded_values(break_compiler, backend):
    weight, x = weight_for(backend, (36, 132)), torch.randn(3, 132)
    packed = sk.prepare(weight, backend=backend, quantize="int8")
    break_compiler()
    with warns():
        y = sk.linear(x, packed)
    assert_product(y, x, rounded(weight))
    assert packed.plan(3).backend == "dense"


@pytest.mark.filterwarnings("ignore:a kernel could not be compiled")
@pytest.mark.parametrize("backend", INT8_BACKENDS)
def test_an_int8_weight_unpacks_without_compiled_code(break_compiler, backend):
    weight = weight_for(backend, (70, 1101)).bfloat16()
    packed = sk.prepare(weight, backend=backend, quantize="int8")
    attempts = break_compiler()
    assert torch.equal(packed.to_dense(), rounded(weight))
    assert "dequantize" in attempts
