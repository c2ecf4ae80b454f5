"""A converted convolution keeps all that a converted linear layer does."""

import copy
import json
import pickle

import pytest
import safetensors
import torch
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.ops import dispatch

from ...helpers import assert_sparse, converted_names, needs_jit_trace, pruned_like, reasons

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FORMATS = [torch.contiguous_format, torch.channels_last]
X = torch.randn(2, 8, 9, 10, generator=torch.Generator().manual_seed(0))


def network(sparsity=0.8):
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.Conv2d(16, 24, 1, stride=2, bias=False),
        nn.Flatten(2),
        nn.Conv1d(24, 8, 3, dilation=2, padding="same"),
    )
    for layer in model[::2]:
        layer.weight.data = pruned_like(layer.weight, sparsity) / 4
    return model


def twins(memory_format=torch.contiguous_format, **options):
    stock = network()
    stock[:3].to(memory_format=memory_format)
    return stock, sk.convert(copy.deepcopy(stock), **{"backend": "numba"} | options)


def gradients(model, x, order=1):
    x = x.clone().requires_grad_()
    loss = model(x).square().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return torch.autograd.grad(loss, [x, *model.parameters()])


def close(one, other):
    torch.testing.assert_close(one, other, atol=1e-3, rtol=1e-3)


@pytest.fixture
def products(monkeypatch):
    """The backend of each convolution that runs on a kernel."""
    backends, multiply = [], dispatch.multiply

    def spy(op, x, packed, *others):
        backends.append(packed.plan(100).backend)
        return multiply(op, x, packed, *others)

    monkeypatch.setattr(dispatch, "multiply", spy)
    return backends


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_are_a_stock_layer_s(memory_format, order, products):
    stock, ours = twins(memory_format)
    close(gradients(ours, X, order), gradients(stock, X, order))
    assert [name[:5] for name in products] == ["numba"] * 3


def test_one_image_with_no_batch_has_gradients_too():
    stock, ours = twins()
    close(gradients(ours[:3], X[0]), gradients(stock[:3], X[0]))


def test_a_write_between_the_passes_is_caught():
    for model in twins():
        y = model(X)
        nn.init.zeros_(model[2].weight)
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()


@pytest.mark.parametrize("memory_format", FORMATS)
def test_keep_pattern_trains_as_a_live_mask_does(memory_format):
    stock, ours = twins(memory_format, keep_pattern=True)
    for layer in stock[::2]:
        prune.custom_from_mask(layer, "weight", layer.weight != 0)
    for model in (stock, ours):
        optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for _ in range(3):
            optimiser.zero_grad()
            model(X).square().mean().backward()
            optimiser.step()
    close(ours(X), stock(X))
    assert_sparse(ours, 3)
    assert all(
        torch.equal(a.weight != 0, b.weight_mask != 0)
        for a, b in zip(ours[::2], stock[::2], strict=True)
    )


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_state_copies_and_restore_keep_the_values_and_their_order(memory_format, quantize):
    stock, ours = twins(memory_format, quantize=quantize)
    y = ours(X)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(X), y)
        assert_sparse(twin, 3)
    state = ours.state_dict()
    assert torch.equal(ours(X), y) if quantize else torch.allclose(ours(X), y, atol=1e-5)
    sk.restore(ours)
    assert [type(each) for each in ours] == [type(each) for each in stock]
    assert all(each.requires_grad for each in ours.parameters())
    for found in (state, ours.state_dict()):
        limit = 0.01 if quantize else 0
        torch.testing.assert_close(found, stock.state_dict(), atol=limit, rtol=0, check_stride=True)


def test_a_write_to_an_int8_weight_is_rounded_and_used():
    stock, ours = twins(quantize="int8")
    with torch.no_grad():
        for model in (stock, ours):
            model[0].weight[3] = torch.linspace(-1, 1, 72).view(8, 3, 3)
    expected = sk.convert(stock, backend="numba", quantize="int8")
    assert torch.equal(ours(X), expected(X))
    assert torch.equal(ours[0].weight, expected[0].weight)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_compact_file_leaves_the_zeros_out(tmp_path, memory_format, quantize):
    _, ours = twins(memory_format, quantize=quantize)
    sk.save(ours, path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["sparsekit"])["version"] == 2
        assert len(file.get_tensor("0.weight:values")) == ours[0].weight.count_nonzero()
    empty = network().to("meta")
    empty[:3].to(memory_format=memory_format)
    loaded = sk.load(empty, path, backend="numba")
    assert torch.equal(loaded(X), ours(X))
    assert_sparse(loaded, 3)
    assert loaded[0].weight.stride() == ours[0].weight.stride()
    assert torch.equal(dict(sk.read_weights(path))["4.weight"], ours[4].weight)


