"""Batch norm, residuals and ReLU, fused into frozen convolutions."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsekit as sk
from sparsekit.nn.frozen import fusing
from sparsekit.nn.frozen.folding import Folded

from ...helpers import INT8_BACKENDS

X = torch.randn(2, 16, 9, 11, generator=torch.Generator().manual_seed(0))
IS_ON = [True]


def norm(channels=16, **settings):
    made = nn.BatchNorm2d(channels, **settings)
    for tensor in [*made.parameters(), made.running_mean, made.running_var]:
        tensor.data.uniform_(0.5, 2)
    return made


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(16, 20, 3, padding=1, bias=False), norm(20)
        self.second, self.second_norm = nn.Conv2d(20, 16, 1), norm(affine=False)
        self.relu, self.shortcut, self.adds = nn.ReLU(inplace=True), nn.Identity(), True
        self.notes, self.calls = [], 0

    def forward(self, x):
        y = self.second_norm(self.second(self.relu(self.first_norm(self.first(x)))))
        if self.adds and isinstance(x, torch.Tensor):
            y += self.shortcut(x)
        return self.relu(y)


def twins(kind=Block, dtype=torch.float32, **options):
    stock = kind().eval().to(dtype)
    return stock, sk.freeze(copy.deepcopy(stock), **{"backend": "numba"} | options)


@pytest.fixture
def fusions(monkeypatch):
    """For each fused call: whether it had a norm, a residual and ReLU."""
    seen, call = [], fusing._Fused.__call__

    def spy(self, x, residual=None):
        seen.append((self.norm is not None, residual is not None, self.rectifies))
        return call(self, x, residual)

    monkeypatch.setattr(fusing._Fused, "__call__", spy)
    return seen


def assert_same(ours, stock, x=X, share=1e-5):
    y, expected = ours(x.clone()), stock(x.clone())
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    assert (y - expected).abs().max() <= share * expected.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "backend",
    [
        "dense",
        "numba_csr",
        "numba_bitmask_gemv",
        "numba_bitmask_gemm",
        "numba_lists_gemm_64",
        *INT8_BACKENDS,
    ],
)
def test_every_kind_of_kernel_takes_the_whole_epilogue(backend, dtype, fusions):
    quantize = "int8" if backend in INT8_BACKENDS else None
    stock, ours = twins(dtype=dtype, backend=backend, quantize=quantize)
    share = 0.03 if quantize or dtype is torch.bfloat16 else 1e-5
    for x in (X, X.contiguous(memory_format=torch.channels_last), torch.randn(3, 16, 70, 90)):
        assert_same(ours, stock, x.to(dtype), share)
    assert fusions == [(True, False, True), (True, True, True)] * 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_state_copies_and_restoring_are_as_without_it(fusions):
    stock, ours = twins()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(each, stock)
        assert each.forward.module is each
    exported = torch.export.export(ours, (X,), dynamic_shapes={"x": None})
    torch.testing.assert_close(exported.module()(X), stock(X))
    assert len(fusions) == 6
    assert_same(sk.restore(ours), stock)
    assert (len(fusions), "forward" in vars(ours)) == (6, False)


CHANGES = {
    "a write": lambda m: m.first_norm.running_var.data.mul_(3),
    "a bias": lambda m: m.second.bias.data.add_(1),
    "new data": lambda m: setattr(m.first_norm.weight, "data", torch.full((20,), 3.0)),
    "an attribute": lambda m: setattr(m, "adds", False),
    "eps": lambda m: setattr(m.second_norm, "eps", 2.0),
    "a module": lambda m: setattr(m, "shortcut", nn.Tanh()),
    "a broadcast residual": lambda m: setattr(m, "shortcut", nn.AdaptiveAvgPool2d(1).eval()),
    "a class": lambda m: setattr(m.relu, "__class__", nn.Tanh),
    "a hook": lambda m: m.first.register_forward_hook(lambda _, __, y: y * 2),
    "a pre-hook": lambda m: m.relu.register_forward_pre_hook(lambda _, args: args[0] - 1),
    "a placeholder": lambda m: m.register_buffer("unused", torch.empty(3, device="meta")),
    "training": lambda m: m.first_norm.train(),
    "a dtype": lambda m: m.double().register_forward_pre_hook(lambda _, args: args[0].double()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_by_the_next_call(change):
    stock, ours = twins()
    assert_same(ours, stock)
    CHANGES[change](stock), CHANGES[change](ours)
    for _ in range(2):
        assert_same(ours, stock)


@pytest.mark.parametrize(("name", "value"), [("skips", False), ("body", lambda self, x: -x)])
@pytest.mark.parametrize("depth", [0, 1])
def test_a_change_to_a_class_is_seen(name, value, depth, fusions):
    class Base(Block):
        skips = True

        def body(self, x):
            return self.second(self.first(x))

        def forward(self, x):
            return self.body(x) + x if self.skips else self.body(x)

    stock, ours = twins(type("Derived", (Base,), {}))
    assert_same(ours, stock)
    assert fusions
    setattr(type(ours).__mro__[depth], name, value)
    assert_same(ours, stock, X + 1)


@pytest.mark.parametrize("shape", [(2, 16, 1, 1), (2, 16, 1, 5), (1, 16, 4, 4), (2, 16, 4, 4)])
@pytest.mark.parametrize(("side", "channels"), [(1, 32), (3, 1), (1, 1), ((1, 3), 8)])
def test_sides_of_one_get_the_stock_strides(shape, side, channels):
    def kind():
        pool = nn.AdaptiveAvgPool2d(side)
        return nn.Sequential(nn.Conv2d(16, 16, 1), pool, nn.Conv2d(16, channels, 1), nn.ReLU6())

    stock, ours = twins(kind, quantize="int8")
    x = torch.randn(shape)
    assert isinstance(ours.forward, Folded)
    assert ours(x).stride() == stock(x).stride()


def test_global_hooks_gradients_and_other_inputs_run_as_stock(fusions):
    stock, ours = twins()
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        assert_same(ours, stock)
    x = X.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (ours, stock)))
    with pytest.raises(ValueError, match="expected 4D"):
        ours(X[0])
    assert fusions == []
    with pytest.raises(RuntimeError, match="channels"):
        ours(X[:, :3])


def reuses(self, x):
    y = self.first(x)
    return self.second(self.first_norm(y).relu() + y)


def rectifies_an_alias(self, x):
    y = kept = self.first_norm(self.first(x))
    self.relu(y)
    return self.second(kept) + x


def rectifies_a_used_input(self, x):
    y = self.first(x)
    z = self.second_norm(self.second(y))
    y.relu_()
    return F.relu(z + self.second(y))


@pytest.mark.parametrize("forward", [reuses, rectifies_an_alias, rectifies_a_used_input])
def test_values_with_several_users_keep_their_meaning(forward, fusions):
    stock, ours = twins(type("Odd", (Block,), {"forward": forward}))
    assert_same(ours, stock)
    assert fusions


def by_shape(self, x):
    return self.first_norm(self.first(x)) if x.shape[0] > 1 else x


def by_a_global(self, x):
    return self.first_norm(self.first(x)) if IS_ON[0] else x


def by_a_list(self, x):
    return x if self.notes else self.first_norm(self.first(x))


def by_a_parameter(self, x):
    y = self.first_norm(self.first(x))
    return y.relu() if isinstance(self.first.weight, torch.Tensor) else y


def counts(self, x):
    self.calls += 1
    return self.first_norm(self.first(x))


def writes_its_input(self, x):
    return self.first_norm(self.first(self.relu(x)))


@pytest.mark.parametrize(
    "forward", [by_shape, by_a_global, by_a_list, by_a_parameter, counts, writes_its_input]
)
def test_code_that_a_trace_would_not_capture_is_left(forward):
    stock, ours = twins(type("Odd", (Block,), {"forward": forward}))
    assert not isinstance(ours.forward, Folded)
    assert ours.calls == 0
    assert_same(ours, stock)


def test_blocks_inside_other_code_and_pooling_are_found(fusions):
    def kind():
        return nn.Sequential(nn.MaxPool2d(3, 2, 1), Block(), nn.Flatten(), nn.Linear(480, 4))

    stock, ours = twins(kind)
    assert [isinstance(each.forward, Folded) for each in ours] == [True, True, False, False]
    assert_same(ours, stock)
    assert_same(ours[0], stock[0], share=0)
    assert len(fusions) == 2


def test_an_example_that_is_the_first_call_leaves_nothing_stale():
    stock, ours = twins()
    sk.explain(ours, example=X)
    stock.adds = ours.adds = False
    assert_same(ours, stock)
