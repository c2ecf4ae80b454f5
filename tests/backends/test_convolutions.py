"""Every backend's convolution, on any geometry, gives what torch's does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.backends import unfolding
from sparsekit.backends.registry import unavailable
from sparsekit.weights.filters import flattened

from ..helpers import (
    INT8_BACKENDS,
    NOT_HERE,
    assert_int8_product,
    pattern_for,
    small_integers,
    threads,
)
from ..images import PANEL_BACKENDS, convolution, exact

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
CASES = [
    *((name, torch.float32) for name in PANEL_BACKENDS if name not in NOT_HERE),
    *((name, torch.float32) for name in ["numba_lists_gemv_64", "numba_csr", "torch_csr", "dense"]),
    ("numba_bitmask_gemm", torch.bfloat16),
    ("numba_bitmask_gemv", torch.bfloat16),
    ("numba_lists_gemm_128", torch.float16),
    ("numba_lists_gemm_deep", torch.float64),
]


@st.composite
def problems(draw, backend, dtype, dimensions=None):
    dimensions = dimensions or draw(st.integers(1, 2))

    def sizes(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * dimensions))

    settings = {"kernel_size": sizes(1, draw(st.sampled_from([1, 5]))), "dilation": sizes(1, 3)}
    padding = draw(st.sampled_from(["same", "valid", "numbers", "numbers"]))
    if padding != "same":
        settings["stride"] = sizes(1, draw(st.sampled_from([1, 2, 5])))
    settings["padding"] = sizes(0, 4) if padding == "numbers" else padding
    channels, outputs = draw(st.sampled_from([1, 3, 17, 70])), draw(st.sampled_from([1, 37, 530]))
    if pattern_for(backend) != "unstructured":
        channels, outputs = 4 * channels, 4 * outputs
    stock = convolution(
        backend, channels, outputs, dimensions, dtype, bias=draw(st.booleans()), **settings
    )
    spans = [(k - 1) * d + 1 for k, d in zip(stock.kernel_size, stock.dilation, strict=True)]
    sides = [span + more for span, more in zip(spans, sizes(0, 20), strict=True)]
    x = small_integers((draw(st.integers(1, 3)), channels, *sides), dtype)
    if dimensions == 2 and draw(st.booleans()):
        x = x.to(memory_format=torch.channels_last)
    if dimensions == 2 and draw(st.integers(0, 3)) == 0:
        stock.to(memory_format=torch.channels_last)
    return stock, x


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dtype"), CASES, ids=str)
@given(data=st.data(), count=st.sampled_from([1, 2, 3]), is_batched=st.booleans())
def test_it_is_exact_on_small_integers(backend, dtype, data, count, is_batched):
    assume(not unavailable(backend, dtype))
    stock, x = data.draw(problems(backend, dtype))
    x = x if is_batched else x[0]
    with threads(count), torch.no_grad():
        ours = sk.convert(copy.deepcopy(stock), backend=backend)
        y = ours(x)
        assert ours.plan(100).backend == backend
        assert torch.equal(y, exact(stock, x))
        assert torch.equal(ours(x), y)  # by the route that the first call left
        assert torch.equal(ours.weight, stock.weight)
        assert ours.weight.stride() == stock.weight.stride() or 1 in stock.weight.shape
        if dtype is torch.float32:  # the same order in memory, whatever the strides of sides of 1
            expected = stock(x)
            steps = zip(y.shape, y.stride(), expected.stride(), strict=True)
            assert all(own == other for size, own, other in steps if size > 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", INT8_BACKENDS)
@given(data=st.data())
def test_int8_keeps_a_linear_layer_s_bound_on_the_unfolded_image(backend, data):
    stock, x = data.draw(problems(backend, torch.float32, dimensions=2))
    assume(not isinstance(stock.padding, str))
    x, ours = torch.randn_like(x), sk.convert(stock, backend=backend, quantize="int8")
    x = x.to(
        memory_format=data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    )
    patches = F.unfold(x, ours.kernel_size, ours.dilation, ours.padding, ours.stride)
    rows = patches.unflatten(1, (x.shape[1], -1)).permute(0, 3, 2, 1).flatten(2)
    weight = flattened(ours.weight.clone())
    assert_int8_product(ours(x).flatten(2).mT, rows, weight, ours.bias)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("room", [1, 100_000])
@pytest.mark.parametrize("size", [1, 3])
def test_an_image_is_unfolded_in_parts(memory_format, room, size, monkeypatch):
    monkeypatch.setattr(unfolding, "PATCH_BYTES", room)
    stock = convolution("numba_bitmask_gemv", 20, 24, kernel_size=size, padding=size // 2)
    x = small_integers((7, 20, 11, 13)).to(memory_format=memory_format)
    expected = exact(stock, x)
    assert torch.equal(sk.convert(stock, backend="numba_bitmask_gemv")(x), expected)


@pytest.mark.parametrize("backend", ["numba_bitmask_gemm", "numba_lists_gemm_64"])
@pytest.mark.slow
def test_a_nan_reaches_only_the_positions_that_see_it(backend):
    stock = convolution(backend, 8, 16, kernel_size=3, padding=1)
    x = small_integers((2, 8, 6, 6))
    x[0, :, 2, 5] = torch.nan  # in memory it lies just before the next row's padding
    is_spoilt = exact(stock, x).isnan().any(1)
    assert torch.equal(sk.convert(stock, backend=backend)(x).isnan().any(1), is_spoilt)
