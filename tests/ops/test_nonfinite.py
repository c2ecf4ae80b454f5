"""An Inf or NaN in b reaches only the rows of a sparse matrix that refer to it, as in scipy."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsekit as sk
from sparsekit.backends.registry import BACKENDS
from sparsekit.backends.source import runtime
from sparsekit.kernels.cpu.dense import finite
from sparsekit.weights import synthetic
from sparsekit.weights.formats import INT8

from ..helpers import threads, weight_for


@pytest.mark.parametrize("backend", [n for n in BACKENDS if not n.startswith(("cu", "triton"))])
def test_on_every_backend(backend):
    dense = weight_for("numba_2_4_gemv", (48, 64)).sign() * (torch.rand(48, 64) < 0.5)
    quantize = None if BACKENDS[backend].formats != (INT8,) else "int8"
    try:
        packed = sk.prepare(dense.to_sparse(), backend=backend, quantize=quantize)
    except sk.UnsupportedError as refusal:
        pytest.skip(str(refusal))
    a, bias = dense.to_sparse(), torch.ones(48)

    def check(found, expected):
        torch.testing.assert_close(found, expected, equal_nan=True)

    for columns, value in [(1, math.nan), (5, math.inf), (40, -math.inf)]:
        b, grad = torch.ones(64, columns), torch.ones(48, columns)
        packed @ b  # so that the next call takes the short route
        b[0, 0] = b[-1, -1] = grad[0] = value
        expected = a @ b
        assert 0 < expected.isfinite().all(1).sum() < 48
        check(packed @ b, expected)
        check(packed @ b[:, 0], expected[:, 0])
        check(torch.from_numpy(packed @ b.numpy()), expected)
        check(sk.linear(b.T[None], packed, bias)[0], expected.T + bias)
        check(torch.vmap(packed.__matmul__, 1, 1)(b), expected)
        check(torch.autograd.grad(packed @ b.requires_grad_(), b, grad)[0], a.T @ grad)


def test_csr_is_made_only_when_it_is_needed_and_is_counted():
    a = synthetic.pruned((48, 64), 0.5).to_sparse()
    packed = sk.prepare(a, backend="dense")
    packed @ np.full(64, np.finfo(np.float32).max / 1000, np.float32)
    assert packed.nbytes == 48 * 64 * 4
    packed @ np.full(64, np.nan, np.float32)
    assert packed.nbytes == 48 * 64 * 4 + 8 * packed.structure.nnz + 4 * 49


@pytest.mark.parametrize("dtype", finite.INFINITY)
@pytest.mark.parametrize("size", [1, 37, 5 * finite.RUN + 3, 1 << 18])
def test_the_search_finds_one_anywhere_and_only_those(dtype, size):
    largest = torch.finfo(getattr(torch, dtype)).max
    whole = torch.full((size + 2,), math.nan, dtype=getattr(torch, dtype))
    values = whole[1:-1].fill_(-largest)
    with threads(2):
        are_finite = finite.bind(runtime(), dtype, size)
    for place in (0, size // 2, size - 1):
        for value in (math.inf, -math.inf, math.nan, largest):
            values[place] = value
            assert are_finite(values.data_ptr()) == (value == largest)


@pytest.mark.parametrize("backend", ["numba_csr", "numba_slices", "torch_csr", "dense"])
@pytest.mark.parametrize("columns", [1, 5])
def test_a_nan_passes_through_a_stored_zero(backend, columns):
    a = scipy.sparse.csr_array(np.eye(40, k=1) + np.eye(40, k=-3))
    a.data[::3] = 0
    packed, b = sk.prepare(a, backend=backend), np.ones((40, columns))
    b[::2, -1] = np.nan
    x = torch.ones(40, columns, dtype=torch.float64, requires_grad=True)
    (packed @ x).backward(torch.from_numpy(b))
    assert np.array_equal(x.grad, a.T @ b, equal_nan=True)
    for ours, theirs in (packed, a), (packed.T, a.T), (pickle.loads(pickle.dumps(packed)), a):
        assert np.array_equal(ours @ b, theirs @ b, equal_nan=True)
        assert np.array_equal(b.T @ ours, b.T @ theirs, equal_nan=True)
