"""Layers' sparse gradients, and new values in an old plan."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.ops import transposes
from sparsekit.ops.sparse import weight_gradient

from ...helpers import DTYPES, NUMBA, small_integers, weight_for

pytestmark = pytest.mark.usefixtures("fixed_prices")


def layer_of(weight, **options):
    linear = nn.Linear(weight.shape[1], len(weight), dtype=weight.dtype)
    linear.weight.data.copy_(weight)
    return sk.SparseLinear.from_linear(linear, **options)


@pytest.fixture(params=[True, False], ids=["sampled", "masked"])
def sampling(request, monkeypatch):
    """Choose how a weight's gradient is made. It lists the sampled ones."""
    calls, at_entries = [], weight_gradient.at_entries
    monkeypatch.setattr(
        transposes, "pattern_if_it_pays", lambda p, _: request.param and p.csr_pattern()
    )
    monkeypatch.setattr(weight_gradient, "at_entries", lambda *a: calls.append(a) or at_entries(*a))
    yield
    assert bool(calls) == request.param


@pytest.mark.usefixtures("sampling")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 37, 700])
@pytest.mark.slow
def test_gradients_are_exact(rows, dtype):
    weight = (weight_for("", (130, 200), 0.9) != 0) * small_integers((130, 200), dtype)
    layer = layer_of(weight, keep_pattern=True)
    x, grad = (
        small_integers((rows, 200), dtype).requires_grad_(),
        small_integers((rows, 130), dtype),
    )
    layer(x).backward(grad)
    assert torch.equal(x.grad, (grad.double() @ weight.double()).to(dtype))
    whole = (grad.double().T @ x.detach().double()).to(dtype)
    assert torch.equal(layer.weight.grad, whole * (weight != 0))


@pytest.mark.parametrize(("budget", "grows"), [(1.0, True), (0.15, False)])
def test_a_frozen_layer_holds_its_transpose_only_within_the_budget(budget, grows):
    weight, x = weight_for("", (256, 256), 0.9), torch.randn(50, 256, requires_grad=True)
    layer = layer_of(weight, memory_budget=budget).requires_grad_(False)
    before = layer.nbytes
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand(50, -1))
    assert (layer.nbytes > before) == grows
    assert layer.nbytes <= budget * weight.nbytes


def train(layer, optimizer, x, steps, mask=None):
    for _ in range(steps):
        optimizer.zero_grad()
        x.grad = None
        layer(x).square().mean().backward()
        if mask is not None:
            layer.weight.grad *= mask
        optimizer.step()


@pytest.mark.parametrize("backend", [*NUMBA, "torch_csr"])
@pytest.mark.slow
def test_steps_follow_a_masked_layer_and_plan_nothing(backend, monkeypatch):
    weight, x = weight_for(backend, (132, 200), 0.8), torch.randn(20, 200, requires_grad=True)
    layer, stock_x = layer_of(weight, keep_pattern=True, backend=backend), copy.deepcopy(x)
    stock = layer.to_linear()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
    train(layer, optimizer, x, 1)
    monkeypatch.setattr("sparsekit.planning.analysis.survey", None)
    train(layer, optimizer, x, 3)
    train(stock, torch.optim.SGD(stock.parameters(), 0.1, momentum=0.9), stock_x, 4, weight != 0)
    torch.testing.assert_close(x.grad, stock_x.grad)
    torch.testing.assert_close(layer(x), stock(x))
    assert layer.plan(20).backend == backend


@pytest.mark.parametrize("backend", [*NUMBA, "torch_csr"])
@pytest.mark.parametrize("change", ["prune", "move"])
def test_a_changed_pattern_is_packed_afresh(backend, change):
    weight = weight_for(backend, (64, 64), 0.8)
    layer = layer_of(weight, keep_pattern=True, backend=backend)
    changed = weight.roll(4, 0) if change == "move" else weight * (torch.arange(64) >= 4)
    layer.weight.data.copy_(changed)
    torch.testing.assert_close(layer(torch.eye(64)), changed.T + layer.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sparsity", [0.0, 0.9])
def test_a_small_step_runs_on_the_buffer_and_a_second_call_packs_it(sparsity, dtype):
    weight, x = weight_for("", (128, 128), sparsity).to(dtype), torch.randn(4, 128).to(dtype)
    layer = layer_of(weight, keep_pattern=sparsity > 0)
    optimizer, storage = torch.optim.SGD(layer.parameters(), 1e-3), layer.weight.backing
    for step in range(3):
        optimizer.zero_grad()
        layer(x).sum().backward()
        assert (storage.planned is None) == (step > 0)
        expected = torch.ones(128, 4, dtype=dtype).mm(x).masked_fill(weight == 0, 0)
        torch.testing.assert_close(layer.weight.grad, expected)
        optimizer.step()
    layer(x), layer(x)
    assert storage.planned.structure.nnz == weight.count_nonzero()


def test_a_large_step_repays_packing():
    layer = layer_of(weight_for("", (1024, 1024), 0.95), keep_pattern=True)
    layer.weight.data.mul_(2)
    layer(torch.ones(2048, 1024))
    assert layer.weight.backing.planned is not None


def test_the_buffer_between_steps_is_never_stale_and_goes_with_the_optimiser():
    layer = layer_of(weight_for("", (128, 128), 0.9), keep_pattern=True, backend="numba")
    optimizer, x = torch.optim.AdamW(layer.parameters()), torch.eye(128)
    train(layer, optimizer, x, 2)
    layer(x)
    other = weight_for("", (128, 128), 0.95)
    layer.load_state_dict({"weight": other, "bias": layer.bias})
    layer(x)
    assert torch.equal(layer.weight.data, other)
    layer(x)
    storage = layer.weight.backing
    buffer = weakref.ref(storage.shelved(storage.planned))
    del optimizer
    gc.collect()
    assert buffer() is None
