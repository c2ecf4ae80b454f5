"""Every int8 backend against float64. `.ci/run` repeats this file for each vector target."""

import copy
import dataclasses
import math

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.backends.cpu import int8, numba_base
from sparsekit.backends.registry import BACKENDS
from sparsekit.weights.formats import INT8
from sparsekit.weights.formats.quantized import DTYPES
from sparsekit.weights.matrix import dtype_name
from sparsekit.weights.numerics import Reference
from sparsekit.weights.synthetic import pruned

from ..helpers import INT8_BACKENDS, assert_int8_product, problem, pruned_linear, rounded, threads
from .counted_work import CPUS, INT8_CPUS
from .exact_int8 import assert_exact, whole_inputs, whole_weight
from .test_properties import LEADING, PLACES, around, placed

pytestmark = pytest.mark.slow

OUTPUTS = around(1, 4, 16, 64, 128, 256, 320)
INPUTS = around(1, 4, 16, 64, 128, 400, 1024, 2048, 2200)


@pytest.fixture(params=INT8_BACKENDS)
def prepare(request, monkeypatch):
    """`prepare` for one backend, which then uses every thread, however little there is to do."""
    monkeypatch.setattr(numba_base, "THREAD_WORTH", 1e-9)
    return lambda weight: sk.prepare(weight, backend=request.param, quantize="int8")


@pytest.fixture(params=DTYPES, ids=dtype_name)
def dtype(request):
    return request.param


@st.composite
def masks(draw):
    shape = draw(OUTPUTS), draw(INPUTS)
    torch.manual_seed(draw(st.integers(0, 1000)))
    mask = torch.rand(shape) >= draw(st.sampled_from([0.5, 0.0, 0.9, 0.99, 1.0]))
    if draw(st.booleans()):  # a few full rows among nearly empty ones
        mask &= torch.rand(shape) < torch.rand(shape[0], 1) ** 4
        mask |= torch.rand(shape[0], 1) < 0.05
    return mask


INPUT_KINDS = {
    "bell": torch.randn,
    "one-sided": lambda shape: torch.randn(shape).relu(),
    "far from zero": lambda shape: torch.randn(shape) * 0.01 - 5,
    "outliers": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.004).mul(300).add(0.1),
    "rows of any size": lambda shape: torch.randn(shape) * 10 ** -(torch.rand(*shape[:-1], 1) * 44),
    "zeros": torch.zeros,
}


@given(data=st.data())
def test_it_keeps_the_bound(prepare, dtype, data):
    mask, leading = data.draw(masks()), data.draw(LEADING)
    weight = (torch.randn(mask.shape) * mask * 10 ** -(torch.rand(len(mask), 1) * 6)).to(dtype)
    make = INPUT_KINDS[data.draw(st.sampled_from(list(INPUT_KINDS)))]
    x = placed(make((*leading, mask.shape[1])).to(dtype), data.draw(PLACES))
    bias = torch.randn(len(mask)).to(dtype) if data.draw(st.booleans()) else None
    with threads(data.draw(st.sampled_from([2, 1, 3]))):
        packed = prepare(placed(weight, data.draw(st.sampled_from(["plain", "transposed"]))))
        y = sk.linear(x, packed, bias)
    assert torch.equal(packed.to_dense(), rounded(weight) if weight.numel() else weight)
    assert_int8_product(y, x, packed.to_dense(), bias)


@given(mask=masks(), rows=around(1, 6, 12, 16, 33, 150), least=st.sampled_from([1, 120]))
def test_whole_numbers_come_out_exact(prepare, mask, rows, least):
    weight, x = whole_weight(mask, least), whole_inputs(rows, mask.shape[1])
    bias = torch.arange(len(mask)).float()
    assert_exact(sk.linear(x, prepare(weight), bias), x, weight, bias)


def test_the_bound_can_fail(prepare):
    packed, x = prepare(pruned((40, 64), 0.5)), torch.randn(5, 64)
    y, weight = sk.linear(x, packed), packed.to_dense()
    assert not Reference(x, weight, None).accepts(y)
    lost_column = F.pad(x[:, 1:], (1, 0))
    assert not Reference(lost_column, weight, None, is_quantized=True).accepts(y)


@pytest.mark.parametrize("rows", [1, 19])
def test_no_sum_overflows_or_saturates(prepare, rows):
    n_in = 300_000  # 127 * 255 times this is over 2³³
    weight = torch.tensor([[127.0], [-127.0]]).expand(2, n_in)
    x = torch.ones(rows, n_in) * torch.tensor([1.0, -1.0]).repeat(10)[:rows, None]
    torch.testing.assert_close(sk.linear(x, prepare(weight)), (x[:, :1] * weight[:, 0]) * n_in)


def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(prepare, dtype):
    packed, x = prepare(pruned((150, 1100), 0.6).to(dtype)), torch.randn(180, 1100)
    x[::3, 5] *= 500
    x[::7] *= 1e-3
    x, bias = x.to(dtype), torch.randn(150).to(dtype)
    alone = torch.stack([sk.linear(row, packed, bias) for row in x])
    for rows in [*range(40), 127, 180]:
        with threads(1 + rows % 5):
            assert torch.equal(sk.linear(x[:rows], packed, bias), alone[:rows])


