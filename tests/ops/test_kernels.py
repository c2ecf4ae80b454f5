"""The kernels on compressed arrays: every width, row length, index type, team and target."""

import numpy as np
import pytest
import torch

import sparsekit as sk
from sparsekit.backends.transposing import row_major
from sparsekit.kernels.cpu.csr import extremes, frame, launch
from sparsekit.kernels.cpu.csr.edges import scatter
from sparsekit.kernels.cpu.csr.sddmm import sampled
from sparsekit.kernels.cpu.csr.spmm import by_columns, many_columns
from sparsekit.kernels.cpu.csr.spmv import one_column
from sparsekit.kernels.cpu.dense.tall import tall
from sparsekit.kernels.cpu.jit import compiler
from sparsekit.kernels.cpu.jit.target import PRECISIONS, Target
from sparsekit.kernels.cpu.slices import spmv as slices
from sparsekit.ops.sparse import compute, raw
from sparsekit.weights import synthetic

from ..helpers import DTYPES, threads
from ..kernels.conftest import cross_compiling  # noqa: F401
from ..kernels.targets import ARM, AVX2, AVX512, X86, pose_as
from .examples import EXAMPLES, as_torch, integers

SINGLE = PRECISIONS["float32"]
TARGETS = {
    "avx512": Target(X86, "x86-64", AVX512),
    "avx2": Target(X86, "x86-64", AVX2),
    "portable": Target(X86, "x86-64", "+sse4.2"),
}


def assert_exact(a, columns):
    """The product by rows and by columns, and the sampled one."""
    b, left = (integers(size, columns, dtype=a.dtype) for size in a.shape[::-1])
    coo = a.tocoo()
    assert np.array_equal(raw.array_product(a, b), a @ b), columns
    assert np.array_equal(raw.array_product(a.tocsc(), b), a @ b), columns
    found = compute.sampled(raw.entries_of(a).pattern, *map(torch.from_numpy, (left, b)))
    assert np.array_equal(found, (left[coo.row] * b[coo.col]).sum(1)), columns


@pytest.mark.parametrize("team", [1, 2, 7])
@pytest.mark.parametrize("name", EXAMPLES)
def test_any_spread_of_entries(name, team):
    a = EXAMPLES[name]()
    packed = sk.prepare(a, backend="numba_csr")
    for columns in (1, 3, 16, 40):
        b = integers(a.shape[1], columns)
        with threads(team):
            assert_exact(a, columns)
            assert np.array_equal(packed @ torch.from_numpy(b), a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
def test_every_width_on_every_target(target, dtype, monkeypatch):
    pose_as(TARGETS[target], monkeypatch)
    a = EXAMPLES["every length"]().astype(dtype)
    for columns in [*range(1, 70), *range(70, 600, 13)]:
        assert_exact(a, columns)


@pytest.mark.slow
@pytest.mark.usefixtures("cross_compiling")
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        *(
            (each, (SINGLE, np.dtype("i4")))
            for each in (one_column, many_columns, by_columns, sampled)
        ),
        *((tall, (SINGLE, flag)) for flag in (False, True)),
        (slices.one_column, (SINGLE,)),
        (scatter, (SINGLE.summed, np.dtype("i8"))),
        *((each, (SINGLE.summed, True)) for each in (extremes.extremes, extremes.gradients)),
    ],
)
def test_each_compiles_for_arm(recipe, settings):
    assert "fm" in compiler.assembly(recipe, Target(ARM, "generic", "+neon"), *settings)


@pytest.mark.parametrize("columns", [1, 20])
def test_indices_of_64_bits(columns):
    a = EXAMPLES["graph"]()
    a.indptr, a.indices = a.indptr.astype(np.int64), a.indices.astype(np.int64)
    assert_exact(a, columns)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [1, 20])
@pytest.mark.slow
def test_sums_are_rounded_once(dtype, columns):
    a, b = EXAMPLES["one row has most"](), integers(60_000, columns)
    exact, tensor = torch.from_numpy(a @ b).to(dtype), as_torch(a).to(dtype)
    for operand in (tensor, sk.prepare(tensor, backend="numba_csr")):
        assert torch.equal(sk.matmul(operand, torch.from_numpy(b).to(dtype)), exact)


@pytest.mark.parametrize("columns", [1, 20])
def test_the_bits_do_not_depend_on_the_threads(columns):
    a = synthetic.graph(20_000, 400_000, 0.9)
    assert np.diff(a.indptr).max() > frame.LONG_ROW
    packed, b, results = sk.prepare(a, backend="numba_csr"), torch.randn(20_000, columns), []
    for team in (1, 2, 5):
        with threads(team):
            results.append(packed @ b)
    assert all(torch.equal(each, results[0]) for each in results[1:])


@pytest.mark.parametrize("columns", [1, 20])
def test_csc_is_shared_among_the_threads(columns):
    a, team = synthetic.graph(5_000, 400_000, 0.9).tocsc(), 5
    a.data[:], b = 1, integers(5_000, columns)
    lines = frame.Lines(*a.shape, a.nnz, 0, 0, 0, False)
    units = launch.count_units(a.shape[1], a.nnz, columns)
    assert launch.count_planes(lines, 4 * columns, units, team) > 1
    with threads(team):
        assert np.array_equal(sk.matmul(a, b), a @ b)


def test_units_are_even_when_one_row_has_most_of_the_entries():
    a = EXAMPLES["one row has most"]()
    lines = frame.Lines(*a.shape, a.nnz, a.indptr, a.indices, a.data, True)
    units = launch.count_units(a.shape[0], a.nnz, 64)
    entries = np.diff([frame._start(lines, unit, units)[1] for unit in range(units + 1)])
    assert units >= 16
    assert entries.sum() == a.nnz
    assert entries.max() < 1.2 * a.nnz / units


@pytest.mark.parametrize("columns", [1, 5, 20])
def test_a_nan_reaches_only_the_rows_that_use_it(columns):
    a, b = EXAMPLES["every length"](), integers(90, columns)
    b[17, -1] = np.nan
    assert np.array_equal(sk.matmul(a, b), a @ b, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(2, 5000), (5000, 3), (17, 300), (129, 257), (1100, 700)])
def test_transposing(shape, dtype):
    matrix = torch.randn(shape, dtype=dtype)
    found = row_major(matrix.T)
    assert found.is_contiguous()
    assert torch.equal(found, matrix.T)
