"""Whatever is done to the weight, the layer answers as an `nn.Linear` that had the same done."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.host.torch_private import shortcuts
from sparsekit.nn.layers.mixins import SparseLayer

from ...helpers import pruned_like, pruned_linear, run_python


def eye(module, new):
    (nn.init.eye_ if new.ndim == 2 else nn.init.dirac_)(module.weight)


def step(module, new):
    module.weight.grad = new.clone()
    torch.optim.SGD([module.weight], 0.5, foreach=bool(new.flatten()[0])).step()


def in_inference_mode(module, new):
    with torch.inference_mode():
        module.weight.reshape(new.shape).copy_(new)


def assign_a_parameter(module, new):
    module.weight = nn.Parameter(new.clone())
    if isinstance(module, SparseLayer):
        sk.convert(module)


WRITES = {
    "copy_": lambda m, new: m.weight.copy_(new),
    "mul_": lambda m, new: m.weight.mul_(new != 0),
    "setitem": lambda m, new: m.weight.__setitem__(3, new[0]),
    "data mask": lambda m, new: m.weight.data.__setitem__(new == 0, 0),
    "data +=": lambda m, new: setattr(m.weight, "data", m.weight.data.add_(new)),
    "data =": lambda m, new: setattr(m.weight, "data", new.clone()),
    "data = view": lambda m, new: setattr(m.weight, "data", new.mT.contiguous().mT),
    "out=": lambda m, new: torch.add(new, new, out=m.weight),
    "init": eye,
    "load": lambda m, new: m.load_state_dict({"weight": new}, strict=False),
    "detach": lambda m, new: m.weight.detach().add_(new),
    "optimiser": step,
    "shallow copy": lambda m, new: copy.copy(m.weight).add_(new),
    "inference": in_inference_mode,
    "to": lambda m, new: m.bfloat16().float(),
    "parameter": assign_a_parameter,
}
ALIASES = {
    "data": lambda m: m.weight.data,
    "row": lambda m: m.weight[2],
    "transpose": lambda m: m.weight.mT,
    "chunk": lambda m: m.weight.chunk(2)[1],
    "unsafe": lambda m: m.weight.unsafe_split(10)[1],
    "state_dict": lambda m: m.state_dict()["weight"],
    "numpy": lambda m: m.weight.detach().numpy(),
    "asarray": lambda m: np.asarray(m.weight.detach()),
    "dlpack": lambda m: torch.from_dlpack(m.weight.detach()),
}


class Twins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.modules, self.held = self.twins(), []

    def twins(self):
        stock = pruned_linear()
        return stock, sk.SparseLinear.from_linear(stock, backend="numba_bitmask_gemm")

    def input(self, rows):
        return torch.randn(rows, 24)

    @rule(how=st.sampled_from(list(WRITES)), seed=st.integers(0, 20))
    def write(self, how, seed):
        with torch.no_grad():
            for module in self.modules:
                WRITES[how](module, pruned_like(module.weight, 0.6, seed))

    @rule(how=st.sampled_from(list(ALIASES)))
    def hold(self, how):
        with torch.no_grad():
            self.held.append([ALIASES[how](module) for module in self.modules])

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 9))
    def write_through(self, which):
        with torch.no_grad():
            for alias in self.held[which % len(self.held)]:
                alias[..., which % alias.shape[-1]] += 1

    @rule()
    def let_go(self):
        self.held.clear()

    @rule(rows=st.sampled_from([1, 4]), grad=st.booleans())
    def call(self, rows, grad):
        (stock, ours), x = self.modules, self.input(rows)
        with torch.set_grad_enabled(grad):
            torch.testing.assert_close(ours(x), stock(x), atol=1e-4, rtol=1e-4)
        assert torch.equal(ours.weight, stock.weight)
        if not self.held:  # a dense fallback would pass every comparison
            assert ours.plan(rows).backend == "numba_bitmask_gemm"

    def teardown(self):
        self.call(4, False)


class ConvolutionTwins(Twins):
    def twins(self):
        stock = nn.Conv2d(4, 20, (2, 3), padding=1)
        stock.weight.data = pruned_like(stock.weight, 0.7)
        return stock, sk.convert(copy.deepcopy(stock), backend="numba_bitmask_gemm")

    def input(self, rows):
        return torch.randn(rows, 4, 5, 6)

    @rule(memory_format=st.sampled_from([torch.channels_last, torch.contiguous_format]))
    def reorder(self, memory_format):
        self.held.clear()
        for module in self.modules:
            module.to(memory_format=memory_format)


may_go_dense = pytest.mark.filterwarnings("ignore:a write has left a layer dense")
TestTwins = may_go_dense(Twins.TestCase)
TestConvolutionTwins = may_go_dense(ConvolutionTwins.TestCase)


@pytest.fixture
def layer():
    return sk.SparseLinear.from_linear(pruned_linear(256, 256, False, 0.9), backend="numba")


def test_a_loan_shows_in_the_plan_the_size_and_the_report(layer):
    small, view = layer.nbytes, layer.weight.data
    assert (layer.plan(1).backend, layer.nbytes) == ("dense", view.nbytes)
    assert "held elsewhere" in layer.plan(1).reason
    assert "held elsewhere" in str(sk.explain(layer))
    del view
    assert layer.plan(1).backend.startswith("numba")
    assert layer.nbytes == small


def test_memory_that_came_from_elsewhere_stays_in_view(layer):
    array, tensor = np.zeros((256, 256), np.float32), torch.zeros(256, 256)
    for owner, data in [(array, torch.from_numpy(array)), (tensor, tensor)]:
        layer.weight.data = data
        del data
        assert not layer(torch.ones(256)).any()
        owner += 1
        assert (layer(torch.ones(256)) == 256).all()


def test_data_whose_rows_share_memory_goes_on_sharing_it(layer):
    layer.weight.data = torch.ones(256).expand(256, 256)
    layer(torch.ones(256))
    layer.weight.data[3] = 0
    assert not layer(torch.ones(256)).any()


def test_a_held_storage_counts_as_a_loan(layer):
    storage = layer.weight.data.untyped_storage()
    layer(torch.ones(256))
    storage.fill_(0)
    assert not layer(torch.ones(256)).any()


def test_where_aliases_cannot_be_counted_a_lent_layer_stays_dense(layer, monkeypatch):
    assert shortcuts.works("alias counts")
    monkeypatch.setattr(shortcuts, "_count_holders", lambda tensor: (1, 1))
    monkeypatch.setattr(shortcuts, "_outcomes", {})
    layer.weight.data.zero_()
    with pytest.warns(sk.SparsekitWarning, match="changed its alias counts.*upgrade sparsekit"):
        assert layer.plan(1).backend == "dense"


@pytest.mark.parametrize(
    "replace",
    [
        lambda m: setattr(m, "weight", nn.Parameter(torch.eye(256))),
        lambda m: setattr(m, "weight", type(m.weight)(torch.eye(256), requires_grad=False)),
        lambda m: m.load_state_dict({"weight": torch.eye(256)}, assign=True),
        lambda m: prune.custom_from_mask(
            nn.init.ones_(m.weight) is None or m, "weight", torch.eye(256)
        ),
    ],
)
def test_a_plain_weight_runs_dense_and_says_so(layer, replace):
    replace(layer)
    x = torch.randn(2, 256)
    assert torch.equal(layer(x), x)
    assert "plain tensor" in layer.plan(2).reason


@pytest.mark.parametrize("reach", [lambda m: m.weight, lambda m: m.state_dict()["weight"]])
def test_a_write_between_forward_and_backward_is_caught(layer, reach):
    y = layer(torch.ones(256, requires_grad=True))
    nn.init.zeros_(reach(layer))
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.slow
def test_what_cannot_work_raises_and_never_crashes():
    run_python("""
        import pytest, torch, sparsekit as sk
        layer = sk.SparseLinear.from_linear(torch.nn.Linear(8, 8), backend="dense")
        layer.requires_grad_(False)
        weight, before = layer.weight, layer.weight.clone()
        def steal():
            other = torch.nn.Parameter(torch.ones(8, 8))
            other.data = weight
            other.clone()
        for attempt in [
            steal,
            weight.data_ptr,
            weight.t_,
            lambda: weight.set_(torch.ones(8, 8)),
            lambda: weight.resize_(3, 3),
            lambda: setattr(weight, "data", torch.ones(3)),
            lambda: torch.utils.dlpack.to_dlpack(weight),
        ]:
            with pytest.raises(RuntimeError):
                attempt()
        with torch.inference_mode(), pytest.raises(RuntimeError, match="assign its `.data`"):
            steal()
        assert layer.share_memory().weight.is_shared()
        assert torch.equal(weight, before)
    """)


def test_an_operator_that_does_not_declare_its_write(layer):
    with torch.library._scoped_library("sparsekit_test", "DEF") as library:
        library.define("clear(Tensor[] tensors) -> ()")
        library.impl("clear", lambda tensors: tensors[0].numpy().fill(0), "CPU")
        torch.ops.sparsekit_test.clear([layer.weight.requires_grad_(False)])
    assert not layer(torch.ones(256)).any()


def test_data_is_assigned_in_inference_mode(layer):
    expected = 2 * layer(torch.ones(256)).double()
    with torch.inference_mode():
        layer.weight.data += layer.weight.data
        torch.testing.assert_close(
            layer.double()(torch.ones(256).double()), expected, atol=1e-5, rtol=0
        )
    assert layer.plan(1).backend.startswith("numba")
