"""Layers and models with quantize="int8"."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.weights.formats.quantized import DTYPES
from sparsekit.weights.matrix import dtype_name

from ...helpers import (
    assert_int8_product,
    converted_names,
    mlp,
    pruned_like,
    pruned_linear,
    reasons,
    rounded,
)
from ..tensor.test_never_stale import ALIASES, WRITES
from .test_transformers import IDS, MODELS, transformers

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:a write has left a layer dense"
)


def int8_layer(linear=None):
    return sk.SparseLinear.from_linear(linear or pruned_linear(), quantize="int8")


class Twins(RuleBasedStateMachine):
    """An int8 layer is a stock one whose weight is rounded in place before each call."""

    def __init__(self):
        super().__init__()
        stock = self.stock().requires_grad_(False)
        self.modules, self.held = (stock, self.converted(stock)), []
        self.call(1)

    stock, converted = staticmethod(pruned_linear), staticmethod(int8_layer)
    input_shape = (24,)

    @rule(how=st.sampled_from([w for w in WRITES if w != "parameter"]), seed=st.integers(0, 20))
    def write(self, how, seed):
        for module in self.modules:
            WRITES[how](module, pruned_like(module.weight, 0.6, seed))
        if how in ("data =", "data = view", "to"):  # assigned memory is never rounded in place
            self.call(1)

    @rule(how=st.sampled_from(list(ALIASES)))
    def hold(self, how):
        self.held.append([ALIASES[how](module) for module in self.modules])

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 9))
    def write_through(self, which):
        for alias in self.held[which % len(self.held)]:
            alias[..., which % alias.shape[-1]] += 1

    @rule()
    def let_go(self):
        self.held.clear()

    @rule(rows=st.sampled_from([1, 4]))
    def call(self, rows):
        (stock, ours), x = self.modules, torch.randn(rows, *self.input_shape)
        stock.weight.copy_(rounded(stock.weight.flatten(1)).view(stock.weight.shape))
        y = ours(x)
        assert torch.equal(ours.weight, stock.weight)
        assert "int8" in ours.plan(rows).backend
        torch.testing.assert_close(y, self.converted(stock)(x))

    def teardown(self):
        self.call(4)


class ConvolutionTwins(Twins):
    input_shape = (8, 5, 6)

    def stock(self):
        return nn.Conv2d(8, 20, (2, 3), padding=1)

    def converted(self, stock):
        return sk.convert(copy.deepcopy(stock), quantize="int8")


@pytest.fixture
def every_write_is_rounded(monkeypatch):
    """Doubling a row's scale leaves half its values near their codes, as a small change does."""
    monkeypatch.setattr("sparsekit.weights.formats.int8_erasure.NEAR", 0)


TestTwins = pytest.mark.usefixtures("every_write_is_rounded")(Twins.TestCase)
TestConvolutionTwins = pytest.mark.usefixtures("every_write_is_rounded")(ConvolutionTwins.TestCase)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_reading_and_copying_change_neither_the_weight_nor_the_answers(dtype):
    linear = pruned_linear(300, 70, dtype=dtype)
    layer, x, expected = int8_layer(linear), torch.randn(5, 300).to(dtype), rounded(linear.weight)
    y = layer(x)
    assert_int8_product(y, x, expected, linear.bias)
    state = layer.state_dict()  # which is held throughout
    fresh = sk.SparseLinear(300, 70, dtype=dtype, quantize="int8")
    fresh.load_state_dict(state)
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), int8_layer(layer.to_linear())]
    for twin in [layer, fresh, *twins]:
        assert torch.equal(twin(x), y)
        assert torch.equal(twin.weight, expected)
    assert torch.equal(state["weight"], expected)


def test_a_loan_shows_in_the_size_and_the_report():
    layer = int8_layer(pruned_linear(256, 256))
    small, view = layer.nbytes, layer.weight.data
    assert "held elsewhere" in layer.plan(1).reason
    assert layer.nbytes > view.nbytes + small
    assert "slower for now" in str(sk.explain(layer))
    assert "Slower for now" in str(sk.explain(nn.Sequential(layer)))
    del view
    assert "held elsewhere" not in layer.plan(1).reason
    assert layer.nbytes == small


@pytest.mark.parametrize("owner", [torch.clone, lambda tensor: torch.from_numpy(np.array(tensor))])
def test_memory_that_was_assigned_is_followed_and_never_written(owner):
    layer, theirs, x = int8_layer(), owner(torch.rand(20, 24)), torch.randn(2, 24)
    layer.weight.data = theirs
    for _ in range(2):
        before = theirs.mul_(3).clone()
        assert_int8_product(layer(x), x, rounded(before), layer.bias)
        assert torch.equal(layer.weight, rounded(before))
        assert torch.equal(theirs, before)


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_state_dict_from_before_keeps_its_floats(is_converted):
    model = sk.convert(mlp(0.9, 64), backend="numba") if is_converted else mlp(0.9, 64)
    backup = model.state_dict()
    before = backup["0.weight"].clone()
    sk.convert(model, quantize="int8")(torch.ones(64))
    assert torch.equal(backup["0.weight"], before)
    assert torch.equal(model[0].weight, rounded(before))
    assert reasons(model) == {}


def test_a_write_that_is_not_finite_is_refused_and_can_be_mended():
    layer, x = int8_layer(), torch.randn(2, 24)
    y, value = layer(x), float(layer.weight[0, 0])
    layer.weight[0, 0] = math.nan
    with pytest.raises(ValueError, match="NaN or Inf"):
        layer(x)
    layer.weight[0, 0] = value
    assert torch.equal(layer(x), y)


