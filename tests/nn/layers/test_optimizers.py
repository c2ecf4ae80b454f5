"""`keep_pattern` through optimisers."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk

from ...helpers import mlp, run_python


class Drifting(torch.optim.SGD):
    """It needs no gradient, writes through `.data`, and calls its parent's step."""

    def step(self, closure=None):
        super().step(closure)
        self.zero_grad()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01


OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": torch.optim.AdamW,
    "foreach Adam": functools.partial(torch.optim.Adam, foreach=True),
    "fused Adam": functools.partial(torch.optim.Adam, fused=True),
    "Muon": torch.optim.Muon,
    "LBFGS": functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=3),
    "own": Drifting,
}


def train(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := model(torch.linspace(-1, 1, 64).view(2, 32)).square().sum()).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)


def converted(**options):
    return sk.convert(mlp(0.5, 32)[:1], backend="numba_bitmask_gemm", keep_pattern=True, **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zeros_stay_through_momentum_and_further_pruning(name):
    model = converted()
    weight, optimizer = model[0].weight, OPTIMIZERS[name]([model[0].weight])
    for rows in (0, 16):
        weight.data[:rows] = 0
        before = weight.clone()
        train(model, optimizer)
        assert torch.equal(weight == 0, before == 0)
        assert not torch.equal(weight, before)
    assert model[0].plan(2).backend == "numba_bitmask_gemm"


def with_a_plain_weight(model):
    model[0].weight = nn.Parameter(model[0].weight.clone())
    return model


def parametrised_and_copied(model):
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Identity(), unsafe=True)
    return copy.deepcopy(model)


def pruned_further(model):
    prune.remove(prune.l1_unstructured(model[0], "weight", 0.7), "weight")
    return model


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: sk.convert(model, rows=8),
        lambda model: nn.Sequential(sk.SparseLinear.from_linear(model[0], rows=8)),
        lambda model: model.double().float(),
        with_a_plain_weight,
        pruned_further,
        parametrised_and_copied,
    ],
)
def test_it_outlasts(change):
    model = change(converted())
    zeros = model[0].weight == 0
    train(model, Drifting(model.parameters()))
    assert torch.equal(model[0].weight == 0, zeros)


@pytest.mark.filterwarnings("ignore:a write has left a layer dense")
@pytest.mark.parametrize("end", [sk.restore, functools.partial(sk.convert, keep_pattern=False)])
def test_it_can_be_ended(end):
    model = end(converted())
    train(model, Drifting(model.parameters()))
    assert (model[0].weight != 0).all()


def test_the_users_hooks_may_prune_and_regrow_and_see_no_filled_zeros():
    def prune_first_row(*_):
        weight.data[0] = 0

    model, seen = converted(), []
    weight, optimizer = model[0].weight, Drifting([model[0].weight])
    train(model, optimizer)
    optimizer.register_step_pre_hook(prune_first_row)
    optimizer.register_step_post_hook(lambda *_: seen.append(bool(weight[0].any())))
    optimizer.register_step_post_hook(lambda *_: weight.data[1].fill_(1))
    train(model, optimizer)
    assert (set(seen), bool(weight[1].all())) == ({False}, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_step():
    """A replaced weight is kept alive, so that the hook which warns of those has work to do."""
    model = mlp(0.5, 32)[:1]
    replaced = model[0].weight
    model = sk.convert(model, backend="numba_bitmask_gemm", keep_pattern=True)
    assert model[0].weight is not replaced
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    model[0].weight.data[:16] = 0
    before = model[0].weight.clone()
    torch.compile(optimizer.step, backend="eager")()
    assert torch.equal(model[0].weight == 0, before == 0)
    assert not torch.equal(model[0].weight, before)


def test_a_step_that_writes_nothing_leaves_the_weight_packed():
    model = converted()
    packed = model[0].weight.backing.planned
    torch.optim.SGD(model.parameters()).step()
    assert model[0].weight.backing.planned is packed


@pytest.mark.slow
def test_nothing_is_registered_with_torch_until_it_is_needed():
    run_python("""
        import torch, sparsekit as sk
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
        def registered():
            override = torch._C._dispatch_has_kernel_for_dispatch_key(
                "aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
            )
            return override, len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        [getattr(sk, name) for name in sk.__all__]
        sk.explain(model), sk.linear(torch.ones(8), sk.prepare(torch.eye(8), backend="dense"))
        assert registered() == (False, 0, 0)
        sk.SparseLinear(8, 8)
        assert registered() == (True, 0, 0)
        sk.convert(model, backend="dense")
        assert registered() == (True, 1, 0)
        sk.convert(model, keep_pattern=True), sk.SparseLinear(8, 8, keep_pattern=True)
        assert registered() == (True, 2, 0)
    """)
