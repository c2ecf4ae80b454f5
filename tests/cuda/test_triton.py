"""The Triton backends through the public API: under the interpreter, and on any real GPU."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.backends.cuda import gaps, trial, triton_base
from sparsekit.backends.registry import BACKENDS
from sparsekit.weights import synthetic
from sparsekit.weights.formats.quantized import quantized
from sparsekit.weights.matrix import DenseMatrix
from sparsekit.weights.numerics import relative_bound, underflow_bound

from ..backends.test_properties import PLACES, around, placed
from ..helpers import never_waiting, small_integers

pytestmark = pytest.mark.slow

HALVES = torch.bfloat16, torch.float16
KERNELS = [
    ("triton_gaps", None),
    ("triton_gaps", "int8"),
    ("triton_2_4", None),
    ("triton_2_4", "int8"),
    ("triton_int8_dense", "int8"),
]
CASES = [(name + how, quantize) for name, quantize in KERNELS for how in ("", "_unpack")]
every_case = pytest.mark.parametrize(("backend", "quantize"), CASES)
every_kernel = pytest.mark.parametrize(("backend", "quantize"), KERNELS)


def mask_for(backend, shape, sparsity=0.5):
    mask = torch.rand(shape) >= sparsity
    return mask & (synthetic.pruned(shape, 0.5, "2:4") != 0) if "2_4" in backend else mask


def exact_weight(weight, quantize):
    """In float64, what the kernels multiply by: for int8, the CPU's codes times its scales."""
    if quantize is None:
        return weight.double()
    matrix = quantized(DenseMatrix(weight.cpu()), "int8")
    return (matrix.dense_codes.double() * matrix.scales.double()[:, None]).to(weight.device)


def assert_within_bound(y, x, weight, bias, is_unpacked=False):
    """The float bound, with no allowance for rounding x."""
    operands = [each.double() for each in (x, weight, bias) if each is not None]
    relative = relative_bound(x.dtype, weight.shape[1])
    relative += torch.finfo(x.dtype).eps / 2 * is_unpacked  # which rounds each scaled code
    allowed = F.linear(*(each.abs() for each in operands)) * relative
    assert (y.dtype, y.device, y.is_contiguous()) == (x.dtype, x.device, True)
    errors = (y.double() - F.linear(*operands)).abs()
    assert (errors <= allowed + underflow_bound(x.dtype, weight.shape[1])).all()


@every_case
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_matches_float64(gpu, full_precision_sums, backend, quantize, data):
    takes_float32 = quantize and ("gaps" in backend or "unpack" in backend)
    dtype = data.draw(st.sampled_from([*HALVES, *[torch.float32] * bool(takes_float32)]))
    tall, wide = ((128, 5000), (1024, 4096)) if gpu.type == "cuda" else ((), ())
    n_out = data.draw(around(2, 8, 32, *tall))
    n_in = data.draw(around(2, 16, 128, 256, 512, *wide))
    n_in += -n_in % 4 * ("2_4" in backend)
    rows = around(1, 2) if "gaps" in backend else around(1, 8, 16, 32, 64)
    leading = data.draw(st.one_of(st.tuples(rows), st.just(()), st.just((3, 1, 2))))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    mask = mask_for(backend, (n_out, n_in), data.draw(st.sampled_from([0.5, 0, 0.9, 0.99, 1])))
    if data.draw(st.booleans()):  # uneven rows
        mask &= torch.rand(n_out, n_in) < torch.rand(n_out, 1) ** 4

    def draw(values, places=PLACES):
        with torch.device(gpu):
            return placed(values.to(gpu, dtype), data.draw(places))

    weight = draw(
        torch.randn(mask.shape) * mask, st.sampled_from(["plain", "transposed", "padded"])
    )
    x = draw(torch.randn(*leading, n_in))
    bias = draw(torch.randn(n_out)) if data.draw(st.booleans()) else None
    packed = sk.prepare(weight, backend=backend, quantize=quantize)
    with data.draw(st.sampled_from([torch.enable_grad, torch.no_grad, torch.inference_mode]))():
        y = sk.linear(x, packed, bias)
    exact = exact_weight(weight, quantize)
    assert packed.plan(math.prod(leading)).backend == backend
    assert torch.equal(packed.to_dense(), exact.float().to(dtype))
    assert_within_bound(y, x, exact, bias, is_unpacked=bool(quantize) and "unpack" in backend)


