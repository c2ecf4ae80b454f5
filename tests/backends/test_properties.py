"""Every backend against float64. `.ci/run` repeats this file for each vector target."""

import math

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.backends.cpu import numba_base
from sparsekit.backends.registry import BACKENDS, unavailable
from sparsekit.weights.matrix import dtype_name
from sparsekit.weights.synthetic import pruned

from ..helpers import (
    CPU_BACKENDS,
    DTYPES,
    OWN_KERNELS,
    assert_product,
    pattern_for,
    small_integers,
    threads,
    weight_for,
)

pytestmark = pytest.mark.slow


def around(*edges):
    return st.sampled_from(sorted({edge + step for edge in edges for step in (-1, 0, 1)}))


OUTPUTS = around(1, 4, 8, 16, 32, 256, 512)
INPUTS = around(1, 4, 8, 16, 32, 48, 64, 96, 128, 256, 400)
ROWS = around(1, 4, 8, 16, 20, 32, 48, 64, 80, 96, 112, 128, 144, 160)


@pytest.fixture(params=CPU_BACKENDS)
def backend(request):
    """tests/cuda has those that need a GPU."""
    return request.param


@pytest.fixture(params=DTYPES, ids=dtype_name)
def dtype(request, backend):
    if reason := unavailable(backend, request.param):
        pytest.skip(f"{backend}: {reason}")
    return request.param


@pytest.fixture
def eager_threads(monkeypatch):
    """Use every thread, however little there is to do."""
    monkeypatch.setattr(numba_base, "THREAD_WORTH", 1e-9)


@st.composite
def masks(draw, backend):
    n_out, n_in, pattern = draw(OUTPUTS), draw(INPUTS), pattern_for(backend)
    sparsity = draw(st.sampled_from([0.5, 0.0, 0.9, 0.99, 1.0, 0.2]))
    seed = draw(st.integers(0, 1000))
    torch.manual_seed(seed)
    if pattern == "2:4":
        shape = n_out, (n_in + 3) // 4 * 4
        return (pruned(shape, 0.5, "2:4", seed) != 0) & (torch.rand(shape) >= sparsity)
    if draw(st.integers(0, 3)) == 0:  # whole rows and columns
        return (torch.rand(n_out, 1) >= sparsity / 2) & (torch.rand(n_in) >= sparsity / 2)
    if pattern == "block":
        return (torch.rand((n_out + 3) // 4, n_in) >= sparsity).repeat_interleave(4, 0)
    mask = torch.rand(n_out, n_in) >= sparsity
    if draw(st.booleans()):  # skewed: a few full rows among nearly empty ones
        mask &= torch.rand(n_out, n_in) < torch.rand(n_out, 1) ** 4
        mask |= torch.rand(n_out, 1) < 0.05
    return mask


def placed(tensor, how):
    """The same values, elsewhere in memory, with NaN in the gaps."""
    shape, nan = tensor.shape, torch.tensor(math.nan, dtype=tensor.dtype)
    if how == "misaligned":
        return nan.repeat(tensor.numel() + 2)[1:-1].view(shape).copy_(tensor)
    if how == "padded":
        return nan.repeat(*shape[:-1], shape[-1] + 3)[..., 1:-2].copy_(tensor)
    if how == "stepped":
        return nan.repeat(*shape[:-1], shape[-1] * 2)[..., ::2].copy_(tensor)
    if how == "transposed":
        order = list(range(tensor.ndim))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    if how == "repeated" and tensor.ndim > 1:
        return tensor[:1].expand(shape)
    return tensor


PLACES = st.sampled_from(["plain", "misaligned", "padded", "stepped", "transposed", "repeated"])
LEADING = st.one_of(
    st.tuples(ROWS),
    st.just(()),
    st.tuples(st.integers(0, 3), ROWS),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 9)),
)


@given(data=st.data())
def test_matches_float64(backend, dtype, eager_threads, data):
    mask, leading = data.draw(masks(backend)), data.draw(LEADING)
    if 0 in mask.shape and backend == "dense_packed":
        return
    exact = data.draw(st.booleans(), label="exact")
    make = (
        small_integers
        if exact
        else lambda shape, dtype: (
            (torch.rand(shape) + 0.01).mul(torch.randn(shape).sign()).to(dtype)
        )
    )
    weight = placed(
        make(mask.shape, dtype) * mask,
        data.draw(st.sampled_from(["plain", "transposed", "padded"])),
    )
    x = placed(make((*leading, mask.shape[1]), dtype), data.draw(PLACES))
    bias = (
        placed(make((mask.shape[0],), dtype), data.draw(PLACES))
        if data.draw(st.booleans())
        else None
    )

    with threads(data.draw(st.sampled_from([2, 1, 3]))):
        packed = sk.prepare(weight, backend=backend)
        y = sk.linear(x, packed, bias)

    assert packed.plan(math.prod(leading)).backend == backend
    assert torch.equal(packed.to_dense(), weight)
    assert y.is_contiguous()
    assert_product(y, x, weight, bias)
    if exact and backend in OWN_KERNELS:  # summed in float32 and rounded once
        assert torch.equal(
            y,
            F.linear(x.double(), weight.double(), None if bias is None else bias.double()).to(
                dtype
            ),
        )


