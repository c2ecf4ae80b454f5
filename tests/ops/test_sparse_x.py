"""Layers and `sk.linear` on a sparse x."""

import copy

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import nn

import sparsekit as sk
from sparsekit.ops import sparse_x
from sparsekit.ops.sparse.entries import Entries

from ..helpers import DTYPES, assert_product, pruned_like, pruned_linear

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
ROWS, N_IN, N_OUT = 37, 90, 20
FORMS = {
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "coo": torch.Tensor.to_sparse_coo,
    "scipy csr": lambda x: scipy.sparse.csr_matrix(x.double().numpy()),
    "scipy coo": lambda x: scipy.sparse.coo_array(x.double().numpy()),
}


@pytest.fixture(params=["in CSR", "made dense"])
def way(request, monkeypatch):
    """Make the planner choose one way, and check that it was taken."""
    is_sparse, calls, times, bound = request.param == "in CSR", [], Entries.times, sparse_x.bound
    monkeypatch.setattr(sparse_x, "bound", lambda *args: calls.append(1) or bound(*args))
    monkeypatch.setattr(sparse_x, "_seconds", lambda *_: (0 if is_sparse else np.inf, 1, 1))
    monkeypatch.setattr(Entries, "times", lambda *args: calls.append(1) or times(*args))
    yield
    assert bool(calls) == is_sparse


def bags(dtype=torch.float32):
    return pruned_like(torch.randn(ROWS, N_IN), 0.9).to(dtype)


def twins(dtype=torch.float32, **options):
    stock = pruned_linear(N_IN, N_OUT, dtype=dtype)
    return stock, sk.SparseLinear.from_linear(copy.deepcopy(stock), **options)


def tied():
    model = nn.Sequential(nn.Embedding(N_OUT, N_IN), nn.Linear(N_IN, N_OUT))
    model[1].weight = model[0].weight
    return copy.deepcopy(model[1]), sk.convert(model, backend="dense_simd")[1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_dense_result(form, dtype, way):
    (stock, ours), x = twins(dtype), bags(dtype)
    with torch.no_grad():
        assert_product(ours(FORMS[form](x)), x, stock.weight, stock.bias)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_frozen_or_quantised_layer_uses_its_own_values(quantize, way):
    ours, x = twins(quantize=quantize)[1], bags()
    dense = ours.to_linear()(x)
    y = sk.freeze(nn.Sequential(ours))(x.to_sparse_csr())
    assert (y - dense).norm() < (0.02 if quantize else 1e-5) * dense.norm()


def test_a_bound_route_sees_other_inputs_and_new_weights(way):
    stock, ours = twins()
    with torch.no_grad():
        for rows in (ROWS, ROWS - 1, 0, 1, ROWS):
            x = bags()[:rows]
            assert_product(ours(x.to_sparse_csr()), x, stock.weight, stock.bias)
            for layer in (stock, ours):
                layer.weight.mul_(2)
                layer.bias.add_(1)


@pytest.mark.parametrize("index", [-1, N_IN])
def test_a_bound_route_checks_the_indices(index):
    ours, x = twins()[1], bags().to_sparse_csr()
    with torch.no_grad():
        ours(x)
        x.col_indices()[5] = index
        with pytest.raises(ValueError, match="sparse"):
            ours(x)


def test_a_prepared_weight_takes_one(way):
    weight, x = torch.randn(N_OUT, N_IN), bags()
    assert_product(sk.linear(x.to_sparse_csr(), sk.prepare(weight)), x, weight)


def test_counts_and_repeated_entries(way):
    stock, ours = twins()
    x = scipy.sparse.csr_array(([1, 2, 3], [5, 5, 2], [0, 3, 3]), (2, N_IN))
    torch.testing.assert_close(ours(x), stock(torch.from_numpy(x.toarray()).float()))


@pytest.mark.filterwarnings("ignore:a write has left a layer dense")
@pytest.mark.parametrize("form", ["csr", "scipy csr"])
@pytest.mark.parametrize("make", [twins, tied])
def test_training_follows_stock(make, form, way):
    (stock, ours), x = make(), bags()
    assert type(ours) is not nn.Linear
    for layer, given in [(stock, x), (ours, FORMS[form](x))]:
        optimizer = torch.optim.SGD(layer.parameters(), 0.01, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            layer(given).square().sum().backward()
            optimizer.step()
    with torch.no_grad():
        torch.testing.assert_close(ours(FORMS[form](x)), stock(x), rtol=1e-4, atol=1e-4)


def test_kept_zeros_get_no_gradient(way):
    stock, ours = twins(keep_pattern=True)
    ours(bags().to_sparse_csr()).sum().backward()
    assert ours.weight.grad.any()
    assert not ours.weight.grad[stock.weight == 0].any()


def test_a_write_to_the_weight_is_seen(way):
    ours, x = twins()[1], bags()
    with torch.no_grad():
        before, alias = ours(x.to_sparse_csr()) - ours.bias, ours.weight.data
        for factor in (2, 4):
            alias.numpy()[:] *= 2
            torch.testing.assert_close(ours(x.to_sparse_csr()) - ours.bias, factor * before)


@pytest.mark.parametrize("form", ["csr", "scipy csr"])
def test_autocast_rounds_the_result(form, way):
    (stock, ours), x = twins(), bags()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ours(FORMS[form](x)), stock(x), rtol=0.05, atol=0.05)


def test_a_plain_weight_that_is_stored_transposed(way):
    stock, x = pytest.importorskip("transformers.pytorch_utils").Conv1D(N_OUT, N_IN), bags()
    ours = sk.convert(copy.deepcopy(stock), backend="torch_csr")
    ours.weight = nn.Parameter(stock.weight.detach().clone())
    torch.testing.assert_close(ours(FORMS["scipy csr"](x)), stock(x))


def test_a_complex_one_is_refused():
    with pytest.raises(TypeError, match="real numbers"):
        twins()[1](FORMS["scipy csr"](bags()) * 1j)


def test_x_gets_its_gradient_from_torch():
    (stock, ours), x = twins(), bags().to_sparse_coo().requires_grad_()
    found, expected = (torch.autograd.grad(each(x).sum(), x)[0] for each in (ours, stock))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_entries_give_the_bias(rows):
    ours = twins()[1]
    y = ours(torch.zeros(rows, N_IN).to_sparse_csr())
    assert torch.equal(y, ours.bias.expand(rows, -1))


def test_a_wrong_width_or_index_is_an_error(way):
    ours, x = twins()[1], FORMS["scipy csr"](bags())
    with pytest.raises(sk.SparsekitError, match=f"must be {N_IN}"):
        ours(x[:, 1:])
    x.indices[3] = N_IN
    with pytest.raises(sk.SparsekitError, match="column index"):
        ours(x)


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_choice_follows_the_density(is_trained):
    def is_made_dense(x):
        calls, weight = [], torch.randn(x.shape[1], 512)
        entries = sparse_x.entries_of(x.to_sparse_csr(), weight.T, None)
        sparse_x.linear(entries, lambda: weight, None, calls.append, 512, is_trained)
        return bool(calls)

    full = torch.randn(512, 512)
    assert is_made_dense(full)
    assert not is_made_dense(pruned_like(full, 0.99))


@pytest.mark.slow
@pytest.mark.parametrize("make", [twins, tied])
def test_a_compiled_model_takes_one(make):
    torch.compiler.reset()
    (stock, ours), x = make(), bags()
    compiled = torch.compile(nn.Sequential(ours, nn.ReLU()), backend="aot_eager")
    torch.testing.assert_close(compiled(x.to_sparse_csr()), F.relu(stock(x)))
