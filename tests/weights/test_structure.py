import json
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.weights.synthetic import pruned

from ..helpers import DTYPES


def quietly(convert):
    def run(tensor):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return convert(tensor)

    return run


FORMS = {
    "strided": [
        lambda t: t,
        lambda t: t.T.contiguous().T,
        lambda t: t.bfloat16(),
        lambda t: t != 0,
        lambda t: t.numpy(),
        lambda t: t.numpy()[::-1].copy()[::-1],
        lambda t: t.numpy().astype(">f8"),
        lambda t: torch.nn.Parameter(t),
    ],
    "coo": [
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse(1),
        lambda t: scipy.sparse.coo_array(t.numpy()),
    ],
    "csr": [
        quietly(lambda t: t.half().to_sparse_csr()),
        lambda t: scipy.sparse.csr_matrix(t.numpy()),
    ],
    "csc": [
        quietly(lambda t: t.bfloat16().to_sparse_csc()),
        lambda t: scipy.sparse.csc_array(t.numpy()),
    ],
    "bsr": [
        quietly(lambda t: t.to_sparse_bsr((len(t), 1))),
        lambda t: scipy.sparse.bsr_array(t.numpy(), blocksize=(1, t.shape[1])),
    ],
    "bsc": [quietly(lambda t: t.to_sparse_bsc((len(t), 1)))],
    "lil": [lambda t: scipy.sparse.lil_array(t.numpy())],
    "dok": [lambda t: scipy.sparse.dok_array(t.numpy())],
}


def largest_block(mask):
    def tiles_it(h, w):
        blocks = mask.reshape(len(mask) // h, h, -1, w)
        return (blocks.all((1, 3)) == blocks.any((1, 3))).all()

    heights, widths = ([d for d in range(1, n + 1) if n % d == 0] for n in mask.shape)
    best = max(((h, w) for h in heights for w in widths if tiles_it(h, w)), key=np.prod)
    return None if best in ((1, 1), mask.shape) else best


@given(
    st.integers(1, 7),
    st.integers(1, 12),
    st.integers(1, 4),
    st.integers(1, 4),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_every_form_gives_the_facts_that_brute_force_does(
    down, across, height, width, density, seed
):
    mask = (
        (np.random.default_rng(seed).random((down, across)) < density)
        .repeat(height, 0)
        .repeat(width, 1)
    )
    counts = mask.sum(1)
    for layout, forms in FORMS.items():
        for form in forms:
            assert sk.analyze(form(torch.from_numpy(mask * np.float32(-1.5)))) == sk.Structure(
                shape=mask.shape,
                nnz=mask.sum(),
                layout=layout,
                is_2_4=mask.shape[1] % 4 == 0 and mask.reshape(-1, 4).sum(1).max() <= 2,
                block_shape=largest_block(mask),
                empty_rows=(counts == 0).sum(),
                empty_columns=(~mask.any(0)).sum(),
                row_imbalance=pytest.approx(counts.max() / counts.mean() if mask.any() else 1),
            )


def with_zeros(count):
    weight = torch.ones(100, 100)
    weight.view(-1)[torch.randperm(10_000)[:count]] = 0
    return weight


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: with_zeros(0), "dense"),
        (lambda: with_zeros(99), "dense"),
        (lambda: with_zeros(100), "unstructured"),
        (lambda: with_zeros(10_000), "unstructured"),
        (lambda: torch.ones(0, 5), "dense"),
        (lambda: pruned((64, 64), 0.5, "block"), "block"),
        (lambda: pruned((64, 64), 0.5, "2:4"), "2:4"),
        (lambda: torch.eye(4), "2:4"),
        (lambda: torch.eye(8), "unstructured"),
    ],
)
def test_pattern(make, pattern):
    structure = sk.analyze(make())
    assert structure.pattern == pattern
    assert json.loads(json.dumps(structure.to_dict()))["pattern"] == pattern


@pytest.mark.parametrize("form", [lambda t: t, lambda t: t.to_sparse()])
def test_one_crowded_group_anywhere_spoils_2_4(form):
    weight = pruned((700, 404), 0.5, "2:4")
    assert sk.analyze(form(weight)).is_2_4
    weight[-1, -4:] = torch.tensor([1.0, 0, 1, 1])
    assert not sk.analyze(form(weight)).is_2_4


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_true_zeros_are_zeros(dtype):
    tiny = torch.finfo(dtype).smallest_normal / 2
    assert sk.analyze(torch.tensor([[0.0, -0.0, float("nan"), tiny]], dtype=dtype)).nnz == 2


def test_duplicate_unsorted_and_zero_entries_mean_what_they_do_in_scipy():
    values, columns = np.float32([1, 2, 0, 5, -5, 4, 7]), np.array([3, 0, 1, 2, 2, 3, 1])
    csr = scipy.sparse.csr_array((values.copy(), columns.copy(), [0, 6, 7]), (2, 4))
    coo = torch.sparse_coo_tensor(
        [[0] * 6 + [1], columns.tolist()], values, (2, 4), check_invariants=True
    )
    for weight in (csr, coo):
        assert sk.analyze(weight).nnz == 3
        assert sk.prepare(weight, backend="numba").to_dense().tolist() == [
            [2, 0, 0, 5],
            [0, 7, 0, 0],
        ]
    assert (csr.data.tolist(), csr.indices.tolist()) == (values.tolist(), columns.tolist())


def test_sparse_input_is_not_made_dense():
    weight = scipy.sparse.coo_array(([1.0, 2.0], ([0, 999], [5, 10**12 - 1])), (1000, 10**12))
    tracemalloc.start()
    structure = sk.analyze(weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (structure.nnz, structure.empty_columns) == (2, 10**12 - 2)
    assert peak < 1e6