@every_kernel
def test_packing_in_bands_gives_the_same_arrays(gpu, backend, quantize, monkeypatch):
    weight = (mask_for(backend, (150, 72)) * torch.randn(150, 72)).to(gpu, torch.float16)
    weight[30:100] = 0
    found = []
    for chunk in (1 << 23, 1):
        monkeypatch.setattr(triton_base, "CHUNK", chunk)
        (stored,) = planned_of(
            sk.prepare(weight, backend=backend, quantize=quantize)
        ).stored.values()
        found.append(stored.arrays)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("backend", ["triton_gaps", "triton_2_4"])
@pytest.mark.parametrize("dtype", HALVES)
def test_odd_values_are_kept_and_a_bad_row_affects_no_other(gpu, backend, dtype):
    weight = (mask_for(backend, (10, 100)) * small_integers((10, 100))).to(gpu, dtype)
    x, good = small_integers((3, 100)).to(gpu, dtype), [0, 2]
    x[1] = math.nan
    y = sk.linear(x, sk.prepare(weight, backend=backend))
    assert torch.equal(y[good], F.linear(x[good].double(), weight.double()).to(dtype))
    assert y[1].isnan().all()
    odd = [math.nan, math.inf, -math.inf, torch.finfo(dtype).smallest_normal / 4]
    weight[:4, 4:8] = torch.tensor(odd, dtype=dtype).diag()
    back = sk.prepare(weight, backend=backend).to_dense()
    torch.testing.assert_close(back, weight, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("n_in", [40_000, 70_000])
def test_columns_past_15_and_16_bits(gpu, n_in):
    weight = (torch.rand(2, n_in) < 0.002) * small_integers((2, n_in))
    weight[:, -1] = 1
    weight, x = weight.to(gpu, torch.float16), small_integers((1, n_in)).to(gpu, torch.float16)
    y = sk.linear(x, sk.prepare(weight, backend="triton_gaps"))
    assert torch.equal(y, F.linear(x.float(), weight.float()).half())


@every_kernel
@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def test_the_predicted_size_is_close(gpu, backend, quantize, sparsity):
    weight = synthetic.pruned((256, 2048), sparsity, "2:4" if "2_4" in backend else "unstructured")
    packed = sk.prepare(weight.to(gpu, torch.float16), backend=backend, quantize=quantize)
    predicted = BACKENDS[backend].layout.nbytes(planned_of(packed).estimator.problem)
    assert packed.nbytes == pytest.approx(predicted, rel=0.05)


def test_a_layer_gets_gradients_and_sees_writes(gpu):
    stock = torch.nn.Linear(40, 9).to(gpu, torch.float16)
    stock.weight.data = (mask_for("", (9, 40)) * small_integers((9, 40))).to(stock.weight)
    stock.bias.data = small_integers((9,)).to(stock.bias)
    ours, found = sk.SparseLinear.from_linear(stock, backend="triton_gaps"), []
    x = small_integers((2, 40)).to(stock.weight)
    for layer in (stock, ours):
        layer.weight.data[:, :8] = 0
        (y := layer(inputs := x.clone().requires_grad_())).sum().backward()
        found.append([y, inputs.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert ours.plan(2).backend == "triton_gaps"


@pytest.mark.parametrize("function", ["product", "unpack"])
@every_kernel
def test_a_variant_that_is_wrong_never_serves(
    interpreted, backend, quantize, function, monkeypatch
):
    def spoil(variant, output):
        is_last = function == "unpack" or variant.constants[0] in (2, 32)
        output[0] += variant.function == function and is_last

    monkeypatch.setattr(trial, "_outcomes", {})
    interpreted.spoil = spoil
    weight, x = (mask_for(backend, (8, 64)) * torch.randn(8, 64)).half(), torch.randn(1, 64).half()
    with pytest.warns(sk.SparsekitWarning, match="failed their trial.*Check that Triton"):
        packed = sk.prepare(weight, backend=backend, quantize=quantize)
    interpreted.launches.clear()
    assert (packed.plan(1).backend, "failed its trial" in packed.plan(1).reason) == ("dense", True)
    assert torch.equal(sk.linear(x, packed), F.linear(x, exact_weight(weight, quantize).half()))
    assert interpreted.launches == []


def test_a_kernel_that_does_not_compile_runs_dense(interpreted, monkeypatch):
    def fail(variants, device):
        raise OSError("Python.h: No such file or directory")

    monkeypatch.setattr(trial, "_outcomes", {})
    monkeypatch.setattr(triton_base.launching, "load", fail)
    with pytest.warns(sk.SparsekitWarning, match=r"Python\.h"):
        assert sk.prepare(torch.eye(8).half(), backend="triton_gaps").plan(1).backend == "dense"


def test_the_trial_of_gaps_has_empty_rows_full_rows_and_long_gaps():
    counts = gaps.GAPS.trial_mask(triton_base.TRIAL_SHAPE).sum(1)
    assert (counts.min(), counts.max()) == (0, triton_base.TRIAL_SHAPE[1])
    assert ((counts > 0) & (counts < triton_base.TRIAL_SHAPE[1] / 30)).any()


@pytest.mark.cuda
def test_offsets_past_2_to_the_31(cuda):
    if torch.cuda.mem_get_info(cuda)[0] < 40e9:
        pytest.skip("it needs 40 GB")
    for backend, quantize in KERNELS:  # one at a time, for the memory's sake
        check_large_offsets(cuda, backend, quantize)


def check_large_offsets(cuda, backend, quantize):
    """The weight has over 2**32 elements, and x and y each have over 2**31."""

    def repeated(shape, times):
        part = (mask_for(backend, shape) * torch.randn(shape)).to(cuda, torch.bfloat16)
        return part, part.repeat(times, 1)

    part, weight = repeated((1031, 16384), 255)
    packed, x = sk.prepare(weight, backend=backend, quantize=quantize), torch.randn_like(part[:2])
    del weight
    exact = exact_weight(part, quantize)
    for rows in (1, 2):
        assert_within_bound(sk.linear(x[:rows], packed)[:, -1031:].clone(), x[:rows], exact, None)
    assert torch.equal(packed.to_dense()[-1031:], exact.float().bfloat16())
    del packed
    part = repeated((1024, 1024), 1)[0]
    x = torch.randn(2**21 + 3, 1024, dtype=torch.bfloat16, device=cuda)
    y = sk.linear(x, sk.prepare(part, backend=backend, quantize=quantize))
    assert_within_bound(y[-40:], x[-40:], exact_weight(part, quantize), None)
    del x, y
    torch.cuda.empty_cache()


@pytest.mark.cuda
@every_case
def test_results_repeat_on_several_streams_and_no_call_waits(cuda, backend, quantize):
    weight = (mask_for(backend, (4096, 2048)) * torch.randn(4096, 2048)).to(cuda, torch.bfloat16)
    packed = [sk.prepare(each, backend=backend, quantize=quantize) for each in (weight, -weight)]
    inputs = [torch.randn_like(weight[:rows]) for rows in (1, 2, 9, 40)]
    expected, found = [sk.linear(x, packed[0]) for x in inputs], []
    torch.cuda.synchronize()

    def serve(sign):
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append([sk.linear(x, packed[sign < 0]) * sign for x in inputs * 30])

    threads = [threading.Thread(target=serve, args=[sign]) for sign in (1, -1, 1, -1)]
    with never_waiting():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    torch.cuda.synchronize()
    assert len(found) == 4
    assert all(all(map(torch.equal, results, expected * 30)) for results in found)


@pytest.mark.cuda
@every_kernel
def test_packing_takes_bounded_memory(cuda, backend, quantize):
    weight = synthetic.pruned_on(cuda, (32768, 8192), "2:4").bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed = sk.prepare(weight, backend=backend, quantize=quantize)
    codes = weight.numel() * bool(quantize)
    assert torch.cuda.max_memory_allocated() - before < packed.nbytes + codes + 300e6
