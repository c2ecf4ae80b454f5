"""Every backend that a GPU can run, against float64."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.backends.cuda import trial
from sparsekit.backends.registry import unavailable
from sparsekit.host import devices
from sparsekit.weights import matrix, structure
from sparsekit.weights.matrix import DenseMatrix, dtype_name
from sparsekit.weights.synthetic import pruned

from ..backends.test_properties import LEADING, PLACES, masks, placed
from ..helpers import (
    DTYPES,
    SEMI_STRUCTURED,
    assert_product,
    never_waiting,
    pruned_linear,
    small_integers,
)

pytestmark = pytest.mark.usefixtures("full_precision_sums")


@pytest.fixture(params=["dense", "torch_csr", *SEMI_STRUCTURED])
def backend(request):
    return request.param


@pytest.fixture(params=DTYPES, ids=dtype_name)
def dtype(request, backend, device):
    reason = unavailable(backend, request.param, device)  # a failed trial warns, which fails this
    assert not trial._failed
    if reason:
        pytest.skip(f"{backend}: {reason}")
    return request.param


def two_of_four(shape, dtype, device, thinned=0.2):
    mask = (pruned(shape, 0.5, "2:4") != 0) & (torch.rand(shape) >= thinned)
    return (mask * small_integers(shape)).to(device, dtype)


@given(data=st.data())
@pytest.mark.slow
def test_matches_float64(backend, dtype, device, data):
    mask = data.draw(masks("numba_2_4_gemv" if backend in SEMI_STRUCTURED else backend))
    if mask.numel() == 0 and backend != "dense":
        return
    leading = data.draw(LEADING)

    def draw(values, places=PLACES):
        with torch.device(device):
            return placed(values.to(device, dtype), data.draw(places))

    weight = draw(
        torch.randn(mask.shape) * mask, st.sampled_from(["plain", "transposed", "padded"])
    )
    x = draw(torch.randn(*leading, mask.shape[1]))
    bias = draw(torch.randn(len(mask))) if data.draw(st.booleans()) else None
    packed = sk.prepare(weight, backend=backend, rows=8)
    with data.draw(st.sampled_from([torch.enable_grad, torch.no_grad, torch.inference_mode]))():
        y = sk.linear(x, packed, bias)
    assert packed.plan(math.prod(leading)).backend == backend
    assert torch.equal(packed.to_dense(), weight)
    assert (y.is_contiguous(), y.device) == (True, device)
    assert_product(y, x, weight, bias)


def test_odd_values_are_kept_and_a_bad_row_affects_no_other(backend, dtype, device):
    weight, x = two_of_four((40, 100), dtype, device), small_integers((9, 100)).to(device, dtype)
    x[3] = math.nan
    good = torch.arange(9, device=device) != 3
    assert_product(sk.linear(x, sk.prepare(weight, backend=backend, rows=9))[good], x[good], weight)
    odd = [math.nan, math.inf, -math.inf, torch.finfo(dtype).smallest_normal / 4]
    weight[:4, 4:8] = torch.tensor(odd, dtype=dtype).diag()
    back = sk.prepare(weight, backend=backend, rows=9).to_dense()
    torch.testing.assert_close(back, weight, rtol=0, atol=0, equal_nan=True)


def test_a_layer_trains_autocasts_and_sees_writes(backend, dtype, device):
    stock = pruned_linear(72, 40).to(device, dtype)
    stock.weight.data = two_of_four((40, 72), dtype, device)
    stock.bias.data = small_integers((40,)).to(device, dtype)
    ours = sk.SparseLinear.from_linear(stock, backend=backend, rows=8)
    x, found = torch.randint(-1, 2, (5, 3, 72)).to(device, dtype), []
    for layer in (stock, ours):
        layer.weight.data[:, :8] = 0
        inputs = x.clone().requires_grad_()
        (y := layer(inputs.transpose(0, 1))).sum().backward()
        with torch.autocast(device.type, torch.bfloat16):
            cast = layer(x if dtype is torch.float64 else x.float())
        with torch.inference_mode():
            empty = layer(x[:0])
        found.append([y, cast, empty, inputs.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert ours.plan(15).backend == backend
    with pytest.raises(RuntimeError, match="must be 72"):  # torch would pad it, and accept it
        ours(x[..., :70])


@given(data=st.data(), chunk=st.sampled_from([1, 700, 1 << 23]))
def test_analysis_on_the_device_equals_that_on_the_host(device, data, chunk):
    mask = data.draw(
        masks(data.draw(st.sampled_from(["numba_2_4_gemv", "numba_lists_block_128", "dense"])))
    )
    weight = mask * torch.tensor(data.draw(st.sampled_from([1.0, math.nan])) if mask.all() else 1.0)
    expected = sk.analyze(weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "_DEVICE_CHUNK", chunk)
        patch.delattr(DenseMatrix, "mask")  # the host's copy
        patch.setattr(torch.Tensor, "is_cpu", False)
        assert structure.survey(DenseMatrix(weight.to(device))) == expected


@pytest.mark.cuda
def test_a_call_never_waits_for_the_gpu(cuda, backend):
    if reason := unavailable(backend, torch.float16, cuda):
        pytest.skip(reason)
    weight = two_of_four((100, 200), torch.float16, cuda)
    packed = sk.prepare(weight, backend=backend, rows=16)
    inputs = [weight.new_ones(rows, 200) for rows in (1, 16, 33, 16)]
    with never_waiting():
        results = [sk.linear(x, each) for x in inputs for each in (packed, weight)]
    assert all(torch.equal(*results[i : i + 2]) for i in range(0, len(results), 2))


@pytest.mark.cuda
def test_moving_a_layer_plans_it_again(cuda):
    stock = pruned_linear(512, 512, sparsity=0.95)
    layer, x = sk.SparseLinear.from_linear(stock), torch.randn(4, 512)
    weight, expected = layer.weight, stock(x)
    for place in [*devices.gpus(), torch.device("cpu")]:
        assert layer.to(place).weight is weight
        assert weight.backing.planned.device == place
        assert layer.plan(4).backend.startswith("numba") == (place.type == "cpu")
        torch.testing.assert_close(copy.deepcopy(layer)(x.to(place)).cpu(), expected)


@pytest.mark.cuda
def test_a_captured_graph_outlives_the_packed_weight(cuda):
    stock = pruned_linear(256, 256).to(cuda).requires_grad_(False)
    layer, x = (
        sk.SparseLinear.from_linear(stock, backend="torch_csr"),
        torch.ones(8, 256, device=cuda),
    )
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.state_dict(), torch.cuda.empty_cache()
    graph.replay()
    torch.testing.assert_close(y, stock(x))