@pytest.mark.slow
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_whole_and_sees_writes(
    memory_format, compiler, products, monkeypatch, tmp_path
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    stock, ours = twins(memory_format)
    compiled = torch.compile(ours, backend=compiler, fullgraph=True, dynamic=True)
    close(gradients(compiled, X), gradients(stock, X))
    for model in (stock, ours):
        model[2].weight.data.mul_(2)
    x = torch.randn(3, 8, 12, 7)
    with torch.no_grad():
        close(compiled(x), stock(x))
    assert [name[:5] for name in products] == ["numba"] * 6


@pytest.mark.slow
def test_it_exports():
    stock, ours = twins()
    program = torch.export.export(ours.requires_grad_(False), (X,))
    close(program.module()(X), stock(X))
    close(program.run_decompositions().module()(X), stock(X))


def test_under_autocast_a_dense_plan_convolves_in_low_precision_as_stock_does():
    stock, x = nn.Conv2d(8, 8, 3), torch.randn(1, 8, 6, 6)
    ours = sk.convert(copy.deepcopy(stock), backend="dense")
    with torch.autocast("cpu"), torch.no_grad():
        assert torch.equal(ours(x), stock(x))


def test_autocast_and_vmap():
    stock, ours = twins()
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = ours(X), stock(X)
    torch.testing.assert_close(y, expected, atol=0.05, rtol=0.05)
    close(torch.vmap(ours)(X[:, None]), stock(X)[:, None])


def test_it_follows_a_stride_that_is_changed_afterwards():
    stock, ours = twins()
    ours(X)
    for model in (stock, ours):
        model[2].stride, model[4].dilation = (1, 3), (1,)
    close(ours(X), stock(X))


@pytest.mark.parametrize(
    "x",
    [X[:, :5], X.double(), X[0, 0], X[None], X[..., :0], X[..., :1], X.long(), "x"],
    ids=lambda x: "",
)
def test_bad_input_gets_torch_s_own_error(x):
    stock = nn.Conv2d(8, 8, 3)
    with pytest.raises((RuntimeError, TypeError)) as expected:
        stock(x)
    ours = sk.convert(stock, backend="numba")
    with pytest.raises(expected.type) as found:
        ours(x)
    assert str(found.value)[:30] == str(expected.value)[:30]


def test_odd_input_is_right_or_refused():
    stock, ours = (model[0] for model in twins())
    stock.padding_mode = ours.padding_mode = "zeros"
    for x in [X[:0], X[..., ::2], X[:1].expand(3, -1, -1, -1), torch._neg_view(X), X.mT, X[1:]]:
        close(ours(x), stock(x))
    freed = X.clone()
    ours(freed)
    freed.untyped_storage().resize_(8)
    with pytest.raises(sk.SparsekitError, match="freed"):
        ours(freed)


class Causal(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x.flip(-1), weight, bias)


def test_other_convolutions_are_left_with_a_reason():
    model = nn.ModuleDict(
        {
            "grouped": nn.Conv2d(8, 8, 3, groups=2),
            "transposed": nn.ConvTranspose2d(8, 8, 3),
            "3-D": nn.Conv3d(8, 8, 3),
            "of its own": Causal(8, 8, 3),
            "not initialised": nn.LazyConv2d(8, 3),
            "2:4": nn.Conv2d(8, 8, 3),
        }
    )
    found = reasons(model, backend="numba_2_4_gemm")
    assert all(word in found[word] for word in model)
    with pytest.warns(sk.SparsekitWarning, match="no layer was converted"):
        sk.convert(model, backend="numba_2_4_gemm")


def test_it_is_converted_only_where_it_wins():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3))
    model[1].weight.data = pruned_like(model[1].weight, 0.9)
    assert converted_names(sk.convert(model)) == ["1"]
    assert "F.conv2d" in model[1].plan(1000).reason
    assert not isinstance(model[1], sk.SparseLinear)


def test_a_first_layer_is_not_rounded():
    model = nn.Sequential(nn.Conv2d(3, 64, 7), nn.Conv2d(64, 64, 3))
    assert "few input channels" in reasons(model, quantize="int8")["0"]
    assert converted_names(sk.convert(model, quantize="int8")) == ["1"]


@pytest.mark.slow
def test_a_mask_is_folded_in_and_candidates_are_timed():
    model = nn.Sequential(nn.Conv2d(32, 32, 3, stride=2), nn.Flatten(2), nn.Conv1d(32, 32, 4))
    for layer in model[::2]:
        prune.l1_unstructured(layer, "weight", 0.9)
    x = torch.randn(1, 32, 12, 12)
    expected = model(x)
    close(sk.convert(model, measure=True, rows=300)(x), expected)
    assert [layer.plan(300).reason[-10:] for layer in model[::2]] == ["(measured)"] * 2
    assert list(model[0].state_dict()) == ["weight", "bias"]


@needs_jit_trace
def test_jit_trace_is_told_the_remedy():
    with pytest.raises(sk.SparsekitError, match=r"sparsekit\.restore"):
        torch.jit.trace(twins()[1], X)
