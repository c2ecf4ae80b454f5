"""Other libraries' linear layers, and layers whose weight is only ever read."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsekit as sk
from sparsekit.nn.tensor import operators
from sparsekit.ops.planned import PlannedWeight

from ...helpers import assert_sparse, geometric_layers, mlp, pruned_linear

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def falcon():
    modelling = pytest.importorskip("transformers.models.falcon.modeling_falcon")
    return modelling.FalconLinear(24, 20), "input"


def conv1d():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(20, 24), "x"


def geometric():
    return geometric_layers().Linear(24, 20), "x"


@pytest.mark.parametrize("make", [falcon, conv1d, geometric])
def test_another_library_s_linear_layer_is_converted(make):
    layer, argument = make()
    layer.weight.data[torch.rand(layer.weight.shape) < 0.7] = 0
    model, x = nn.Sequential(layer), torch.randn(3, 24)
    kind, expected, state = type(layer), model(x), copy.deepcopy(model.state_dict())
    sk.convert(model, backend="numba")
    assert isinstance(layer, kind)
    assert isinstance(layer, sk.SparseLinear)
    assert repr(layer).startswith(f"Sparse{kind.__name__}(")
    torch.testing.assert_close(layer(**{argument: x}), expected)
    torch.testing.assert_close(model.state_dict(), state)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(x), expected)
        assert_sparse(twin, 1)
    assert type(sk.restore(model)[0]) is kind


READS = {
    "transpose": lambda x, layer: x @ layer.weight.T,
    "t": lambda x, layer: torch.addmm(layer.bias, x, layer.weight.t()),
    "on the left": lambda x, layer: layer.weight @ x.T,
    "einsum": lambda x, layer: torch.einsum("bi,oi->bo", x, layer.weight),
    "joined": lambda x, layer: F.linear(x, torch.cat([layer.weight, layer.weight])),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_is_only_read_is_not_unpacked_or_dispatched_again(read, mode, monkeypatch):
    stock, x = pruned_linear(), torch.randn(3, 24)
    ours = sk.SparseLinear.from_linear(stock, backend="numba")
    sk.warm_up(ours)
    with mode():
        for _ in range(2):
            torch.testing.assert_close(read(x, ours), read(x, stock))
        with monkeypatch.context() as patch:
            patch.delattr(PlannedWeight, "to_dense")
            patch.delattr(operators, "run")
            torch.testing.assert_close(read(x, ours), read(x, stock))
        for layer in (stock, ours):
            layer.weight.mul_(2)
        torch.testing.assert_close(read(x, ours), read(x, stock))
    assert ours.plan(3).backend.startswith("numba")  # once it is called after all


def test_a_weight_that_is_read_between_calls_stays_packed():
    layer, x = sk.SparseLinear.from_linear(pruned_linear(), backend="numba"), torch.randn(3, 24)
    packed = layer.weight.backing.planned
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(layer.weight @ x.T + layer.bias[:, None], layer(x).T)
    assert layer.weight.backing.planned is packed


def test_a_write_after_a_frozen_weight_was_read_is_caught():
    layer = sk.SparseLinear.from_linear(pruned_linear(), backend="numba").requires_grad_(False)
    y = layer.weight @ torch.ones(24, 2, requires_grad=True)
    layer.weight.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="torch is too old")
def test_functional_attention_runs_on_packed_weights():
    def attend(layers):
        q, k, v, out = (layer.weight for layer in layers)
        return F.multi_head_attention_forward(
            *(x, x, x, 24, 2, None, None, None, None, False, 0.0, out, None),
            use_separate_proj_weight=True,
            q_proj_weight=q,
            k_proj_weight=k,
            v_proj_weight=v,
        )[0]

    x, stock = torch.randn(5, 1, 24), nn.ModuleList(pruned_linear(24, 24) for _ in range(4))
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    torch.testing.assert_close(attend(ours), attend(stock))
    assert all(layer.weight.backing.planned for layer in ours)


def test_accelerate_can_offload_a_converted_model(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = mlp(0.9, 64)[:3], torch.randn(2, 64)
    expected, places = model(x), {"0": "cpu", "1": "cpu", "2": "disk"}
    accelerate.dispatch_model(sk.convert(model, backend="numba"), places, offload_dir=tmp_path)
    torch.testing.assert_close(model(x), expected)
    assert model[0].plan(2).backend.startswith("numba")
