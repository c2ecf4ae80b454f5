"""`freeze`, on the CPU."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.backends.registry import unavailable
from sparsekit.nn.compile.operators import FROZEN_PRODUCT
from sparsekit.nn.frozen import flat
from sparsekit.weights.formats import INT8

from ...helpers import (
    CPU_BACKENDS,
    INT8_BACKENDS,
    assert_sparse,
    converted_names,
    mlp,
    pruned_like,
    pruned_linear,
    run_python,
    weight_for,
)
from ..layers.test_transformers import IDS, MODELS
from ..layers.test_transformers import prune as prune_layers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.linspace(-1, 1, 5 * 32).view(5, 32)
FROZEN = "frozen, so it cannot"


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


def twins(**options):
    stock = mlp(0.8, 32)
    return stock, sk.freeze(copy.deepcopy(stock), **{"backend": "numba"} | options)


def traced(model, *args, **kwargs):
    """The model's result when it is compiled, after checking that a CUDA graph could hold that."""
    graphs = []

    def backend(graph, inputs):
        assert {type(each) for each in inputs if torch.is_tensor(each)} <= {
            torch.Tensor,
            nn.Parameter,
        }
        graphs.append(graph)
        return graph

    result = torch.compile(model, backend=backend, fullgraph=True)(*args, **kwargs)
    (graph,) = graphs
    ours = [
        n.target for n in graph.graph.nodes if getattr(n.target, "namespace", "") == "sparsekit"
    ]
    assert set(ours) == {FROZEN_PRODUCT}
    assert len(ours) == len(converted_names(model)) > 0
    assert not any(torch.Tag.cudagraph_unsafe in each.tags for each in ours)
    for node in graph.graph.nodes:  # or a CUDA graph would copy the weight at each call
        if node.target in ours:
            assert node.args[1].meta["tensor_dict"]["_dynamo_static_input_type"]
    torch.compiler.reset()
    return result


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.slow
def test_it_works_in_place_and_gives_the_converted_answers(is_converted, quantize):
    model = mlp(0.8, 32)
    converted = sk.convert(copy.deepcopy(model), backend="numba", quantize=quantize)
    if is_converted:
        model = copy.deepcopy(converted)
        assert sk.freeze(model) is model
    else:
        assert sk.freeze(model, backend="numba", quantize=quantize) is model
    assert_sparse(model, 3)
    assert "frozen" in repr(model)
    assert model[0].nbytes == converted[0].nbytes
    for y in (model(X), traced(model, X)):
        assert torch.equal(y, converted(X))
        assert not y.requires_grad


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, *INT8_BACKENDS])
@pytest.mark.slow
def test_the_operator_needs_nothing_but_its_arguments(backend):
    quantize = "int8" if backend in INT8_BACKENDS else None
    if reason := unavailable(backend, INT8 if quantize else torch.float32):
        pytest.skip(reason)
    stock = nn.Linear(136, 36)
    stock.weight.data = weight_for(backend, (36, 136))
    if backend == "dense_packed":
        with pytest.raises(sk.UnsupportedError, match="plain tensors"):
            sk.freeze(stock, backend=backend)
        return
    layer, x = sk.freeze(stock, backend=backend, quantize=quantize), torch.randn(19, 136)
    expected, bias = layer(x), layer.bias
    data, description = layer._flat_data.clone(), layer.weight.backing.flat.description
    layer._flat_data.zero_()
    arguments = x, data, bias, [], description, [19, 36], False
    assert torch.equal(FROZEN_PRODUCT(*arguments), expected)
    if backend == "numba_bitmask_gemm":
        torch.library.opcheck(FROZEN_PRODUCT, arguments)


def nothing(layer):
    return torch.zeros(layer.weight.shape)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.slow
