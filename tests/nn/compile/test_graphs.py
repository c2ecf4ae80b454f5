"""torch.compile and torch.export."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import sparsekit as sk
from sparsekit.nn.compile.handles import storage_behind
from sparsekit.ops import dispatch
from sparsekit.weights.synthetic import pruned

from ...helpers import assert_sparse, mlp, pruned_linear, run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.linspace(-1, 1, 5 * 32).view(5, 32)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


@pytest.fixture
def products(monkeypatch):
    """The backend of each product that runs."""
    backends, multiply = [], dispatch.multiply

    def spy(op, x, packed, *others):
        backends.append(packed.plan(x.shape[:-1].numel()).backend)
        return multiply(op, x, packed, *others)

    monkeypatch.setattr(dispatch, "multiply", spy)
    return backends


def twins(model=None, **options):
    stock = mlp(0.8, 32) if model is None else model
    return stock, sk.convert(copy.deepcopy(stock), backend="numba", **options)


@pytest.mark.slow
def test_inductor_compiles_thirty_layers_once_whatever_is_written(products, caplog):
    stock, ours = twins(nn.Sequential(*(pruned_linear(32, 32) for _ in range(30))))
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for i in range(21):
            x, weight = torch.randn(2 + i, 32), pruned((32, 32), 0.5 + i / 50, seed=i)
            torch.testing.assert_close(compiled(x), stock(x))
            for model in (stock, ours):
                if i % 2:
                    model[29 - i].weight.data.copy_(weight)
                else:
                    model[29 - i].weight.data = weight.clone()
    assert counter.frame_count == 1
    assert len(products) == 21 * 30
    assert all(backend.startswith("numba") for backend in products)
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("keep_pattern", [False, True])
@pytest.mark.slow
def test_compiled_gradients_equal_nn_linears(keep_pattern, products):
    (stock, ours), x = twins(keep_pattern=keep_pattern), X.clone().requires_grad_()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    found, expected = (
        torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])
        for run, model in [(compiled, ours), (stock, stock)]
    )
    if keep_pattern:
        expected = [
            g * (p != 0) for g, p in zip(expected, [1 + x * 0, *stock.parameters()], strict=True)
        ]
    torch.testing.assert_close(list(found), list(expected))
    assert len(products) == 3


@pytest.mark.filterwarnings("ignore:a write has left a layer dense")
@pytest.mark.slow
def test_a_compiled_model_follows_autocast_a_loan_a_plain_weight_and_to():
    stock, ours = twins()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        with torch.autocast("cpu"):
            torch.testing.assert_close(compiled(X), stock(X), atol=0.02, rtol=0.02)
        held = [model[0].weight.data for model in (stock, ours)]
        for _ in range(2):
            torch._foreach_add_(held, 0.1)
            torch.testing.assert_close(compiled(X), stock(X))
        for model in (stock, ours):
            model[2].weight = nn.Parameter(torch.eye(32))
            model.cpu().double()
        torch.testing.assert_close(compiled(X.double()), stock(X.double()))


@pytest.mark.parametrize(
    "read",
    [
        lambda m, x: F.linear(x.to(m.weight.dtype), m.weight, m.bias),
        lambda m, x: m.weight @ x.T[None] + m.weight.abs().sum(),
    ],
)
def test_compiled_code_may_read_the_weight(read):
    stock, ours = (model[0] for model in twins())
    compiled = torch.compile(read, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ours, X), read(stock, X))


@pytest.mark.slow
def test_compiled_forward_mode_derivatives():
    stock, ours = twins()
    compiled = torch.compile(lambda x: torch.func.jvp(ours, (x,), (x,)), backend="aot_eager")
    torch.testing.assert_close(compiled(X), torch.func.jvp(stock, (X,), (X,)))


def assign_data(weight):
    weight.data += 1
    weight.data = weight.data * 2


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight[0].add_(1),
        lambda weight: weight.T.mul_(2),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().mul_(2),
        assign_data,
    ],
)
@pytest.mark.filterwarnings("ignore:a write has left a layer dense")
@pytest.mark.slow
def test_a_write_in_compiled_code_is_not_lost(write):
    def step(layer):
        write(layer.weight)
        return layer(X)

    stock, ours = (model[0] for model in twins())
    compiled = torch.compile(step, backend="aot_eager")
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(ours), step(stock))
    assert torch.equal(ours.weight, stock.weight)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_the_kernels(strict, products):
    stock, ours = twins()
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(
        ours.requires_grad_(False), (X,), dynamic_shapes=shapes, strict=strict
    )
    torch.testing.assert_close(program.module()(X[:3]), stock(X[:3]))
    assert len(products) == 3
    assert_sparse(ours, 3)


@pytest.mark.slow
def test_a_lowered_program_needs_no_sparsekit(tmp_path):
    stock, ours = twins()
    program = torch.export.export(ours.requires_grad_(False), (X,))
    torch.export.save(program.run_decompositions(), tmp_path / "model.pt2")
    torch.save((X, stock(X)), tmp_path / "example.pt")
    assert_sparse(ours, 3)
    run_python(f"""
        import sys, torch
        x, y = torch.load({str(tmp_path / "example.pt")!r})
        program = torch.export.load({str(tmp_path / "model.pt2")!r})
        torch.testing.assert_close(program.module()(x), y)
        assert "sparsekit" not in sys.modules
    """)


def test_a_handle_whose_weight_is_gone_raises():
    handle = twins()[1][0].weight.handle.clone()
    with pytest.raises(RuntimeError, match="no longer exists"):
        storage_behind(handle)


@pytest.mark.parametrize("make", [sk.convert, sk.freeze])
def test_vmap_of_an_int8_model(make):
    """vmap asks for the model's `repr`, which is then traced."""
    model, x = make(nn.Sequential(nn.Linear(32, 48)), quantize="int8"), torch.randn(2, 4, 32)
    compiled = torch.compile(lambda x: torch.vmap(model)(x), backend="aot_eager")
    torch.testing.assert_close(compiled(x), x @ model[0].weight.T + model[0].bias)
