"""Sparse matrices on a GPU: our CSR kernel, and raw and revalued matrices on cuSPARSE."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.backends.cuda import csr, trial
from sparsekit.ops.sparse import compute, on_gpu, pattern

from ..backends.test_properties import PLACES, around, placed
from ..helpers import never_waiting, small_integers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Sparse")]


@pytest.fixture(autouse=True)
def short_trial(request, monkeypatch):
    if request.node.get_closest_marker("cuda") is None:
        monkeypatch.setattr(csr, "TRIAL_SHAPE", (3, 140))


def uneven(shape, device):
    """A matrix of small integers, with empty rows and rows that are cut into pieces."""
    mask = torch.rand(shape) < torch.rand(shape[0], 1) ** 3
    return (mask * small_integers(shape)).to(device)


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_our_kernel_is_exact(gpu, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    tall = (3000,) * (gpu.type == "cuda")
    dense = uneven((data.draw(around(2, 9, *tall)), data.draw(around(2, 128, 300, *tall))), gpu)
    trailing = data.draw(st.one_of(st.just(()), st.tuples(around(2, 4, 16, 64, 128, 260))))
    with gpu:
        b = placed(small_integers((dense.shape[1], *trailing)), data.draw(PLACES))
    packed = sk.prepare(dense.to_sparse_csr(), backend="triton_csr")
    assert torch.equal(y := packed @ b, dense @ b) and y.is_contiguous()
    x, bias = b.movedim(0, -1), small_integers((len(dense),)).to(gpu)
    assert torch.equal(sk.linear(x, packed, bias), x @ dense.T + bias)


def test_a_nan_reaches_only_the_rows_that_refer_to_it_and_b_gets_its_gradient(gpu):
    dense, b = uneven((12, 140), gpu), small_integers((140, 8)).to(gpu)
    packed = sk.prepare(dense.to_sparse_csr(), backend="triton_csr")
    (packed @ b.requires_grad_()).relu_().sum().backward()
    assert torch.equal(b.grad, dense.T @ (dense @ b > 0).float())
    b = b.detach()
    b[0] = math.nan
    assert torch.equal((packed @ b).isnan().any(1), dense[:, 0] != 0)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_our_kernel_takes_a_list_of_edges_with_any_values(gpu, is_transposed):
    edges, b = torch.randint(20, (2, 300), device=gpu), small_integers((20, 6)).to(gpu)
    own, order = pattern.by_rows(*edges, (20, 20))
    for values in small_integers((2, 300)).to(gpu):
        dense = b.new_zeros(20, 20).index_put_(tuple(edges), values, accumulate=True)
        y = on_gpu.product(own.T if is_transposed else own, values[order], b)
        assert torch.equal(y, (dense.T if is_transposed else dense) @ b)
    assert on_gpu._own_product(own.T.reordered()[0] if is_transposed else own, 6) is not None


def test_if_our_kernel_fails_its_trial_cusparse_runs(interpreted, monkeypatch):
    monkeypatch.setattr(trial, "_outcomes", {})
    interpreted.spoil = lambda variant, y: y[:1].add_(variant.constants[-1])  # in adding up
    dense, b = uneven((5, 140), "cpu"), small_integers((140, 4))
    with pytest.warns(sk.SparsekitWarning, match="triton_csr failed their trial"):
        assert torch.equal(sk.prepare(dense.to_sparse_csr(), backend="triton_csr") @ b, dense @ b)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("columns", [1, 7])
def test_raw_and_revalued_products_and_gradients_stay_on_the_device(
    cuda, layout, dtype, columns, monkeypatch
):
    dense = uneven((50, 40), cuda).sign().to(dtype)
    b, grad = (small_integers((n, columns)).to(dense) for n in (40, 50))
    if layout is None:
        packed, leaf = sk.prepare(dense.to_sparse_csr()), dense[dense != 0].requires_grad_()
        packed.with_values(leaf)
    else:
        leaf = dense.to_sparse(layout=layout).requires_grad_()
    for name in ("portable_product", "portable_sampled"):
        monkeypatch.delattr(compute, name)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    y = sk.matmul(packed.with_values(leaf) if layout is None else leaf, b.requires_grad_())
    y.backward(grad)
    assert torch.equal(y, dense @ b)
    assert torch.equal(b.grad, dense.T @ grad)
    found = leaf.grad if layout is None else leaf.grad.to_dense()[dense != 0]
    assert torch.equal(found, (grad @ b.T)[dense != 0])


@pytest.mark.cuda
def test_indices_are_checked_once_and_again_after_a_write(cuda):
    dense, b = uneven((50, 40), cuda), small_integers((40, 8)).to(cuda)
    a, expected = dense.to_sparse_csr(), dense @ b
    for context in (contextlib.nullcontext(), never_waiting()):
        with context:
            y = sk.matmul(a, b)
        assert torch.equal(y, expected)
    a.col_indices()[3] = 40
    with pytest.raises(ValueError, match="column index 40"):
        sk.matmul(a, b)
    a.crow_indices()[1] = -1
    with pytest.raises(ValueError, match="never fall"):
        sk.matmul(a, b)


@pytest.mark.cuda
def test_unsorted_and_repeated_columns_are_summed(cuda):
    arrays = torch.tensor([0, 3, 3, 5]), torch.tensor([2, 0, 2, 1, 1]), torch.arange(1.0, 6)
    a = torch.sparse_csr_tensor(*arrays, (3, 3), check_invariants=False).to(cuda)
    expected = torch.tensor([[2.0, 0, 4], [0, 0, 0], [0, 9, 0]], device=cuda)
    b = torch.eye(3, device=cuda, requires_grad=True)
    sk.matmul(a, b).backward(b.detach())
    assert torch.equal(sk.matmul(a, b), expected)
    assert torch.equal(sk.matmul(a, b[:, 2]), expected[:, 2])
    assert torch.equal(b.grad, expected.T)


@pytest.mark.cuda
def test_strided_indices_are_never_handed_over_as_they_are(cuda):
    pairs = torch.tensor([[0, 2], [1, 0], [2, 1]], device=cuda)
    arrays = torch.arange(4, device=cuda), pairs[:, 1], torch.ones(3, device=cuda)
    a, b = torch.sparse_csr_tensor(*arrays, (3, 3), check_invariants=False), torch.eye(3).to(cuda)
    for _ in range(2):
        assert torch.equal(sk.matmul(a, b), b[pairs[:, 1]])
