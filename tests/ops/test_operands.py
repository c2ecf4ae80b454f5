"""`@` with a prepared or a raw sparse matrix, and every kind of other operand."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import sparsekit as sk
from sparsekit.backends.source import runtime
from sparsekit.weights import synthetic

from ..helpers import threads
from .examples import EXAMPLES, as_torch, integers, with_integers

A = with_integers(scipy.sparse.random_array((30, 20), density=0.2, rng=0))
DENSE = A.toarray()
FORMS = {
    "prepared": lambda: sk.prepare(A),
    "prepared from dense": lambda: sk.prepare(DENSE, backend="numba"),
    "revalued": lambda: sk.prepare(A).with_values(A.data),
    "twice transposed": lambda: sk.prepare(A.T).T,
    **{name: lambda name=name: A.asformat(name) for name in ["csr", "csc", "coo", "bsr", "lil"]},
    "csr_matrix": lambda: scipy.sparse.csr_matrix(A),
    **{
        str(layout): lambda layout=layout: as_torch(A, layout)
        for layout in [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo]
    },
}


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("form", FORMS)
def test_dense_operands_on_either_side(form, kind):
    a = FORMS[form]()
    rights = [integers(20), integers(20, 1), integers(20, 0), integers(9, 20).T, integers(2, 20, 3)]
    for b in [*rights, integers(40, 6)[::2, ::2]]:
        y = sk.matmul(a, kind(b))
        assert type(y) is type(kind(b))
        assert np.array_equal(y, DENSE @ b)
    for b in [integers(30), integers(4, 30), integers(30, 4).T]:
        assert np.array_equal(sk.matmul(kind(b), a), b @ DENSE)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_operators(kind):
    packed, right, left = sk.prepare(A), integers(20, 3), integers(2, 4, 30)
    assert np.array_equal(packed @ kind(right), DENSE @ right)
    assert np.array_equal(kind(left) @ packed, left @ DENSE)
    assert np.array_equal(packed.T @ kind(left[0].T), DENSE.T @ left[0].T)


@pytest.mark.parametrize("form", ["prepared", "revalued", "csr", "csc"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float64", "complex64"])
def test_arrays_are_promoted_as_scipy_would(form, dtype):
    b = integers(20, 3, dtype=dtype)
    y = sk.matmul(FORMS[form](), b)
    assert y.dtype == np.result_type(np.float32, dtype)
    assert np.array_equal(y, DENSE @ b)


def test_what_has_no_kernel_is_handed_on():
    whole, packed = A.astype(np.int64) * 2**60, sk.prepare(A)
    assert np.array_equal(sk.matmul(whole, np.ones(20, int)), whole @ np.ones(20, int))
    assert np.array_equal(packed @ ([1] * 20), DENSE.sum(1))
    assert np.array_equal((packed @ A.T).toarray(), DENSE @ DENSE.T)
    assert np.array_equal((A.T @ packed).toarray(), DENSE.T @ DENSE)
    square = packed @ packed.T
    assert square.is_sparse
    assert np.array_equal(square.to_dense(), DENSE @ DENSE.T)


@pytest.mark.parametrize("form", FORMS)
def test_shapes_that_do_not_fit(form):
    for b in (np.ones(21, np.float32), torch.ones(21, 2)):
        with pytest.raises(sk.SparsekitError, match="b must have 20 rows") as caught:
            sk.matmul(FORMS[form](), b)
        assert isinstance(caught.value, ValueError)
        assert isinstance(caught.value, RuntimeError)


def test_a_raw_matrix_may_be_unsorted_and_hold_duplicates_and_spare_room():
    a = scipy.sparse.csr_array((2, 3), dtype=np.float32)
    a.data, a.indices = np.float32([1, 2, 3, 4, 9]), np.int32([2, 0, 2, 1, 77])
    a.indptr = np.int32([0, 3, 4])
    assert sk.matmul(a, np.float32([1, 10, 100])).tolist() == [402, 40]
    assert sk.matmul(a, torch.tensor([1.0, 10, 100])).tolist() == [402, 40]


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_a_raw_matrix_is_not_copied_and_never_stale(format):
    a, b = synthetic.graph(1000, 200_000, 0.1).asformat(format), np.ones(1000, np.float32)
    before = sk.matmul(a, b)
    a.data *= 2
    tracemalloc.start()
    after, peak = sk.matmul(a, b), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(after, 2 * before)
    assert peak < a.data.nbytes / 10


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_a_raw_matrix_is_checked_wherever_it_is_damaged(index_type, format, kind):
    sound, largest = EXAMPLES["graph"]().asformat(format), np.iinfo(index_type).max
    damage = [("indices", value) for value in (-1, 3000, largest, -largest - 1)]
    damage += [("indptr", value) for value in (-1, largest, sound.nnz + 1)]
    for name, value in damage:
        for place in (0, 1, 17, len(getattr(sound, name)) // 2, -2, -1):
            a = sound.copy()
            a.indptr, a.indices = a.indptr.astype(index_type), a.indices.astype(index_type)
            getattr(a, name)[place] = value
            for columns in (1, 20):
                with pytest.raises(ValueError, match="Rebuild the sparse matrix"):
                    sk.matmul(a, kind(integers(3000, columns)))


def test_a_torch_matrix_with_spare_entries_is_not_handed_to_torch():
    arrays = torch.tensor([0, 1, 1]), torch.zeros(2000, dtype=torch.int64), torch.ones(2000)
    as_torch(A)  # which uses up torch's notice
    a = torch.sparse_csr_tensor(*arrays, (2, 2), check_invariants=False)
    for call in (lambda: sk.linear(a, sk.prepare(A[:2, :2])), lambda: sk.matmul(a, np.ones(2))):
        with pytest.raises(ValueError, match="offsets end at 1"):
            call()


@pytest.mark.parametrize("length", [1, 1000])
def test_lists_of_unequal_lengths(length):
    a = scipy.sparse.lil_array(np.ones((4, 5)))
    a.data[0] = [1.0] * length
    for call in (lambda: sk.matmul(a, np.ones(5)), lambda: sk.prepare(a)):
        with pytest.raises(ValueError, match="equal lengths"):
            call()


@pytest.mark.parametrize(("value", "total"), [(np.int8(100), 200), (np.True_, 2)])
def test_integer_duplicates_are_summed_as_floats(value, total):
    a = scipy.sparse.coo_array((np.array([value] * 2), ([0, 0], [0, 0])))
    for b in (torch.ones(1), np.ones(1), np.ones((1, 1, 1))):
        y = sk.matmul(a, b)
        assert (y.shape, y.sum()) == (b.shape, total)


def test_unusual_pairs():
    packed, ones, swapped = sk.prepare(A), np.ones(20, np.float32), A.copy()
    swapped.data = swapped.data.astype(">f4")
    half, hybrid = as_torch(A).half(), torch.tensor(DENSE).to_sparse(1)
    for a, b in [(half, ones), (hybrid, np.ones(20)), (swapped, torch.ones(20))]:
        assert np.array_equal(sk.matmul(a, b), DENSE.sum(1))
    assert np.array_equal(packed @ np.full((2, 20, 1), 1j), DENSE @ np.full((2, 20, 1), 1j))
    assert np.array_equal((packed @ as_torch(A.T)).to_dense(), DENSE @ DENSE.T)
    assert sk.matmul(np.ones((2, 3, 5)), torch.ones(5).to_sparse()).shape == (2, 3)
    assert np.array_equal(sk.linear(torch.eye(20).to_mkldnn(), packed).to_dense(), DENSE.T)


def test_a_matrix_too_wide_for_any_sparse_layout_is_refused():
    with pytest.raises(sk.UnsupportedError, match="Split it"):
        sk.prepare(scipy.sparse.csr_array(([1.0], [2**32], [0, 1]), (1, 2**33)))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.slow
def test_first_uses_inside_a_compiled_function():
    packed, values, b = sk.prepare(A), torch.tensor(A.data), torch.ones(30)
    function = torch.compile(
        lambda b: packed.T @ b + b @ packed.with_values(values), backend="eager"
    )
    assert np.array_equal(function(b), 2 * DENSE.sum(0))


def test_the_transpose_is_packed_once_and_counted():
    packed = sk.prepare(EXAMPLES["graph"]())
    alone = packed.nbytes
    assert packed.T.shape == packed.shape[::-1]
    assert packed.nbytes == alone + packed.T.nbytes
    assert packed.T.T.nbytes == packed.nbytes


def test_with_values_takes_a_copy_in_csr_order():
    values = np.arange(1, A.nnz + 1, dtype=np.float32)
    expected = scipy.sparse.csr_array((values.copy(), A.indices, A.indptr), A.shape).toarray()
    revalued = sk.prepare(A.tocsc()).with_values(values)
    values[:] = 0
    for each in (revalued, pickle.loads(pickle.dumps(revalued))):
        assert np.array_equal(each.to_dense(), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(revalued.T)).to_dense(), expected.T)
    assert np.array_equal(revalued.T.with_values(A.T.tocsr().data).to_dense(), DENSE.T)
    assert np.array_equal(sk.prepare(revalued).to_dense(), expected)
    assert "asked for" not in sk.prepare(revalued).plan(1).reason
    assert revalued.structure.nnz == A.nnz


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.ones(3), f"give a vector of {A.nnz}"),
        (torch.ones(A.nnz, dtype=torch.complex64), "make it float32"),
        ([1.0] * A.nnz, "pass a dense vector"),
    ],
)
def test_with_values_refuses(values, message):
    with pytest.raises(sk.SparsekitError, match=message):
        sk.prepare(A).with_values(values)


def test_scipys_solvers_take_the_operator():
    operator, b = sk.prepare(A.astype(np.float64)).as_linear_operator(), integers(30, dtype="f8")
    found = scipy.sparse.linalg.lsqr(operator, b, atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(found, np.linalg.lstsq(DENSE.astype("f8"), b)[0], atol=1e-8)


def test_the_operator_takes_vectors_columns_and_from_scipy_1_18_stacks_of_rows():
    operator = sk.prepare(A).as_linear_operator()
    for product, dense in [(operator._matvec, DENSE), (operator._rmatvec, DENSE.T)]:
        rows = integers(2, dense.shape[1], dense.shape[1])
        for stack in (rows, rows[0], rows[0, :1], rows[0, 0]):
            np.testing.assert_array_equal(product(stack), stack @ dense.T)
        np.testing.assert_array_equal(product(rows[0, :1].T), dense @ rows[0, :1].T)


def test_a_product_with_an_array_leaves_openmp_asleep(monkeypatch):
    """Its threads would go on spinning, on the cores that NumPy's BLAS needs next."""
    helpers, parts = runtime().threads._helpers, []
    run = helpers.run
    monkeypatch.setattr(helpers, "run", lambda *job: parts.append(job[2]) or run(*job))
    with threads(2):
        packed = sk.prepare(synthetic.banded(100_000, 5), backend="numba_csr")
        packed @ np.ones(100_000, np.float32)
    assert parts == [2]


@pytest.mark.slow
def test_scipys_own_tests_pass_through_matmul():
    modules = [f"scipy.sparse.tests.test_{name}" for name in ("base", "arithmetic1d", "coo")]
    options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "-p", "tests.ops.rerouting"]
    cases = "matmul or matvec or matmat or small_multiplication or test_dot"
    command = [sys.executable, "-m", "pytest", *options, "-k", cases, "--pyargs", *modules]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert int(done.stdout.rpartition("rerouted ")[2].split()[0]) > 1000
