"""The sliced layout: each kind of slice, on every target, and when it is chosen."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.kernels.cpu.slices import layout
from sparsekit.weights import spread, synthetic

from ..helpers import threads
from ..kernels.targets import pose_as
from .examples import EXAMPLES, integers
from .test_kernels import TARGETS


def whole(a):
    """With small whole values, whose sums are exact."""
    a = scipy.sparse.csr_array(a, dtype=np.float32)
    a.data = np.random.default_rng(0).integers(1, 5, a.nnz).astype(np.float32)
    return a


def stencil(side):
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    return whole(scipy.sparse.kronsum(line, line))


def mixed():
    """Bands, short rows, long rows and empty ones, over several units."""
    rng, band = np.random.default_rng(0), stencil(70)
    parts = [scipy.sparse.random_array((n, 4900), density=d, rng=rng) for n, d in PARTS]
    return whole(scipy.sparse.vstack([parts[0], band, *parts[1:], band]))


PARTS = [(1003, 0.002), (37, 0.3), (50, 0.0), (2001, 0.001)]
MATRICES = EXAMPLES | {
    "mixed": mixed,
    "stencil": lambda: stencil(45),
    "a wide band": lambda: whole(synthetic.banded(500, 90)),
    "a band that leaves the matrix": lambda: stencil(30)[:, 5:-200],
    "identity": lambda: whole(scipy.sparse.eye_array(32)),
}


def sliced(a):
    packed = sk.prepare(a, backend="numba_slices")
    assert packed.plan(1).backend == "numba_slices"
    return packed


@pytest.mark.parametrize("team", [1, 2, 7])
@pytest.mark.parametrize("name", MATRICES)
def test_any_spread_of_entries(name, team):
    a = MATRICES[name]()
    with threads(team):
        packed = sliced(a)
        for columns in (1, 3):
            b, bias = integers(a.shape[1], columns), torch.ones(a.shape[0])
            assert np.array_equal(packed @ torch.from_numpy(b), a @ b)
            assert np.array_equal(packed @ b[:, 0], a @ b[:, 0])
            assert np.array_equal(sk.linear(torch.from_numpy(b.T), packed, bias).T, a @ b + 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
def test_every_target_keeps_an_inf_to_the_rows_that_refer_to_it(target, dtype, monkeypatch):
    pose_as(TARGETS[target], monkeypatch)
    a = mixed().astype(dtype)
    b = integers(a.shape[1], 1, dtype=a.dtype)[:, 0]
    b[[0, 69, 70, 4899]] = np.inf, np.nan, -np.inf, np.inf  # the first is what padding names
    expected = a @ b
    assert 0 < np.isfinite(expected).mean() < 1
    np.testing.assert_array_equal(sliced(a) @ b, expected)


def test_the_mixed_example_has_each_kind_of_slice_in_several_units():
    (stored,) = planned_of(sliced(mixed())).stored.values()
    assert all(np.count_nonzero(np.diff(kind.cuts)) > 1 for kind in stored.sliced)


def test_copies_transposes_and_new_values_have_the_same_entries():
    a = mixed()
    a.data[::7] = 0  # stored zeros
    packed, b, left = sliced(a), integers(a.shape[1], 2), integers(a.shape[0], 2)
    for twin in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert np.array_equal(twin @ b, a @ b)
    assert np.array_equal(packed.T @ left, a.T @ left)
    assert np.array_equal(packed.with_values(a.data * 2) @ b, 2 * (a @ b))


@pytest.mark.parametrize(
    "make", [lambda: stencil(300), lambda: synthetic.graph(50_000, 300_000, 0.7)]
)
def test_it_is_chosen_for_one_column_and_takes_the_predicted_size(make):
    packed = sk.prepare(make(), rows=1)
    assert packed.plan(1).backend == "numba_slices"
    assert packed.nbytes == pytest.approx(planned_of(packed).selection.nbytes, rel=0.1)
    assert sk.prepare(make(), rows=16).plan(16).backend == "numba_csr"


def test_the_planner_and_the_layout_agree_on_what_a_band_is():
    assert (spread.GROUP, spread.BAND_FILL) == (layout.HEIGHT, layout.BAND_FILL)


def test_a_layers_weight_is_refused():
    with pytest.raises(sk.UnsupportedError, match="arrived as a sparse matrix"):
        sk.prepare(torch.eye(64), backend="numba_slices")


@pytest.mark.parametrize("shape", [(40, 33), (0, 5), (5, 0)])
@pytest.mark.parametrize("backend", [None, "numba_slices"])
def test_a_matrix_with_no_entries_is_pickled(shape, backend):
    packed = sk.prepare(scipy.sparse.csr_array(shape, dtype=np.float32), backend=backend)
    twin = pickle.loads(pickle.dumps(packed))
    assert torch.equal(twin @ torch.ones(shape[1]), torch.zeros(shape[0]))
