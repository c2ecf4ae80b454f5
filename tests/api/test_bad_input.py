import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn

import sparsekit as sk

from ..helpers import pruned_linear


@pytest.mark.parametrize("backend", ["dense", "dense_packed", "torch_csr", "numba"])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(3, 23), r"\(3, 23\).*must be 24"),
        (torch.ones(0, 25), r"\(0, 25\).*must be 24"),
        (torch.tensor(1.0), r"\(\).*must be 24"),
        (torch.ones(3, 24, dtype=torch.float64), r"float64.*\.to\(torch.float32\)"),
        (torch.ones(3, 24, dtype=torch.int32), r"int32.*\.to\(torch.float32\)"),
        (np.ones((3, 24), np.float32), "ndarray.*tensor"),
        (None, "NoneType.*tensor"),
    ],
)
@pytest.mark.slow
def test_a_wrong_x_raises_what_nn_linear_does(backend, x, message):
    linear = pruned_linear()
    layer = sk.SparseLinear.from_linear(linear, backend=backend)
    with pytest.raises((RuntimeError, TypeError)) as stock:
        linear(x)
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            layer(torch.ones(3, 24))  # a good call first must not open a way round the checks
            with pytest.raises(stock.type, match=message) as ours:
                layer(x)
        assert isinstance(ours.value, sk.SparsekitError)


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        (torch.ones(2, 4, device="meta"), None, r"x is on meta.*\.to\('cpu'\)"),
        (torch.ones(2, 4), torch.ones(4, device="meta"), "bias is on meta"),
        (torch.ones(2, 4), torch.ones(3), r"\(3,\).*\(4,\)"),
        (torch.ones(2, 4), torch.ones(3, 4), r"\(3, 4\).*\(4,\)"),
        (torch.ones(2, 4), torch.ones(4).half(), "bias is float16"),
    ],
)
def test_a_wrong_device_or_bias(x, bias, message):
    packed = sk.prepare(torch.eye(4), backend="numba")
    sk.linear(torch.ones(2, 4), packed, None if bias is None else torch.ones(4))
    with pytest.raises(RuntimeError, match=message):
        sk.linear(x, packed, bias)


def damaged(kind, **changes):
    weight = kind(np.eye(4, dtype=np.float32))
    for name, value in changes.items():
        setattr(weight, name, np.array(value))
    return weight


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: damaged(scipy.sparse.csr_array, indices=[0, 1, 2, 4]),
            "column index 4, outside 0 to 3",
        ),
        (lambda: damaged(scipy.sparse.csr_array, indices=[0, -1, 2, 3]), "column index -1"),
        (
            lambda: damaged(scipy.sparse.csc_array, indices=[0, 1, 2, 1 << 30]),
            "row index 1073741824",
        ),
        (lambda: damaged(scipy.sparse.bsr_array, indices=[0, 1, 2, 9]), "block column index 9"),
        (lambda: damaged(scipy.sparse.coo_array, col=[0, 1, 2, 7]), "column index 7"),
        (lambda: damaged(scipy.sparse.coo_array, data=[1.0]), "1 values"),
        (lambda: damaged(scipy.sparse.csr_array, indptr=[0, 3, 2, 3, 4]), "never fall"),
        (lambda: damaged(scipy.sparse.csr_array, indptr=[0, 1, 2, 3, 900]), "within its 4 entries"),
        (lambda: damaged(scipy.sparse.csr_array, indptr=[0, 4]), "needs 5"),
        (
            lambda: torch.sparse_csr_tensor(
                [0, 1], [1 << 40], [1.0], (1, 4), check_invariants=False
            ),
            "column index",
        ),
        (
            lambda: torch.sparse_coo_tensor([[5], [0]], [1.0], (4, 4), check_invariants=False),
            "row index 5",
        ),
    ],
)
@pytest.mark.slow
def test_bad_indices_never_reach_a_kernel(make, message):
    uses = [
        sk.analyze,
        sk.prepare,
        sk.explain,
        lambda w: sk.linear(torch.ones(4), w),
        lambda w: sk.matmul(w, np.ones(4, np.float32)),
    ]
    for use in uses:
        with pytest.raises(ValueError, match=message):
            use(make())


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        ([[1.0]], TypeError, "list"),
        (torch.ones(3), RuntimeError, "1 dimensions"),
        (np.ones((2, 2, 2)), RuntimeError, "3 dimensions"),
        (torch.ones(2, 2, dtype=torch.int64), TypeError, "int64.*float32"),
        (torch.ones(2, 2, dtype=torch.bool), RuntimeError, "bool.*float32"),
        (np.ones((2, 2), complex), TypeError, "complex128"),
        (np.array([["a"]]), TypeError, "astype"),
        (np.ma.ones((2, 2)), TypeError, "filled"),
        (torch.ones(2, 2, device="meta"), ValueError, "meta"),
    ],
)
def test_a_weight_that_cannot_be_used(weight, error, message):
    with pytest.raises(error, match=message):
        sk.prepare(weight)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rows": 0}, ValueError, "rows holds 0"),
        ({"rows": []}, ValueError, "rows is empty"),
        ({"rows": 2.5}, TypeError, "2.5"),
        ({"rows": "16"}, TypeError, "integers"),
        ({"backend": "mkl"}, ValueError, "'mkl'.*dense_packed"),
        ({"memory_budget": 0}, ValueError, "memory_budget is 0"),
        ({"memory_budget": float("nan")}, ValueError, "memory_budget is nan"),
        ({"memory_budget": "1"}, TypeError, "memory_budget"),
        ({"working_set": -1}, ValueError, "working_set is -1"),
        ({"measure": "yes"}, TypeError, "measure"),
        ({"row": 1}, TypeError, "row"),
    ],
)
def test_options_are_checked_everywhere(options, error, message):
    for use in [
        lambda: sk.prepare(torch.eye(2), **options),
        lambda: sk.explain(torch.eye(2), **options),
        lambda: sk.SparseLinear(2, 2, **options),
        lambda: sk.SparseLinear.from_linear(nn.Linear(2, 2), **options),
    ]:
        with pytest.raises(error, match=message):
            use()
