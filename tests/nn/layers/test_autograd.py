"""Whatever happens between the two passes, the gradients or the error are a stock layer's."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import sparsekit as sk
from sparsekit.ops import dispatch
from sparsekit.weights.synthetic import pruned

from ...helpers import pruned_linear

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.linspace(-1, 1, 5 * 16).view(5, 16)


def twins(kind="Linear", **options):
    layer = nn.Linear(16, 16) if kind == "Linear" else Conv1D(16, 16)
    layer.weight.data = pruned((16, 16), 0.7)
    stock = nn.Sequential(layer, nn.Tanh())
    return stock, sk.convert(copy.deepcopy(stock), backend="numba_bitmask_gemm", **options)


def outcome(model, run, x_needs_grad=True, between=None):
    """The gradients, or "error" if autograd notices a write."""
    x = X.clone().requires_grad_(x_needs_grad)
    loss = run(x).square().sum()
    if between:
        with torch.no_grad():
            between(model[0])
    try:
        loss.backward()
    except RuntimeError as error:
        assert "inplace" in str(error)
        return "error"
    return [x.grad, *(each.grad for each in model.parameters())]


def assert_alike(found, expected):
    assert isinstance(found, str) == isinstance(expected, str), (found, expected)
    if not isinstance(expected, str):
        torch.testing.assert_close(found, expected)


def assign_then_write(layer):
    layer.weight.data = layer.weight.data * 3
    layer.weight.mul_(2)


def write_then_call(layer):
    layer.weight.data.mul_(2)
    layer(X)


BETWEEN = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through a view": lambda layer: layer.weight[0].mul_(2),
    "through detach": lambda layer: layer.weight.detach().mul_(2),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "through data, and packed again": write_then_call,
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": torch.eye(16)}, False),
    "data =": lambda layer: setattr(layer.weight, "data", layer.weight.data * 3),
    "data =, then in place": assign_then_write,
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.eye(16))),
    "only a read": lambda layer: layer.state_dict(),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("x_needs_grad", [True, False])
@pytest.mark.parametrize("kind", ["Linear", "Conv1D"])
@pytest.mark.parametrize("compiler", [None, "eager", "aot_eager"])
@pytest.mark.slow
def test_a_change_between_the_passes(compiler, kind, x_needs_grad, between):
    found = []
    for model in twins(kind):
        torch.compiler.reset()
        run = torch.compile(model, backend=compiler, fullgraph=True) if compiler else model
        found.append(outcome(model, run, x_needs_grad, BETWEEN[between]))
    assert_alike(found[1], found[0])


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("shape", [(5, 16), (5, 1, 16)], ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_repeated_call_skips_the_checks_and_records_the_same(
    is_frozen, shape, between, monkeypatch
):
    found = []
    for model in twins():
        model[0].weight.requires_grad_(not is_frozen)
        model(X.clone().requires_grad_().view(shape))

        def run(x, model=model):
            with monkeypatch.context() as patch:
                patch.delattr(dispatch, "takes")
                return model[0](x.view(shape)).relu_()

        found.append(outcome(model, run, between=BETWEEN[between]))
    assert_alike(found[1], found[0])


def test_a_repeated_call_still_serves_torch_func():
    found = []
    for model in twins():
        model(X), model(X[0])
        slope = torch.func.grad(lambda x, model=model: model(x).sum())
        found.append([slope(X), torch.func.vmap(slope)(X)])
    torch.testing.assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize("between", ["in place", "data =", "data =, then in place"])
def test_a_change_between_inductors_passes(between, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    layers = [model[:1] for model in twins()]
    expected, found = (outcome(m, torch.compile(m), True, BETWEEN[between]) for m in layers)
    assert_alike(found, expected)


def test_converting_again_between_the_passes_is_no_write_and_loading_is(tmp_path):
    stock, ours = twins()
    again = outcome(ours, ours, between=lambda layer: sk.convert(layer, backend="torch_csr"))
    assert_alike(again, outcome(stock, stock))
    sk.save(twins()[0], path := tmp_path / "other.safetensors")
    assert outcome(ours, ours, between=lambda _: sk.load(ours, path)) == "error"


def test_a_hook_that_copies_saved_tensors_keeps_the_old_values():
    found = []
    for model in twins():
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            found.append(outcome(model, model, between=BETWEEN["in place"]))
    assert_alike(*found)
    assert found[0] != "error"


@pytest.mark.parametrize("between", ["only a read", "data ="])
@pytest.mark.parametrize("kind", ["Linear", "Conv1D"])
def test_second_derivatives(kind, between):
    found = []
    for model in twins(kind):
        loss = model(x := X.clone().requires_grad_()).sum()
        BETWEEN[between](model[0])
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*found)


MODES = {
    "none": contextlib.nullcontext,
    "dispatch": lambda: FlopCounterMode(display=False),
    "function": lambda: torch.device("cpu"),
    "forward AD": forward_ad.dual_level,
    "profiler": torch.autograd.profiler.profile,
}


def subjects(name):
    """A stock function and ours, each with the parameters to differentiate."""
    if name in ("Linear", "Conv1D"):
        return [(model, list(model.parameters())) for model in twins(name)]
    stock, ours = (model[0] for model in twins())
    if name == "F.linear":
        return [
            (lambda x, w=layer.weight: F.linear(x, w).tanh(), [layer.weight])
            for layer in (stock, ours)
        ]
    dense = stock.weight.detach()
    weight = {"raw": dense, "COO": dense.to_sparse(), "prepared": sk.prepare(dense)}[name]
    return [(lambda x: F.linear(x, dense).tanh(), []), (lambda x: sk.linear(x, weight).tanh(), [])]


@pytest.mark.parametrize("subject", ["Linear", "Conv1D", "F.linear", "raw", "COO", "prepared"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("first", "second"), [(m, "none") for m in MODES] + [("none", m) for m in list(MODES)[1:]]
)
@pytest.mark.slow
def test_checkpointing_whatever_mode_either_pass_runs_in(subject, reentrant, first, second):
    found = []
    for function, parameters in subjects(subject):
        with MODES[first]():
            loss = checkpoint(function, x := X.clone().requires_grad_(), use_reentrant=reentrant)
        with MODES[second]():
            loss.sum().backward()
        found.append([each.grad for each in (x, *parameters)])
    torch.testing.assert_close(*found)


def test_selective_checkpointing():
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    found = [
        outcome(m, lambda x, m=m: checkpoint(m, x, use_reentrant=False, context_fn=contexts))
        for m in twins()
    ]
    assert_alike(*found)


def test_a_mode_counts_the_same_work_in_training():
    counts = []
    for model in twins():
        with FlopCounterMode(display=False) as counter:
            outcome(model, model)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("product", [sk.linear, lambda x, weight: sk.matmul(weight, x.T)])
def test_a_raw_weight_that_is_written_before_backward(product):
    tensor, array = torch.ones(4, 4), np.ones((4, 4), np.float32)
    x = torch.ones(4, 4, requires_grad=True)
    from_tensor, from_array = product(x, tensor), product(x, array)
    tensor *= 5
    array *= 5
    with pytest.raises(RuntimeError, match="inplace"):
        from_tensor.sum().backward()
    from_array.sum().backward()  # nothing can tell of this write, so the weight was copied
    assert (x.grad == 4).all()


def test_writing_to_x_matters_only_to_the_weights_gradient():
    layer = sk.SparseLinear.from_linear(pruned_linear(16, 16), backend="numba")
    for trains in (False, True):
        layer.weight.requires_grad_(trains)
        y = layer(x := X.clone())
        x.zero_()
        with pytest.raises(RuntimeError, match="inplace") if trains else contextlib.nullcontext():
            y.sum().backward()
    assert (layer.bias.grad == len(X)).all()


@pytest.mark.parametrize("between", ["in place", "through data", "data ="])
@pytest.mark.parametrize("backend", ["numba_bitmask_gemm", "dense"])
@pytest.mark.parametrize("kind", ["Linear", "Conv1D"])
def test_under_autocast_no_write_reaches_the_backward_pass(kind, backend, between):
    def run(model, x):
        with torch.autocast("cpu"):
            hidden = x * 1
            hidden += model(hidden)
        return hidden

    stock, ours = twins(kind)
    expected, found = (
        outcome(model, lambda x, model=model: run(model, x), between=BETWEEN[between])
        for model in (stock, sk.convert(ours, backend=backend))
    )
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("change", [torch.Tensor.zero_, lambda x: setattr(x, "data", x * 2)])
def test_a_change_to_an_x_of_three_dimensions(change, transposed):
    found = []
    for model in twins():
        x = torch.stack([X, -X]).transpose(0, int(transposed))
        run, between = (lambda _, m=model, x=x: m(x)), (lambda _, x=x: change(x))
        found.append(outcome(model, run, False, between))
    assert_alike(found[1], found[0])


@pytest.mark.parametrize("between", ["in place", "through data"])
def test_a_write_between_the_first_and_second_derivatives(between):
    def slope(model, x):
        return torch.autograd.grad(model[0](x).square().sum(), x, create_graph=True)[0]

    expected, found = (
        outcome(model, lambda x, model=model: slope(model, x), between=BETWEEN[between])
        for model in twins()
    )
    assert_alike(found, expected)


def test_a_traced_graph_passes_gradients_to_x():
    frozen = [model.requires_grad_(False) for model in twins()]
    found = [outcome(model, make_fx(model)(X.clone().requires_grad_())) for model in frozen]
    assert_alike(*found)


def test_a_mode_that_takes_the_address_of_saved_tensors():
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        assert_alike(*(outcome(model, model) for model in twins()))