def test_every_row_count_and_so_every_panel_width(backend, dtype):
    weight = (weight_for(backend, (36, 136)) != 0) * small_integers((36, 136), dtype)
    x, bias = small_integers((180, 136), dtype), small_integers((36,), dtype)
    packed = sk.prepare(weight, backend=backend)
    for rows in range(len(x)):
        assert_product(sk.linear(x[:rows], packed, bias), x[:rows], weight, bias)


@pytest.mark.parametrize("sparsity", [0.3, 0.9999])
@pytest.mark.parametrize("rows", [1, 19])
def test_over_65536_columns(backend, sparsity, rows):
    mask = weight_for(backend, (20, 140_000), sparsity) != 0
    mask[:4, -4:] = torch.tensor([False, False, True, True])
    weight, x = mask * small_integers(mask.shape), small_integers((rows, 140_000))
    packed = sk.prepare(weight, backend=backend)
    assert torch.equal(sk.linear(x, packed), F.linear(x, weight))
    assert torch.equal(packed.to_dense(), weight)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 17, 64])
def test_any_thread_count(backend, count, eager_threads):
    mask = weight_for(backend, (1100, 72)) != 0
    mask[200:900] = False
    weight, bias = mask * small_integers(mask.shape), small_integers((1100,))
    packed_before = sk.prepare(weight, backend=backend)
    with threads(count):
        for packed in (packed_before, sk.prepare(weight, backend=backend)):
            for rows in (1, 5, 300):
                x = small_integers((rows, 72))
                assert torch.equal(sk.linear(x, packed, bias), F.linear(x, weight, bias))
        assert torch.get_num_threads() == count


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_row_affects_no_other_row_or_later_call(backend, dtype, poison):
    weight = weight_for(backend, (40, 100)).to(dtype)
    packed = sk.prepare(weight, backend=backend)
    wider = sk.prepare(weight_for(backend, (40, 300)).to(dtype), backend=backend)
    for rows in (2, 7, 33):
        sk.linear(torch.full((rows, 300), poison, dtype=dtype), wider)  # soils the scratch space
        for bad in (0, rows - 1):
            x, good = torch.randn(rows, 100).to(dtype), torch.arange(rows) != bad
            x[bad] = poison
            y = sk.linear(x, packed)
            assert_product(y[good], x[good], weight)
            assert not y[bad][weight.any(1)].isfinite().any()


def test_nan_inf_and_subnormal_weights_are_kept(backend, dtype):
    weight = torch.zeros(8, 8, dtype=dtype)
    tiny = torch.finfo(dtype).smallest_normal / 4
    weight[:4, 5] = torch.tensor([math.nan, math.inf, -math.inf, tiny], dtype=dtype)
    packed = sk.prepare(weight, backend=backend)
    torch.testing.assert_close(packed.to_dense(), weight, rtol=0, atol=0, equal_nan=True)
    y = sk.linear(torch.ones(3, 8, dtype=dtype), packed)
    torch.testing.assert_close(y, weight.sum(1).expand(3, 8), rtol=0, atol=tiny, equal_nan=True)


def test_a_sparse_source_packs_as_the_dense_one_does(backend):
    weight = weight_for(backend, (300, 200))
    packed, x = (
        sk.prepare(scipy.sparse.coo_array(weight.numpy()), backend=backend),
        torch.randn(9, 200),
    )
    assert torch.equal(packed.to_dense(), weight)
    assert_product(sk.linear(x, packed), x, weight)


@pytest.mark.parametrize("sparsity", [0.5, 0.9, 0.99])
def test_the_predicted_size_is_close(backend, sparsity):
    packed = sk.prepare(weight_for(backend, (1024, 768), sparsity), backend=backend)
    predicted = BACKENDS[backend].layout.nbytes(packed._planned.estimator.problem)
    assert packed.nbytes == pytest.approx(predicted, rel=0.25 if "block" in backend else 0.1)