def test_the_backends_agree(prepare):
    weight, x = pruned((150, 1100), 0.6), INPUT_KINDS["outliers"]((20, 1100))
    dense = sk.prepare(weight, backend="numba_int8_dense", quantize="int8")
    torch.testing.assert_close(sk.linear(x, prepare(weight)), sk.linear(x, dense))


def test_an_outlier_does_not_drown_the_other_inputs(prepare):
    weight, x = pruned((64, 512), 0.5), torch.randn(9, 512)
    weight[:, 7], x[:, 7] = 0, 1000  # one byte alone would round nearly all the others to zero
    packed = prepare(weight)
    exact = F.linear(x, packed.to_dense())
    assert (sk.linear(x, packed) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_bad_row_is_not_finite_and_affects_no_other(prepare, dtype, poison):
    weight = pruned((40, 1100), 0.7).to(dtype)
    weight[3], weight[:, -1] = 0, 0  # zeros hide nothing
    packed = prepare(weight)
    for rows, column in [(1, 0), (2, 1099), (7, 600), (33, 1099)]:
        x = torch.randn(rows, 1100).to(dtype)
        clean = sk.linear(x, packed)
        x[-1, column] = poison
        y = sk.linear(x, packed)
        assert torch.equal(y[:-1], clean[:-1])
        assert not y[-1].isfinite().any()


@pytest.mark.parametrize(("x_size", "weight_size"), [(3e38, 1e-30), (1e-30, 3e38), (1e-44, 1e30)])
def test_extreme_sizes_keep_the_bound(prepare, x_size, weight_size):
    packed = prepare((torch.rand(20, 300) * 2 - 1) * weight_size)
    x = (torch.rand(3, 300) * 2 - 1) * x_size
    assert_int8_product(sk.linear(x, packed), x, packed.to_dense())


def test_zero_inputs_and_zero_rows_give_exactly_the_bias(prepare):
    weight, x, bias = pruned((20, 100), 0.5), torch.randn(3, 100), torch.randn(20)
    weight[4], x[1] = 0, 0
    y = sk.linear(x, prepare(weight), bias)
    assert torch.equal(y[1], bias)
    assert (y[:, 4] == bias[4]).all()


def test_a_sparse_source_packs_as_the_dense_one_does(prepare):
    weight, x = pruned((300, 1200), 0.9), torch.randn(9, 1200)
    weight[0, :2] = torch.tensor([5.0, 1e-3])  # which is rounded to zero
    dense = prepare(weight)
    for sparse in (scipy.sparse.coo_array(weight.numpy()), weight.to_sparse()):
        packed = prepare(sparse)
        assert (packed.structure.nnz, packed.structure.layout) == (dense.structure.nnz, "coo")
        assert torch.equal(sk.linear(x, packed), sk.linear(x, dense))


@pytest.mark.parametrize(
    ("sparsity", "pattern"),
    [(0, ""), (0.5, ""), (0.5, "2:4"), (0.7, ""), (0.9, ""), (0.99, ""), (0.7, "skewed")],
)
def test_the_predicted_size_is_close(prepare, sparsity, pattern):
    planned = planned_of(prepare(pruned((1024, 768), sparsity, pattern)))
    predicted = BACKENDS[planned.plan(1).backend].layout.nbytes(planned.estimator.problem)
    assert planned.nbytes == pytest.approx(predicted, rel=0.15)


@pytest.mark.parametrize("backend", ["numba_int8_dense", "numba_int8_bitmask"])
def test_bypassing_the_caches_changes_no_result(backend):
    stock, bypassed = nn.Sequential(pruned_linear(1100, 300)), []
    usual = sk.convert(copy.deepcopy(stock), backend=backend, quantize="int8")
    for codes in (0, int8.MOST_BYPASSING - 1, int8.MOST_BYPASSING):
        options = {"backend": backend, "quantize": "int8", "working_set": 4 * codes}
        ours = sk.freeze(copy.deepcopy(stock), **options)
        assert all(torch.equal(ours(x), usual(x)) for x in torch.randn(15, 1100).split([1, 3, 11]))
        problem = ours[0].weight.backing.planned.estimator.problem
        problem = dataclasses.replace(problem, cpu=CPUS["avx2"])
        bypassed.append(BACKENDS[backend].tiling(problem).bypasses)
    assert bypassed == [False, True, False]


def test_a_small_weight_takes_both_threads_if_it_comes_from_memory():
    dense = BACKENDS["numba_int8_dense"]
    for working_set, launches in [(0, 0), (1 << 30, 1)]:
        own = problem((576, 576), 0, cpu=INT8_CPUS["vnni"], working_set=working_set)
        assert dense.work(dataclasses.replace(own, format=INT8), 1)["launch"] == launches
