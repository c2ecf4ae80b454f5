"""`example=`, and the warning that most zeros are left unused."""

import collections
import copy
import dataclasses
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import sparsekit as sk

from ...helpers import converted_names, mlp, pruned_like, pruned_linear, reasons


class Busy(nn.Module):
    """It draws random numbers, and changes itself and its input."""

    def __init__(self):
        super().__init__()
        self.image = nn.Conv2d(16, 64, 3, stride=2)
        self.image.weight.data = pruned_like(self.image.weight, 0.9)
        self.norm, self.table = nn.BatchNorm2d(64), nn.Embedding(4, 64, max_norm=0.1)
        for name in ("tokens", "pooled", "spare", "only_read", "also_read"):
            setattr(self, name, pruned_linear(64, 1024, sparsity=0.95))
        self.calls, self.seen = 0, {"numbers": []}
        self.total, self.steps = torch.zeros(()), nn.Parameter(torch.zeros(()), False)

    def forward(self, x, scale=1.0):
        self.calls += 1
        self.total += 1
        self.steps += 1
        self.seen["numbers"].append(random.random() + np.random.rand())
        x = self.norm(self.image(x.mul_(scale))).flatten(2).mT + self.table(torch.tensor(1))
        x = nn.functional.dropout(x).to(self.tokens.weight.dtype).type_as(self.tokens.weight)
        y = self.tokens(x).mean(1) + self.pooled(x[:, 0]) + self.also_read(x[:, 0])
        return y + x[:, 0] @ (self.only_read.weight + self.also_read.weight).T


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]


X = torch.ones(3, 16, 11, 11)


@pytest.mark.parametrize(
    "example",
    [X, (X, 2.0), {"x": X, "scale": 2.0}, X * torch.ones(1, requires_grad=True)],
    ids=["tensor", "tuple", "mapping", "recorded"],
)
def test_each_layer_is_planned_for_its_own_rows_and_nothing_else_changes(example):
    model, passes = Busy(), []
    model.register_forward_hook(lambda *_: passes.append(None))
    state, drawn = copy.deepcopy(model.state_dict()), generators()
    with pytest.warns(sk.SparsekitWarning, match="most of the pruned weights"):
        sk.convert(model, example=example)
    assert (len(passes), model.calls, model.total, model.training) == (1, 0, 0, True)
    assert model.seen == {"numbers": []}
    assert generators() == drawn
    assert (X == 1).all()
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.children())
    rows = {name: model.get_submodule(name)._options.rows for name in converted_names(model)}
    assert rows == {"image": (75,), "tokens": (75,), "pooled": (3,)}
    assert reasons(model) == {
        "spare": "it is never called on the example",
        "only_read": "it is never called on the example, though its weight is read",
        "also_read": "the model also reads its weight, which would be unpacked at every call",
    }


def test_rows_that_are_given_are_planned_for_too():
    model = sk.convert(mlp(), example=torch.ones(2, 50, 256), rows=1)
    assert model[0]._options.rows == (1, 100)
    assert sk.convert(model, example=torch.ones(7, 256))[0]._options.rows == (7,)


def test_an_embedding_s_use_of_a_tied_weight_is_no_reason_to_leave_it():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64))
    model[1].weight = model[0].weight
    assert converted_names(sk.convert(model, example=torch.arange(5), quantize="int8")) == ["1"]


def test_a_bad_example_changes_nothing():
    model = Busy()
    with pytest.raises(TypeError, match="example is a str; give a tensor"):
        sk.convert(model, example="some text")
    with pytest.raises(RuntimeError, match="channels") as raised:
        sk.convert(model, example=torch.ones(3, 5, 11, 11))
    assert "has changed nothing" in raised.value.__notes__[0]
    assert (converted_names(model), model.calls, len(model.image._forward_hooks)) == ([], 0, 0)
    with pytest.raises(ValueError, match="no values yet"):
        sk.convert(nn.Sequential(nn.LazyLinear(3)), example=torch.ones(3))


def mixture(sparsity):
    model = nn.ModuleDict(
        {"attention": mlp(), "experts": nn.Module(), "table": nn.Embedding(4000, 256)}
    )
    model.experts.up = nn.Parameter(pruned_like(torch.empty(8, 256, 256), sparsity))
    model.table.weight.data[:, :200] = 0
    return model


def test_it_warns_when_most_zeros_are_in_what_it_leaves():
    with pytest.warns(sk.SparsekitWarning, match=r"pruned weights \(7\d%\).*'experts.up'"):
        sk.convert(mixture(0.9))
    with warnings.catch_warnings(action="error"):
        assert len(converted_names(sk.convert(mixture(0.0)))) == 3
        assert len(converted_names(sk.convert(mixture(0.9), include="attention.0"))) == 1


class Averaging(nn.Module):
    """Its forward writes to weights in every way, and to state in every kind of holder."""

    def __init__(self):
        super().__init__()
        self.online, self.target, self.assigned = (pruned_linear(64, 64) for _ in range(3))
        self.book, self.rows = nn.Embedding(8, 64), nn.Parameter(torch.ones(4, 64))
        self.unregistered = [nn.BatchNorm1d(64), nn.Linear(64, 64)]
        self.nest = {"pair": (torch.zeros(3), [np.zeros(3)]), "last": collections.deque(maxlen=2)}
        self.cache = Cache(torch.zeros(3), [])
        self.slotted = Slotted(0)
        self.register_buffer("weight", torch.zeros(2, 2))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        h = self.target(self.online(x)) + self.assigned(x)
        self.target.weight.data.mul_(0.5)
        self.assigned.weight.data = self.assigned.weight.data * 0.5
        torch._foreach_mul_([self.book.weight, self.online.weight], 2)
        self.rows[0] = 0
        self.unregistered[0](h)
        torch.add(h[0], 1, out=self.unregistered[1].bias)
        self.nest["pair"][0].add_(torch.rand(3, generator=self.generator))
        self.nest["pair"][1][0] += 1
        self.nest["last"].append(h)
        self.cache.keys += 1
        self.cache.seen.append(1)
        self.cache.added = True
        self.slotted.calls += 1
        self.weight += 1
        return h

    def everything(self):
        weights = [t.clone() for m in (self, *self.unregistered) for t in m.state_dict().values()]
        counts = (
            len(self.nest["last"]),
            len(self.cache.seen),
            len(vars(self.cache)),
            self.slotted.calls,
        )
        others = self.nest["pair"], self.cache.keys, self.generator.get_state()
        return weights, counts, copy.deepcopy(others)


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor
    seen: list


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("use", [sk.explain, sk.convert])
@pytest.mark.filterwarnings("ignore::sparsekit.SparsekitWarning")
def test_writes_to_weights_and_to_the_insides_of_objects_are_undone(use, is_converted):
    model = sk.convert(Averaging(), backend="numba") if is_converted else Averaging()
    before, cache = model.everything(), model.cache
    use(model, example=torch.randn(8, 64))
    torch.testing.assert_close(model.everything(), before, atol=0, rtol=0)
    assert model.cache is cache
