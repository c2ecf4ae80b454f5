import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import sparsekit as sk
from sparsekit.weights.synthetic import pruned

from ...helpers import DTYPES, assert_product, needs_jit_trace, pruned_linear


def twins(**options):
    linear = pruned_linear(dtype=options.pop("dtype", torch.float32))
    return linear, sk.SparseLinear.from_linear(linear, backend="numba", **options)


def is_packed(layer):
    return layer.plan(4).backend.startswith("numba")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.slow
def test_it_computes_what_the_linear_does(dtype, bias, mode):
    linear = pruned_linear(200, 300, bias, 0.9, dtype)
    with mode():
        layer, x = sk.SparseLinear.from_linear(linear), torch.randn(2, 9, 200).to(dtype)
        for y in (layer(x), layer(input=x), F.linear(x, layer.weight, layer.bias)):
            assert_product(y, x, linear.weight, linear.bias)
            assert y.requires_grad == (mode is torch.enable_grad)


def test_default_options_pack_a_pruned_layer_and_leave_a_full_one_dense():
    for sparsity, backend, share in [(0.9, "numba", 0.5), (0.0, "dense", 1.0)]:
        linear = pruned_linear(1024, 1024, sparsity=sparsity)
        layer = sk.SparseLinear.from_linear(linear)
        assert all(layer.plan(rows).backend.startswith(backend) for rows in (1, 128))
        assert layer.nbytes <= share * linear.weight.nbytes


@pytest.mark.parametrize("backend", ["dense", "numba"])
def test_from_linear_and_to_linear_copy(backend):
    linear = pruned_linear().eval()
    linear.bias.requires_grad_(False)
    before, state = copy.deepcopy(linear.state_dict()), torch.get_rng_state()
    layer = sk.SparseLinear.from_linear(linear, backend=backend)
    back = layer.to_linear()
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert isinstance(layer, nn.Linear)
    assert isinstance(layer.weight, nn.Parameter)
    assert (type(back), type(back.weight)) == (nn.Linear, nn.Parameter)
    assert torch.equal(state, torch.get_rng_state())
    for module in (linear, back):
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    for module in (layer, back):
        assert (module.training, module.weight.requires_grad, module.bias.requires_grad) == (
            False,
            True,
            False,
        )
        assert repr(module).endswith("Linear(in_features=24, out_features=20, bias=True)")


def test_from_linear_folds_in_a_live_pruning_hook():
    linear, x = prune.l1_unstructured(nn.Linear(24, 20), "weight", 0.5), torch.randn(3, 24)
    linear.weight_orig.data *= 2  # `linear.weight` is now out of date
    torch.testing.assert_close(sk.SparseLinear.from_linear(linear)(x), linear(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "normalise",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_from_linear_folds_in_a_normalisation_without_advancing_it(normalise):
    linear, x = normalise(pruned_linear()), torch.randn(3, 24)
    for parameter in linear.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 1)
    before = copy.deepcopy(linear.state_dict())
    with torch.no_grad():
        layer = sk.SparseLinear.from_linear(linear)
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)
    assert linear.training
    assert layer.weight.requires_grad
    torch.testing.assert_close(layer(x), linear.eval()(x))


def test_from_linear_drops_no_behaviour_in_silence():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match="Doubling has a forward"):
        sk.SparseLinear.from_linear(Doubling(2, 2))
    with (
        pytest.raises(ValueError, match="not initialised"),
        pytest.warns(UserWarning, match="hooks"),
    ):
        sk.SparseLinear.from_linear(nn.LazyLinear(2))


def test_packing_a_layer_again_keeps_its_options():
    linear, layer = twins(keep_pattern=True)
    layer.load_state_dict(linear.state_dict(), assign=True)
    again = sk.SparseLinear.from_linear(layer)
    again(torch.randn(3, 24)).sum().backward()
    assert is_packed(again)
    assert torch.equal(again.weight.grad == 0, linear.weight == 0)
    assert torch.equal(sk.SparseLinear.from_linear(again).weight, linear.weight)


def test_nbytes_counts_what_a_pruning_hook_holds():
    _, layer = twins()
    packed = layer.nbytes
    prune.identity(layer, "weight")
    assert layer.nbytes == packed + 2 * 20 * 24 * 4


@pytest.mark.filterwarnings("ignore")
@needs_jit_trace
def test_a_trace_that_could_not_be_saved_is_refused():
    with pytest.raises(RuntimeError, match="to_linear"):
        torch.jit.trace(twins()[1], torch.ones(2, 24))


def test_the_constructor_initialises_as_nn_linear_does_and_packs_what_is_loaded():
    layer = sk.SparseLinear(512, 512)
    torch.manual_seed(0)
    assert torch.equal(layer.weight, nn.Linear(512, 512).weight)
    layer.load_state_dict(pruned_linear(512, 512, sparsity=0.95).state_dict())
    assert is_packed(layer)


def test_a_layer_made_on_the_meta_device_can_be_filled():
    linear, x = pruned_linear(), torch.randn(3, 24)
    layer = sk.SparseLinear(24, 20, device="meta", backend="numba")
    assert layer(x.to("meta")).shape == (3, 20)
    layer.to_empty(device="cpu").load_state_dict(linear.state_dict())
    torch.testing.assert_close(layer(x), linear(x))
    assert is_packed(layer)


def test_metadata_and_plain_reads_leave_it_packed():
    linear, layer = twins()
    weight, packed = layer.weight, layer.weight.backing.planned
    assert (weight.shape, weight.dtype, weight.device) == (
        (20, 24),
        torch.float32,
        torch.device("cpu"),
    )
    assert (weight == 0).sum() == (linear.weight == 0).sum()
    assert weight.tolist() == linear.weight.tolist()
    assert repr(weight) in repr(linear.weight)
    assert weight.backing.planned is packed


