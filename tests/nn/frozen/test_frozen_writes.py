"""A frozen weight reads as a stock one does, and refuses every write."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import sparsekit as sk

from ...helpers import mlp
from .test_frozen import FROZEN, X, nothing, saved_and_loaded, traced, twins

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data.zero_(),
    "data of data": lambda layer: layer.weight.data.data.zero_(),
    "detached": lambda layer: layer.weight.detach().zero_(),
    "item": lambda layer: layer.weight.__setitem__(0, 1.0),
    "masked data": lambda layer: layer.weight.data.__setitem__(nothing(layer) == 0, 1.0),
    "view of a view": lambda layer: layer.weight.T[1:][0].fill_(1),
    "split": lambda layer: layer.weight.unsafe_split(2)[0].fill_(1),
    "out": lambda layer: torch.add(nothing(layer), 1, out=layer.weight),
    "list": lambda layer: torch._foreach_add_([layer.weight], 1),
    "initialiser": lambda layer: layer.reset_parameters(),
    "assigned data": lambda layer: setattr(layer.weight, "data", nothing(layer)),
    "assigned": lambda layer: setattr(layer, "weight", nn.Parameter(nothing(layer))),
    "deleted": lambda layer: delattr(layer, "weight"),
    "loaded": lambda layer: layer.load_state_dict(layer.state_dict()),
    "state": lambda layer: layer.state_dict()["weight"].zero_(),
    "assigned by loading": lambda layer: layer.load_state_dict(layer.state_dict(), assign=True),
    "functional": lambda layer: torch.func.functional_call(layer, {"weight": nothing(layer)}, X),
    "pruned": lambda layer: sk.prune(layer, 0.95),
    "masked": lambda layer: prune.l1_unstructured(layer, "weight", 0.95),
    "gradient": lambda layer: layer.weight.requires_grad_(),
    "gradient of all": lambda layer: layer.requires_grad_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["numba", "dense"])
@pytest.mark.slow
def test_a_write_is_an_error_and_changes_nothing(write, mode, backend):
    stock, ours = twins(backend=backend)
    with mode(), pytest.raises(RuntimeError, match=FROZEN):
        WRITES[write](ours[0])
    torch.testing.assert_close(ours(X), stock(X))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_refused_load_changes_nothing(swaps, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)
    stock = nn.Sequential(nn.LayerNorm(32), mlp(0.8, 32))
    ours = pickle.loads(pickle.dumps(sk.freeze(copy.deepcopy(stock), backend="numba")))
    for module in (ours, ours[1], ours[1][0]):
        with pytest.raises(RuntimeError, match=FROZEN):
            module.load_state_dict({k: v + 1 for k, v in module.state_dict().items()}, assign=swaps)
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(ours[1][0].weight, nn.Parameter(nothing(ours[1][0])))
    ours.load_state_dict({"0.bias": torch.zeros(32)}, strict=False)
    torch.testing.assert_close(ours(X), stock(X))
    assert b"sparsekit" not in pickle.dumps(sk.restore(ours))


@pytest.mark.parametrize("assign", [False, True])
def test_its_state_makes_a_stock_model_that_trains(assign):
    ours, other = twins(backend="dense")[1], mlp(0.5, 32)
    before = ours[0].weight.clone()
    other.load_state_dict(ours.state_dict(), assign=assign)
    assert {type(each) for each in other.parameters()} == {nn.Parameter}
    torch.testing.assert_close(other(X), ours(X))
    other(X).sum().backward()
    torch.optim.SGD(other.parameters(), 1.0).step()
    assert not torch.equal(other[0].weight, before)
    assert torch.equal(ours[0].weight, before)
    state = saved_and_loaded(ours.state_dict())
    assert {type(each) for each in state.values()} == {torch.Tensor}


@pytest.mark.slow
def test_a_compiled_graph_never_ignores_another_weight():
    layer = twins()[1][0]
    call = torch.compile(torch.func.functional_call, backend="aot_eager")
    for other in (nothing(layer), twins()[1][2].weight):
        with pytest.raises(RuntimeError, match=FROZEN):
            call(layer, {"weight": other}, X)


def test_it_cannot_be_parametrised():
    stock, ours = twins()
    with pytest.raises(RuntimeError, match="Cannot swap"):
        parametrize.register_parametrization(ours[0], "weight", nn.Tanh())
    torch.testing.assert_close(ours(X), stock(X))


@pytest.mark.parametrize("backend", ["numba", "dense"])
def test_the_weight_reads_as_a_stock_one(backend):
    stock, ours = twins(backend=backend)
    reads = [
        lambda w: w.data + 1,
        lambda w: w.T @ X.T,
        lambda w: X @ w,
        lambda w: w[3:, ::2].clone(),
        lambda w: torch.tensor(w.data[0].tolist()),
        lambda w: torch.tensor(w.detach().numpy()),
        lambda w: torch.from_dlpack(w.data),
        lambda w: copy.deepcopy(w.data).add_(1),
        lambda w: pickle.loads(pickle.dumps(w.data)).add_(1),
        lambda w: w.data.to_sparse().to_dense(),
    ]
    for read in reads:
        assert torch.equal(read(ours[0].weight), read(stock[0].weight))
    assert repr(ours[0].weight.data) == repr(stock[0].weight.data)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(ours[0].weight)[0] = 1
    other = nn.Linear(32, 32)
    other.weight.data = ours[0].weight.data
    other.weight.data.zero_()  # a copy
    ours.share_memory()
    torch.testing.assert_close(traced(ours, X), stock(X))
