"""Weights that our dense kernel reads where they lie: unpruned, tied, plain and lent ones."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsekit as sk
from sparsekit.errors import SparsekitWarning
from sparsekit.kernels.cpu.jit import compiler
from sparsekit.planning import store

from ...fixed_profile import fixed_profile
from ...helpers import DTYPES, assert_product, converted_names, mlp, reasons

TOKENS, WIDTH = 300, 232  # enough to repay a kernel's call
IDS = torch.arange(0, TOKENS, 20).view(3, 5)
OURS = ["sparsekit::dense_simd"]


@pytest.fixture(autouse=True)
def own_dense_wins(same_choice_on_every_host, tmp_path, monkeypatch):
    saved = store.save(fixed_profile(own_dense_wins=True), tmp_path / "profile.json")
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(saved.path))


def tied_model(dtype=torch.float32):
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)).to(dtype)
    model[1].weight = model[0].weight
    return model


def traced(function, *operands):
    """The result without gradients, and those of our backends that ran."""
    with torch.no_grad(), torch.profiler.profile(acc_events=True) as profile:
        result = function(*operands)
    return result, [each.name for each in profile.events() if each.name.startswith("sparsekit")]


def assert_fresh(model, backends=OURS):
    y, ran = traced(model, IDS)
    assert ran == backends
    table, bias = model[0].weight.detach(), model[1].bias.detach()
    assert_product(y, table[IDS], table, bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.slow
def test_a_tied_layer_stays_tied_and_runs_on_our_kernel(dtype):
    model = tied_model(dtype)
    table, stock = model[0].weight, repr(model)
    assert reasons(model) == {}
    sk.convert(model)
    assert converted_names(model) == ["1"]
    assert model[1].weight is model[0].weight is table
    assert model[1].plan(15).backend == "dense_simd"
    assert [each["status"] for each in sk.explain(model).to_dict()["layers"]] == ["converted"]
    assert_fresh(model)
    assert_fresh(sk.convert(model))
    assert repr(sk.restore(model)) == stock
    assert model[1].weight is table
    assert_fresh(model, [])


WRITES = {
    "in place": lambda table: table.detach().mul_(2),
    "through numpy": lambda table: table.detach().numpy().__imul__(3),
    "new data": lambda table: setattr(table, "data", torch.randn_like(table)),
    "into shared memory": lambda table: table.share_memory_().data.add_(1),
    "misaligned": lambda table: setattr(
        table, "data", torch.randn(table.numel() + 1)[1:].view_as(table)
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_tied_layer_sees_every_write_to_the_table(write):
    model = sk.convert(tied_model())
    assert_fresh(model)
    WRITES[write](model[0].weight)
    assert_fresh(model)


def test_a_tied_layer_follows_a_new_dtype_size_or_order():
    model = sk.convert(tied_model())
    assert_fresh(model)
    assert_fresh(model.bfloat16())
    model[0].weight.data = torch.randn(TOKENS + 7, WIDTH).bfloat16()
    model[1].bias.data = torch.randn(TOKENS + 7).bfloat16()
    assert_fresh(model)
    model[0].weight.data = torch.randn(WIDTH, TOKENS + 7).bfloat16().T
    assert_fresh(model, [])


@pytest.mark.parametrize("freed", ["x", "weight", "bias"])
def test_freed_memory_is_an_error(freed):
    layer, x = sk.convert(tied_model())[1].requires_grad_(False), torch.randn(15, WIDTH)
    layer(x)
    (x if freed == "x" else getattr(layer, freed)).untyped_storage().resize_(0)
    with pytest.raises(sk.SparsekitError, match=freed):
        layer(x)


@pytest.mark.parametrize("x", [torch.ones(15, WIDTH - 1), torch.ones(15, WIDTH).double()])
def test_an_input_that_does_not_fit_gets_the_stock_error(x):
    with torch.no_grad(), pytest.raises(RuntimeError, match="mat1 and mat2"):
        sk.convert(tied_model())[1](x)


def test_odd_inputs_and_autocast_give_what_stock_does():
    stock = tied_model().requires_grad_(False)
    ours, x = sk.convert(copy.deepcopy(stock)), torch.randn(WIDTH, 15).T
    for each in (x, x[0], x[:0], torch.complex(x, x).conj().imag):
        torch.testing.assert_close(ours[1](each), stock[1](each), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ours(IDS), stock(IDS), rtol=0, atol=0)


def test_a_tied_layer_trains_as_stock_does_whatever_zeros_the_table_has():
    stock = tied_model()
    stock[0].weight.data[0] = 0
    ours = sk.convert(copy.deepcopy(stock), keep_pattern=True)
    for model in (stock, ours):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        model(IDS).sum().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_fresh(ours)


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "file", "file to meta"])
def test_a_copy_is_tied_and_fast_too(way, tmp_path):
    model = sk.convert(tied_model())
    assert_fresh(model)
    if way == "deepcopy":
        again = copy.deepcopy(model)
    elif way == "pickle":
        again = pickle.loads(pickle.dumps(model))
    else:
        sk.save(model, tmp_path / "tied.safetensors")
        with torch.device("meta" if "meta" in way else "cpu"):
            empty = tied_model()
        again = sk.load(empty, tmp_path / "tied.safetensors")
    assert again[1].weight is again[0].weight
    assert torch.equal(again[0].weight, model[0].weight)
    assert_fresh(again)


def test_a_compiled_tied_model_is_right():
    model = sk.convert(tied_model())
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(IDS), model(IDS), rtol=1e-4, atol=1e-4)


def test_warming_up_loads_a_tied_layers_kernel(monkeypatch):
    monkeypatch.setattr(compiler, "_loaded", {})
    model = sk.convert(tied_model())
    sk.warm_up(model)
    loaded = set(compiler._loaded)
    assert_fresh(model)
    assert set(compiler._loaded) == loaded


@pytest.mark.parametrize("backend", ["dense", "numba"])
def test_another_forced_backend_leaves_a_tied_layer(backend):
    model = tied_model()
    with pytest.warns(SparsekitWarning, match="tied to 0.weight"):
        assert converted_names(sk.convert(model, backend=backend)) == []


def test_an_unpruned_model_is_converted_only_if_that_gains(fixed_profile_file, monkeypatch):
    model = sk.convert(mlp(sparsity=0))
    assert traced(model, torch.randn(8, 256))[1] == OURS * 3
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(fixed_profile_file))
    for model in (mlp(sparsity=0), tied_model()):
        with pytest.warns(SparsekitWarning, match="no layer was converted"):
            assert converted_names(sk.convert(model)) == []


def test_a_lent_weight_is_read_in_place():
    layer, x = sk.convert(mlp())[0], torch.randn(8, 256)
    lent = layer.weight.detach().numpy()
    for _ in range(2):
        y, ran = traced(layer, x)
        assert ran == OURS
        assert_product(y, x, torch.from_numpy(lent), layer.bias.detach())
        lent += 1


def test_a_raw_weight_is_read_in_place_unless_it_is_strided():
    weight, x = torch.randn(256, 256), torch.randn(8, 256)
    for each, backends in [(weight, OURS), (weight.T, ["sparsekit::dense"])]:
        y, ran = traced(sk.linear, x, each)
        assert ran == backends
        torch.testing.assert_close(y, F.linear(x, each), rtol=1e-4, atol=1e-4)