def saved_and_loaded(layer):
    torch.save(layer, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
@pytest.mark.parametrize("backend", ["dense", "numba_bitmask_gemm"])
def test_a_copy_is_equal_and_independent(duplicate, backend):
    linear, x = pruned_linear(), torch.randn(3, 24)
    layer = sk.SparseLinear.from_linear(linear, backend=backend)
    twin = duplicate(layer)
    layer.weight.data.zero_()
    torch.testing.assert_close(twin(x), linear(x))
    assert twin.plan(3).backend == backend
    assert isinstance(twin.weight, nn.Parameter)
    assert twin.weight.requires_grad


def test_state_dict_holds_plain_tensors():
    linear, layer = twins()
    torch.save(layer.state_dict(), buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    torch.testing.assert_close(loaded, linear.state_dict(), rtol=0, atol=0)
    assert is_packed(layer)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_to_converts_the_weight_in_place(dtype):
    linear, layer = twins()
    parameter, x = layer.weight, torch.randn(3, 24).to(dtype)
    layer.to(dtype), linear.to(dtype)
    assert_product(layer(x), x, linear.weight, linear.bias)
    assert layer.weight is parameter
    assert is_packed(layer)


def test_autocast():
    linear, layer = twins()
    with torch.autocast("cpu"):
        for x in (torch.randn(3, 24), torch.randn(3, 24).bfloat16()):
            torch.testing.assert_close(layer(x), linear(x), atol=0.02, rtol=0.02)
        layer(x).sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 24)])
def test_under_autocast_a_dense_plan_multiplies_in_low_precision_as_stock_does(shape):
    linear, found = pruned_linear(), []
    for module in (linear, sk.SparseLinear.from_linear(linear, backend="dense")):
        x = torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).requires_grad_()
        with torch.autocast("cpu"):
            y = module(x)
            with torch.no_grad():
                unrecorded = module(x)
        y.square().sum().backward()
        found.append([y, unrecorded, x.grad, module.weight.grad, module.bias.grad])
    torch.testing.assert_close(*found, atol=0, rtol=0)
    with torch.autocast("cpu"), pytest.raises(sk.SparsekitError, match="must be 24"):
        module(torch.ones(2, 5))


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 24), (0, 24)])
def test_gradients_equal_nn_linears(shape):
    found = []
    for module in twins(dtype=torch.float64):
        x = torch.linspace(-1, 1, torch.Size(shape).numel()).double().view(shape).requires_grad_()
        module(x).relu_().square().sum().backward()
        found.append([x.grad, module.weight.grad, module.bias.grad])
    torch.testing.assert_close(*found)


def test_gradcheck():
    layer = sk.SparseLinear.from_linear(pruned_linear(6, 5, dtype=torch.float64), backend="numba")
    inputs = torch.randn(2, 6, dtype=torch.float64, requires_grad=True), layer.weight, layer.bias
    assert torch.autograd.gradcheck(lambda x, *_: layer(x), inputs)
    assert torch.autograd.gradgradcheck(lambda x, *_: layer(x), inputs)
    assert is_packed(layer)


@pytest.mark.parametrize("keep_pattern", [True, False])
@pytest.mark.parametrize("held", [True, False])
@pytest.mark.filterwarnings("ignore:a write has left a layer dense")
def test_keep_pattern_keeps_zeros_through_adamw(keep_pattern, held):
    linear, layer = twins(keep_pattern=keep_pattern)
    optimiser, _state = torch.optim.AdamW(layer.parameters()), layer.state_dict() if held else None
    for _ in range(3):
        layer(torch.randn(8, 24)).square().sum().backward()
        optimiser.step()
    assert torch.equal(layer.weight == 0, linear.weight == 0) == keep_pattern
    assert not torch.equal(layer.weight, linear.weight)


def test_a_write_that_a_forced_backend_cannot_take_raises_and_loses_nothing():
    linear = nn.Linear(8, 8)
    linear.weight.data = pruned((8, 8), 0.5, "2:4")
    layer = sk.SparseLinear.from_linear(linear, backend="numba_2_4_gemv")
    layer.weight.data.fill_(2)
    with pytest.raises(sk.UnsupportedError, match="2:4"):
        layer(torch.ones(8))
    assert (layer.weight == 2).all()


def test_many_threads_may_make_the_call_that_repacks():
    linear, layer = twins()
    layer.load_state_dict(linear.state_dict())
    inputs = [torch.randn(rows, 24) for rows in (1, 5, 40, 100) * 8]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(layer, inputs), strict=True):
            assert_product(y, x, linear.weight, linear.bias)
    assert layer.weight.backing.planned is not None


@pytest.mark.filterwarnings("ignore")
def test_nested_input_gets_right_answers():
    linear, layer = twins()
    parts = [torch.randn(2, 24), torch.randn(5, 24)]
    for layout in (torch.strided, torch.jagged):
        y = layer(torch.nested.nested_tensor(parts, layout=layout))
        torch.testing.assert_close(list(y.unbind()), [linear(part) for part in parts])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_profiler_shows_each_call_under_its_backends_name(mode):
    layer, x = (
        sk.SparseLinear.from_linear(pruned_linear(), backend="numba_bitmask_gemm"),
        torch.ones(3, 24),
    )
    with mode():
        layer(x)  # which opens the short route
        with torch.profiler.profile(acc_events=True) as profile:
            layer(x), layer(x)
    (event,) = (
        each for each in profile.key_averages() if each.key == "sparsekit::numba_bitmask_gemm"
    )
    assert (event.count, event.cpu_time_total > 0) == (2, True)