def test_a_copy_is_frozen_too_and_restores_to_a_trainable_model(copied, quantize):
    stock = mlp(0.8, 32).append(nn.LayerNorm(32))
    stock[2].requires_grad_(False)
    trained = [each.requires_grad for each in stock.parameters()]
    ours = sk.freeze(stock, backend="numba", quantize=quantize)
    twin = copied(ours)
    assert not any(each.requires_grad for each in twin.parameters())
    assert torch.equal(traced(twin, X), ours(X))
    with pytest.raises(RuntimeError, match=FROZEN):
        twin[0].weight = None
    assert converted_names(sk.restore(twin)) == []
    assert [each.requires_grad for each in twin.parameters()] == trained
    torch.testing.assert_close(twin.state_dict(), ours.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(twin(X), ours(X), atol=0.1 if quantize else 1e-5, rtol=0)
    twin(X)[0, 0].backward()
    torch.optim.SGD(twin.parameters(), 1.0).step()
    assert not torch.equal(twin[0].weight, ours[0].weight)
    twin[0].weight = nn.Parameter(nothing(twin[0]))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_copy_from_inference_mode_is_restored(quantize):
    frozen = sk.freeze(mlp(0.5, 32), backend="numba", quantize=quantize)
    with torch.inference_mode():
        twin = copy.deepcopy(frozen)
    assert converted_names(sk.restore(twin)) == []
    assert all(each.requires_grad for each in twin.parameters())
    torch.testing.assert_close(twin.state_dict(), frozen.state_dict(), rtol=0, atol=0)


def test_the_legacy_format_is_refused_since_its_values_come_too_late():
    torch.save(twins()[1], file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with pytest.raises(sk.SparsekitError, match="legacy format"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", [sk.convert, sk.freeze])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_loading_to_the_meta_device_is_refused(make, quantize):
    torch.save(make(mlp(0.5, 32), backend="numba", quantize=quantize), file := io.BytesIO())
    with pytest.raises(sk.SparsekitError, match="meta device"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False, map_location="meta")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_save_and_load(tmp_path, quantize):
    ours = twins(quantize=quantize)[1]
    sk.save(ours, tmp_path / "model.safetensors")
    for model in (mlp(0.5, 32).to("meta"), sk.freeze(mlp(0.5, 32), backend="numba")):
        loaded = sk.load(model, tmp_path / "model.safetensors", backend="numba")
        assert torch.equal(loaded(X), ours(X))
    assert torch.equal(traced(loaded, X), ours(X))


def test_to_packs_again_and_a_failure_loses_nothing():
    stock, ours = twins()
    torch.testing.assert_close(traced(ours.double(), X.double()), stock.double()(X.double()))
    with pytest.raises(RuntimeError, match=FROZEN):
        ours[0].weight.data.zero_()
    ours.to("meta").to_empty(device="cpu").load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(X.double()), stock(X.double()))
    rounded = twins(quantize="int8")[1]
    before = rounded(X)
    with pytest.raises(sk.UnsupportedError, match="float64"):
        rounded.double()
    assert torch.equal(rounded(X), before)


def test_x_and_what_is_excluded_get_gradients_eager_and_compiled():
    stock, ours = twins(exclude="0")
    for model in (stock, ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        model.zero_grad()
        model(x := X.clone().requires_grad_()).sum().backward()
        if model is stock:
            expected = x.grad, stock[0].weight.grad
        else:
            torch.testing.assert_close((x.grad, ours[0].weight.grad), expected)
    assert ours[2].bias.grad is None


def test_an_excluded_layer_trains_though_it_is_tied_and_old_gradients_are_dropped():
    model = nn.Sequential(nn.Embedding(32, 32), pruned_linear(32, 32), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    model(torch.arange(5)).sum().backward()
    sk.freeze(model, backend="numba", exclude="2")
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    assert trained == ["0.weight", "2.bias"]
    assert model[1].bias.grad is None


@pytest.mark.parametrize("is_frozen_first", [False, True])
@pytest.mark.slow
def test_lora_is_switched_off_and_on_and_alone_trains_once_restored(is_frozen_first):
    peft = pytest.importorskip("peft")
    stock = mlp(0.8, 32).append(nn.LayerNorm(32))
    model = copy.deepcopy(stock)
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["2"], init_lora_weights=False)
    model = sk.freeze(model, backend="numba", exclude="2") if is_frozen_first else model
    model = peft.get_peft_model(model, config)
    trained = {name for name, each in model.named_parameters() if "default" in name}
    adapted = model(X)
    model = model if is_frozen_first else sk.freeze(model, backend="numba")
    with model.disable_adapter():
        torch.testing.assert_close(model(X), stock(X))
    model.set_adapter("default")
    torch.testing.assert_close(model(X), adapted)
    named = sk.restore(model).named_parameters()
    assert {name for name, each in named if each.requires_grad} == trained


@pytest.mark.slow
def test_the_first_use_may_be_in_inference_mode():
    run_python("""
        import torch, sparsekit as sk
        layer, x = torch.nn.Linear(8, 8), torch.ones(8)
        with torch.inference_mode():
            frozen = sk.freeze(layer, backend="dense")
        assert torch.allclose(frozen(x), layer(x))
    """)


def test_an_exported_model_holds_torchs_own_operators():
    stock, ours = twins()
    program = torch.export.export(ours, (X,))
    assert "sparsekit" not in program.graph_module.code
    torch.testing.assert_close(program.module()(X), stock(X))
    torch.testing.assert_close(traced(ours, X), stock(X))


def test_autocast_is_as_in_an_eager_call():
    ours = twins()[1]
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(traced(ours, X), ours(X), rtol=0, atol=0)


@pytest.mark.slow
def test_inductor_compiles_it_for_any_row_count_and_nothing_is_kept_afterwards():
    gc.collect()
    stock, ours = twins()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for rows in (2, 19, 100):
        x = torch.randn(32, rows).T
        torch.testing.assert_close(compiled(x), stock(x))
    key, planned = id(ours[0]._flat_data), weakref.ref(ours[0].weight.backing.planned)
    assert key in flat._plans
    del ours, compiled
    torch.compiler.reset()
    gc.collect()
    assert (key in flat._plans, planned()) == (False, None)


@pytest.mark.parametrize("backend", ["numba", "dense"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(8, 6, 3, stride=2, padding=1), (2, 8, 9, 7)),
        (lambda: nn.Conv2d(8, 6, 3, padding=1, padding_mode="reflect"), (8, 9, 7)),
        (
            lambda: nn.Conv2d(8, 6, 2, padding="same").to(memory_format=torch.channels_last),
            (1, 8, 5, 7),
        ),
        (lambda: nn.Conv1d(8, 6, 3, dilation=2, bias=False), (2, 8, 11)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.slow
def test_convolutions(make, shape, backend):
    stock, x = nn.Sequential(make()), torch.randn(shape)
    stock[0].weight.data.copy_(pruned_like(stock[0].weight, 0.7))
    ours = sk.freeze(copy.deepcopy(stock), backend=backend)
    for y in (ours(x), traced(ours, x), traced(copy.deepcopy(ours), x)):
        torch.testing.assert_close(y, stock(x))


def test_a_shared_weight_a_mask_and_a_bare_layer():
    stock = nn.Sequential(*(pruned_linear(32, 32) for _ in range(3)))
    stock[1].weight = stock[0].weight
    ours = copy.deepcopy(stock)
    for model in (stock, ours):
        prune.l1_unstructured(model[2], "weight", 0.9)
    sk.freeze(ours, backend="numba").double()
    assert ours[0]._flat_data is ours[1]._flat_data
    torch.testing.assert_close(traced(ours, X.double()), stock.double()(X.double()))
    ours[0].bfloat16().double()  # which rounds the other layer's weight too
    assert torch.equal(traced(ours, X.double()), ours(X.double()))
    bare = sk.freeze(stock[0], backend="numba")
    assert (stock[0].bias.requires_grad, bare.bias.requires_grad) == (True, False)
    assert (type(stock[0]), type(bare)) == (nn.Linear, sk.SparseLinear)
    sk.SparseLinear.from_linear(bare).weight.data.zero_()  # that copy is not frozen


def test_earlier_borrowers_and_later_conversions_leave_it_frozen():
    stock = mlp(0.8, 32)
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    borrowed = ours[0].weight.data
    sk.freeze(ours)
    borrowed.zero_()
    torch.testing.assert_close(traced(sk.convert(ours, rows=3), X), stock(X))
    layers = sk.explain(ours, example=X).to_dict()["layers"]
    assert [(each["status"], each["is_frozen"]) for each in layers] == [("converted", True)] * 3
    torch.testing.assert_close(traced(ours, X), stock(X))


def test_bad_arguments_change_nothing():
    model = mlp(0.8, 32)
    with pytest.raises(TypeError, match="compile is 'max-autotune'"):
        sk.freeze(model, compile="max-autotune")
    with pytest.raises(TypeError, match="keep_pattern"):
        sk.freeze(model, keep_pattern=True)
    with pytest.raises(TypeError, match="freeze got a Tensor"):
        sk.freeze(X)
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_hugging_face_models(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    stock = prune_layers(MODELS[name][0](transformers))
    ours = sk.freeze(copy.deepcopy(stock), backend="numba")
    batch = {"input_ids": IDS, "use_cache": False} | (
        {"decoder_input_ids": IDS} if name == "t5" else {}
    )
    torch.testing.assert_close(traced(ours, **batch).logits, stock(**batch).logits)
    planned = {n: ours.get_submodule(n)._options.generates for n in converted_names(ours)}
    assert planned == {n: name != "bert" and not n.startswith("encoder") for n in planned}
    if name != "bert":
        settings = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(ours.generate(IDS, **settings), stock.generate(IDS, **settings))
        again = sk.freeze(ours, rows=8)
        assert not any(again.get_submodule(n)._options.generates for n in planned)
    sk.save_pretrained(ours, tmp_path / "compact")
    ours.save_pretrained(tmp_path / "stock")
    loaded = type(stock).from_pretrained(tmp_path / "stock")
    for model in (loaded, sk.from_pretrained(tmp_path / "compact", backend="numba")):
        torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
