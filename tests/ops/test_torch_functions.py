"""A prepared matrix in torch's own functions, eager and compiled, and in scipy's solvers."""

import copy
import gc
import operator
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg as solvers
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.host.torch_private import overrides
from sparsekit.ops.sparse import compute

from ..helpers import small_integers, threads
from .examples import EXAMPLES, as_torch, with_integers

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:`torch.jit.script")

A = with_integers(scipy.sparse.random_array((30, 20), density=0.1, rng=0))
DENSE = torch.from_numpy(A.toarray())
REDUCTIONS = ["sum", "mean", "amax", "amin"]
CALLS = {
    "@": lambda a, b: a @ b,
    "a vector": lambda a, b: torch.matmul(a, b[:, 0]),
    "a stack": lambda a, b: torch.matmul(a, torch.stack([b, -b])),
    "on the right": lambda a, b: torch.matmul(b.T, a.T),
    "a tensor's @": lambda a, b: b.T @ a.T,
    "mm": lambda a, b: torch.mm(a, mat2=b),
    "mm on the right": lambda a, b: b.T.mm(a.T),
    "mv": lambda a, b: torch.mv(a, b[:, 1]),
    "sparse.mm": lambda a, b: torch.sparse.mm(a, b),
    "addmm": lambda a, b: torch.addmm(b[0], a, b, beta=2, alpha=-3),
    "addmm past a NaN": lambda a, b: torch.addmm(torch.tensor(torch.nan), a, b, beta=0),
    "linear": lambda a, b: F.linear(b.T[None], a, torch.ones(30)),
    "transposed": lambda a, b: a.T @ (a @ b),
}


def with_gradients(function, *leaves):
    leaves = [each.detach().clone().requires_grad_() for each in leaves]
    y = function(*leaves)
    weights = torch.arange(y.numel()).view(y.shape) % 5 - 2
    return y, *torch.autograd.grad((y * weights).sum(), leaves)


def dense_with(values):
    return torch.zeros(A.shape).index_put(tuple(map(torch.from_numpy, A.tocoo().coords)), values)


@pytest.fixture(params=["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def run(request):
    """What compiles a function, with no graph break, or leaves it."""
    if request.param == "eager":
        return lambda function: function
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, backend=request.param)


@pytest.mark.parametrize("name", CALLS)
def test_each_function_gives_the_dense_result_and_gradients(name, run):
    call, packed, b = CALLS[name], sk.prepare(A), small_integers((20, 6))
    found = with_gradients(run(lambda b: call(packed, b)), b)
    assert_close(found, with_gradients(lambda b: call(DENSE, b), b), rtol=0, atol=0)
    values = small_integers((A.nnz,))
    found = with_gradients(run(lambda v, b: call(packed.with_values(v), b)), values, b)
    assert_close(found, with_gradients(lambda v, b: call(dense_with(v), b), values, b))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_reductions_count_stored_zeros_and_break_ties_as_torch_does(
    reduce, has_kernels, is_transposed, run, monkeypatch
):
    a = A.copy()
    a.data[::3] = 0
    packed, b = sk.prepare(a), small_integers((a.shape[not is_transposed], 19))
    if not has_kernels:
        monkeypatch.setattr(compute, "is_for_kernels", lambda *_: False)
    own = a.T.tocsr() if is_transposed else a
    tensor = as_torch(own).to_sparse_csr()
    tensor = torch.sparse_csr_tensor(
        tensor.crow_indices().long(), tensor.col_indices().long(), tensor.values(), own.shape
    )
    y, of_a, of_b = with_gradients(lambda a, b: torch.sparse.mm(a, b, reduce), tensor, b)
    of_a = scipy.sparse.csr_array((of_a.values(), own.indices, own.indptr), own.shape)
    of_values = torch.from_numpy((of_a.T.tocsr() if is_transposed else of_a).data)

    def product(matrix, b):
        return torch.sparse.mm(matrix.T if is_transposed else matrix, b, reduce)

    assert_close(with_gradients(run(lambda b: product(packed, b)), b), (y, of_b))
    revalued = run(lambda values, b: product(packed.with_values(values), b))
    assert_close(with_gradients(revalued, torch.from_numpy(a.data), b), (y, of_values, of_b))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_maximum_on_any_spread_of_entries_with_a_nan(name):
    a = EXAMPLES[name]()
    b = small_integers((a.shape[1], 21))
    b[:1, 3] = torch.nan
    with threads(3):
        found = torch.sparse.mm(sk.prepare(a), b, "amax")
    assert_close(found, torch.sparse.mm(as_torch(a), b, "amax"), equal_nan=True)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_second_derivatives_of_reductions(reduce):
    packed = sk.prepare(A.astype(np.float64))
    leaves = [torch.randn(shape).double().requires_grad_() for shape in [(A.nnz,), (20, 2)]]
    assert torch.autograd.gradgradcheck(
        lambda values, b: torch.sparse.mm(packed.with_values(values), b, reduce), leaves
    )


@pytest.mark.slow
def test_one_inductor_graph_serves_every_matrix_and_width_and_keeps_none_alive():
    torch.compiler.reset()
    function = torch.compile(lambda a, b: torch.mm(a, b).relu(), fullgraph=True, dynamic=True)
    function(sk.prepare(A), torch.ones(20, 3, requires_grad=True))
    packed, b = sk.prepare(-A), small_integers((20, 5)).requires_grad_()
    planned = weakref.ref(planned_of(packed))
    with torch.compiler.set_stance("fail_on_recompile"):
        y = function(packed, b)
    del packed
    y.sum().backward()
    assert torch.equal(y, (-DENSE @ b).relu())
    assert torch.equal(b.grad, -DENSE.T @ (y > 0).float())
    gc.collect()
    assert planned() is None


@pytest.mark.slow
@pytest.mark.parametrize("is_mended", [True, False])
def test_a_compiled_product_of_square_matrices_keeps_their_order(is_mended, monkeypatch):
    torch.compiler.reset()
    if not is_mended:
        monkeypatch.setattr(overrides, "keeps_operand_order", False)
        monkeypatch.delitem(
            torch._dynamo.variables.builtin.BUILTIN_TO_TENSOR_RFN_MAP, operator.matmul
        )
    packed, b = sk.prepare(A[:20]), small_integers((20, 20))
    found = torch.compile(lambda b: (packed @ b, b @ packed), backend="eager")(b)
    assert_close(found, (DENSE[:20] @ b, b @ DENSE[:20]))


def test_autocast_rounds_only_the_result(run):
    packed, b = sk.prepare(A), small_integers((20, 4))
    with torch.autocast("cpu"):
        y = run(lambda b: torch.addmm(b[0], packed, b))(b)
    assert torch.equal(y, torch.addmm(b[0], DENSE, b).bfloat16())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: torch.mm(a, torch.ones(20)), "takes a matrix and a matrix"),
        (lambda a: torch.sparse.mm(a, torch.ones(3, 3), "amax"), "b must have 20 rows"),
        (lambda a: torch.sparse.mm(a, torch.ones(20, 3), "prod"), "give 'sum', 'mean'"),
        (lambda a: torch.sparse.mm(a, torch.ones(20, 3).double(), "mean"), "b is float64"),
        (lambda a: torch.sparse.mm(torch.ones(3, 30), a, "mean"), "times a dense tensor"),
        (lambda a: torch.addmm(torch.ones(7), a, torch.ones(20, 3)), r"has shape \(7,\)"),
        (lambda a: torch.mm(a, torch.ones(20, 3), out=torch.ones(30, 3)), "has no `out`"),
        (lambda a: a.to(torch.int32), "make it float32"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(sk.SparsekitError, match=message):
        call(sk.prepare(A))


def test_to_changes_the_dtype_and_keeps_the_options_and_the_entries():
    a = A.astype(np.float64)
    a.data[:2] = 0, 1e-30
    packed = sk.prepare(a, backend="numba_csr")
    assert packed.to("cpu") is packed.to(torch.float64) is packed
    half = packed.to(torch.zeros(1).half())
    assert half.dtype is torch.float16 and half.plan(1).backend == "numba_csr"
    assert torch.equal(half.with_values(A.data).to_dense(), DENSE)
    values = torch.tensor(A.data, requires_grad=True)
    (packed.with_values(values).T.to(torch.float64) @ torch.ones(30).double()).sum().backward()
    assert torch.equal(values.grad, torch.ones(A.nnz))
    rounded = sk.prepare(torch.randn(16, 24), quantize="int8").to(torch.bfloat16)
    assert "bfloat16" in repr(rounded) and "as int8" in repr(rounded)


def untidy():
    """Unsorted columns, a repeated one, a stored zero, and two entries that cancel."""
    arrays = [1.0, 2, 3, 0, 4, -4, 5], [2, 0, 2, 1, 3, 3, 0], [0, 3, 4, 4, 7]
    return scipy.sparse.csr_array(tuple(map(np.array, arrays)), (4, 5))


COPIES = {
    "itself": lambda packed: packed,
    "pickled": lambda packed: pickle.loads(pickle.dumps(packed)),
    "prepared again": lambda packed: sk.prepare(packed, rows=3),
    "cast": lambda packed: packed.to(torch.float32),
    "twice transposed": lambda packed: packed.T.T,
    "revalued": lambda packed: copy.deepcopy(packed.with_values(np.zeros(7))),
    "revalued and pickled": lambda packed: pickle.loads(
        pickle.dumps(packed.with_values(np.ones(7)))
    ),
    "revalued and prepared": lambda packed: sk.prepare(packed.with_values(np.zeros(7))),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_csr_matrixs_own_values_always_fit(name):
    a = untidy()
    packed = COPIES[name](sk.prepare(a))
    assert np.array_equal(packed.with_values(a.data).to_dense(), untidy().toarray())
    values = torch.zeros(7, dtype=torch.float64, requires_grad=True)
    (packed.with_values(values) @ torch.arange(5.0).double()).sum().backward()
    assert np.array_equal(values.grad, a.indices)


def test_a_value_for_each_non_zero_fits_too():
    packed = sk.prepare(untidy())
    found = packed.with_values(torch.ones(packed.structure.nnz)).to_dense()
    assert np.array_equal(found, untidy().toarray() != 0)


@pytest.mark.parametrize("size", [50, 128, 200])
@pytest.mark.parametrize("form", ["csc", "bsr", "transposed"])
def test_a_stencils_values_in_another_order_are_refused(form, size):
    a = scipy.sparse.diags_array([-1.0, 2, -3], offsets=[-1, 0, 1], shape=(size, size)).tocsr()
    if form == "bsr":
        a = scipy.sparse.kron(a, [[1.0, 2], [3, 4]], "bsr")
    a = a.tocsc() if form == "csc" else a
    packed, a = (sk.prepare(a).T, a.T) if form == "transposed" else (sk.prepare(a), a)
    with pytest.raises(sk.SparsekitError, match="order in which the matrix stored them"):
        packed.with_values(a.data.ravel())
    by_rows = a.tocsr().sorted_indices().data
    assert np.array_equal(packed.with_values(by_rows).to_dense(), a.toarray())


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_given_in_inference_mode_serve_for_training(reduce):
    packed, b = sk.prepare(A), torch.randn(A.shape[1], 3, dtype=DENSE.dtype, requires_grad=True)
    with torch.inference_mode():
        revalued = packed.with_values(A.tocsr().data)
    products = (torch.sparse.mm(each, b, reduce).sum() for each in (packed, revalued))
    assert_close(*(torch.autograd.grad(each, b) for each in products))


def test_values_in_another_formats_own_order_are_refused():
    a = A.tocsc()
    with pytest.raises(sk.SparsekitError, match="order in which the matrix stored them"):
        sk.prepare(a).with_values(a.data.copy())
    assert torch.equal(
        sk.prepare(a).with_values(np.ones(a.nnz, "f4")).to_dense(), (DENSE != 0) * 1.0
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.parametrize("form", ["csr", "coo", "lil", "dia", "torch"])
def test_an_adjacency_matrix_of_integers_suits_any_floats(dtype, form):
    a = abs(A).astype(dtype)
    packed = sk.prepare(as_torch(a) if form == "torch" else a.asformat(form))
    packed, dense = pickle.loads(pickle.dumps(packed)), torch.from_numpy(a.toarray())
    for kind in (torch.float32, torch.float64, torch.bfloat16):
        b = small_integers((20, 3)).to(kind)
        assert torch.equal(packed @ b, dense.to(kind) @ b)
        assert torch.equal(b.T @ packed.T, b.T @ dense.T.to(kind))
    assert (packed @ np.ones(20)).dtype == np.float64
    assert torch.equal(packed.with_values(a.data).to_dense(), dense.float())


def test_large_and_repeated_integers_are_exact():
    for values, expected in [(np.int8([100, 100]), 200), (np.int64([2**24, 1]), 2**24 + 1)]:
        a = scipy.sparse.coo_array((values, ([0, 0], [0, 0])), (1, 1))
        assert sk.prepare(a) @ np.ones(1) == expected


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_scipys_solvers_take_it_directly(dtype):
    a = scipy.sparse.diags_array([-1.0, 4, -1], offsets=[-1, 0, 1], shape=(60, 60)).astype(dtype)
    packed, dense, b = sk.prepare(a), a.toarray(), np.arange(60.0)
    exact, spectrum = np.linalg.solve(dense, b), np.linalg.eigvalsh(dense)
    for name in ["cg", "bicg", "bicgstab", "gmres", "lgmres", "minres", "qmr", "tfqmr", "gcrotmk"]:
        np.testing.assert_allclose(getattr(solvers, name)(packed, b, rtol=1e-12)[0], exact, 1e-8)
    for solve in (solvers.lsqr, solvers.lsmr):
        np.testing.assert_allclose(solve(packed, b, atol=1e-13, btol=1e-13)[0], exact, 1e-8)
    np.testing.assert_allclose(solvers.cg(a, b, M=packed, rtol=1e-12)[0], exact, 1e-8)
    start = np.random.default_rng(0).random((60, 1))
    for found in [
        solvers.eigsh(packed, 1)[0],
        solvers.eigs(packed, 1)[0],
        solvers.svds(packed, 1)[1],
        solvers.lobpcg(packed, start, maxiter=500, tol=1e-6)[0],
    ]:
        np.testing.assert_allclose(found, spectrum[-1:], 1e-6)
    assert isinstance(packed.dtype, torch.dtype)
