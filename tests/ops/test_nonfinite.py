"""An Inf or NaN in b reaches only the rows of a sparse matrix that refer to it, as in scipy."""

import math

import numpy as np
import pytest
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