def test_a_fresh_layer_is_rounded_and_frozen():
    weight = sk.SparseLinear(24, 20, quantize="int8").weight
    assert torch.equal(weight, rounded(weight.clone()))
    assert not weight.requires_grad


@pytest.mark.parametrize(
    "attempt",
    [
        lambda layer: layer.requires_grad_(),
        lambda layer: layer.weight.requires_grad_(True),
        lambda layer: setattr(layer.weight, "requires_grad", True),
    ],
)
def test_an_attempt_to_train_it_gets_the_remedy(attempt):
    layer = int8_layer()
    with pytest.raises(sk.SparsekitError, match=r"frozen.*LoRA.*restore"):
        attempt(layer)
    assert not layer.weight.requires_grad


def test_gradients_pass_through_to_x_and_the_bias():
    layer, x, grad = int8_layer(), torch.randn(3, 24, requires_grad=True), torch.randn(3, 20)
    layer(x).backward(grad)
    torch.testing.assert_close(x.grad, grad @ layer.weight)
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))
    assert layer.weight.grad is None


@pytest.mark.parametrize("undo", [sk.restore, lambda model: sk.convert(model, quantize=None)])
def test_undoing_it_gives_float_layers_that_train_as_they_did(undo):
    model = mlp(0.5, 32)
    model[2].requires_grad_(False)
    expected = [rounded(layer.weight.detach()) for layer in model[::2]]
    model = copy.deepcopy(sk.convert(sk.convert(model, backend="numba"), quantize="int8"))
    assert not any(layer.weight.requires_grad for layer in model[::2])
    model[4].requires_grad_(False)
    undo(model)
    assert [layer.weight.requires_grad for layer in model[::2]] == [True, False, False]
    for layer, weight in zip(model[::2], expected, strict=True):
        assert torch.equal(layer.weight, weight)
        x = torch.randn(2, 32)
        torch.testing.assert_close(layer(x), F.linear(x, weight, layer.bias))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda layer: layer.weight.data[3].fill_(math.inf), "NaN or Inf"), (nn.Module.double, "64")],
)
def test_a_model_that_is_refused_is_not_rounded_in_part(spoil, message):
    model = mlp(0.5, 32)
    spoil(model[4])
    first = model[0].weight.clone()
    with pytest.raises(sk.SparsekitError, match=f"^4: .*{message}"):
        sk.convert(model, quantize="int8")
    assert converted_names(model) == []
    assert torch.equal(model[0].weight, first)


def test_it_serves_unpruned_and_masked_layers_and_leaves_shared_memory():
    model = mlp(0.0, 64)
    prune.l1_unstructured(model[2], "weight", 0.5)
    expected = rounded(model[2].weight.detach())
    model[4].share_memory()
    assert converted_names(sk.convert(model, quantize="int8")) == ["0", "2"]
    assert torch.equal(model[2].weight, expected)
    assert "shared memory" in reasons(model)["4"]


def test_a_change_of_dtype_keeps_it_int8_or_says_why_not():
    layer, x = int8_layer().bfloat16(), torch.randn(2, 24).bfloat16()
    assert_int8_product(layer(x), x, layer.weight.clone(), layer.bias)
    assert "int8" in layer.plan(2).backend
    with pytest.raises(sk.UnsupportedError, match="float64"):
        layer.double()(x.double())


@pytest.mark.slow
def test_a_compiled_model_gives_the_same_answers():
    model, x = sk.convert(mlp(0.5, 32), quantize="int8"), torch.randn(3, 32)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), model(x))
    model[0].weight.data.mul_(0.3)
    assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_tied_output_layer_gets_its_own_weight_and_the_embedding_keeps_its_floats(name):
    model = MODELS[name][0](transformers).eval()
    head, table = model.get_output_embeddings(), model.get_input_embeddings().weight
    head.weight = table
    before, logits = table.detach().clone(), model(IDS).logits
    optimiser = torch.optim.SGD([table], 0.0)
    sk.convert(model, quantize="int8")
    assert reasons(model) == {}
    assert "int8" in head.plan(1).backend
    assert torch.equal(head.weight, rounded(before))
    assert model.get_input_embeddings().weight is table
    assert table.requires_grad
    optimiser.step()  # which would warn if the table were taken for replaced
    assert torch.equal(table, before)
    assert (model(IDS).logits - logits).norm() < 0.03 * logits.norm()


@pytest.mark.parametrize("is_converted_first", [True, False])
def test_lora_trains_over_it_and_merges(is_converted_first):
    peft = pytest.importorskip("peft")
    base = MODELS["llama"][0](transformers)
    base.config.tie_word_embeddings, base.lm_head.weight = True, base.model.embed_tokens.weight
    layer = base.model.layers[0].self_attn.q_proj
    weight = rounded(layer.weight.detach())
    if is_converted_first:
        sk.convert(base, quantize="int8")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    sk.convert(model, quantize="int8")
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(15):
        losses.append(model(IDS, labels=IDS).loss)
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] - 0.2
    assert torch.equal(layer.weight, weight)
    assert "int8" in layer.plan(14).backend
    logits = model(IDS).logits
    assert (model.merge_and_unload()(IDS).logits - logits).norm() < 0.05 * logits.norm()
