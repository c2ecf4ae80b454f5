"""Gradients through a sparse matrix are right, and nothing makes it dense."""

import copy

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sparsekit as sk

from .examples import as_torch, with_integers

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # forward mode

A = with_integers(scipy.sparse.random_array((9, 7), density=0.4, rng=0), "float64")
PRODUCTS = {
    "a @ b": (lambda a, b: sk.matmul(a, b), (7, 3)),
    "a @ vector": (lambda a, b: sk.matmul(a, b), (7,)),
    "a @ stack": (lambda a, b: sk.matmul(a, b), (2, 7, 3)),
    "b @ a": (lambda a, b: sk.matmul(b, a), (3, 9)),
    "linear": (lambda a, b: sk.linear(b, a), (2, 3, 7)),
}


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("form", [sk.prepare, as_torch, scipy.sparse.csc_array])
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.slow
def test_of_the_dense_operand(name, form):
    (product, shape), a = PRODUCTS[name], form(A)
    assert gradcheck(lambda b: product(a, b), leaf(*shape), check_forward_ad=True)
    assert gradgradcheck(lambda b: product(a, b), leaf(*shape))


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.slow
def test_of_the_values(name):
    (product, shape), packed = PRODUCTS[name], sk.prepare(A)

    def function(values, b):
        return product(packed.with_values(values), b)

    assert gradcheck(function, (leaf(A.nnz), leaf(*shape)), check_batched_grad=True)
    assert gradgradcheck(function, (leaf(A.nnz), leaf(*shape)))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
@pytest.mark.parametrize("name", PRODUCTS)
def test_of_a_sparse_tensor_is_sparse(name, layout):
    (product, shape), dense = PRODUCTS[name], torch.tensor(A.toarray(), requires_grad=True)
    a, b = as_torch(A, layout).requires_grad_(), leaf(*shape)
    for each in (a, dense):
        product(each, b).square().sum().backward()
    assert a.grad._nnz() == A.nnz
    torch.testing.assert_close(a.grad.to_dense(), dense.grad * (dense != 0))


def test_a_matrix_from_inference_mode_passes_a_gradient_on():
    with torch.inference_mode():
        forms = [as_torch(A), sk.prepare(A).with_values(A.data)]
    for a in forms:
        b = leaf(7)
        assert np.array_equal(torch.autograd.grad(sk.matmul(a, b).sum(), b)[0], A.sum(0))


def test_a_deep_copy_sends_the_original_no_gradient():
    revalued = sk.prepare(A).with_values(leaf(A.nnz))
    assert not (copy.deepcopy(revalued) @ torch.ones(7).double()).requires_grad


def test_a_write_to_scipys_arrays_before_backward_is_not_seen():
    a, b = A.copy(), leaf(7)
    y = sk.matmul(a, b)
    a.data[:], a.indices[:] = 0, 10**6
    y.sum().backward()
    assert np.array_equal(b.grad, A.sum(0))


def test_a_result_may_be_changed_in_place():
    b = leaf(7, 3)
    (sk.prepare(A) @ b).mul_(2).sum().backward()
    assert np.array_equal(b.grad[:, 0], 2 * A.sum(0))


SIZE = 500_000  # a terabyte, if it were dense


def by_autograd(function, b):
    b = b.clone().requires_grad_()
    return torch.autograd.grad(function(b).sum(), b)[0]


def under_a_mode(function, b):
    with FlopCounterMode(display=False):
        function(b)
        return by_autograd(function, b)


def by_forward_ad(function, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(b, b))).tangent


def under_autocast(function, b):
    with torch.autocast("cpu"):
        return by_autograd(function, b)


WAYS = {
    "autograd": by_autograd,
    "a dispatch mode": under_a_mode,
    "forward mode": by_forward_ad,
    "autocast": under_autocast,
    "func.grad": lambda f, b: torch.func.grad(lambda b: f(b).sum())(b),
    "vmap": lambda f, b: torch.vmap(f)(b[None])[0],
    "checkpoint": lambda f, b: by_autograd(lambda b: checkpoint(f, b, use_reentrant=False), b),
    "compile": lambda f, b: by_autograd(torch.compile(f, backend="eager"), b),
}


@pytest.fixture(scope="module")
def doublings():
    """Twice the identity, in each form."""
    a = scipy.sparse.eye_array(SIZE, dtype=np.float32, format="csr") * np.float32(2)
    packed = sk.prepare(a)
    revalued = packed.with_values(torch.full((SIZE,), 2.0, requires_grad=True))
    return {"prepared": packed, "revalued": revalued, "scipy": a, "torch": as_torch(a)}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile's, at a graph break
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", ["prepared", "revalued", "scipy", "torch"])
@pytest.mark.slow
def test_a_huge_matrix_stays_sparse(doublings, form, way):
    a = doublings[form]
    assert (WAYS[way](lambda b: sk.matmul(a, b), torch.ones(SIZE, 2)) == 2).all()
    assert (WAYS[way](lambda x: sk.linear(x, a), torch.ones(2, SIZE)) == 2).all()


def test_a_sparse_x_leaves_the_gradient_of_the_values_sparse(doublings):
    values, x = torch.ones(SIZE, requires_grad=True), torch.eye(2, SIZE).to_sparse()
    sk.linear(x, doublings["prepared"].with_values(values)).sum().backward()
    assert values.grad.nonzero().flatten().tolist() == [0, 1]
