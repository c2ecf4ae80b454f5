"""Repeated calls with arrays and raw CSR tensors take shorter routes, with the same results."""

import numpy as np
import pytest
import torch

import sparsekit as sk

from .examples import EXAMPLES, as_torch, integers


def forms_of(array):
    read_only = array.copy()
    read_only.flags.writeable = False
    return array, array, read_only, np.asfortranarray(array), array[::-1], array.astype(np.float64)


@pytest.mark.parametrize("is_dense", [False, True])
def test_arrays_on_either_side(is_dense):
    a = EXAMPLES["every length"]()
    packed = sk.prepare(a.toarray() if is_dense else a)
    for b in (*forms_of(integers(90, 3)), *forms_of(integers(90))):
        for found, expected in [(packed @ b, a @ b), (b.T @ packed.T, b.T @ a.T)]:
            assert type(found) is np.ndarray and found.dtype == expected.dtype
            assert np.array_equal(found, expected)
    stack = integers(2, 5, 90)
    assert np.array_equal(stack @ packed.T, stack @ a.toarray().T)
    with torch.autocast("cpu"):
        assert np.array_equal(packed @ integers(90), a @ integers(90))
    with pytest.raises(ValueError, match="90"):
        packed @ integers(91)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_raw_tensor(name):
    a = EXAMPLES[name]()
    for b in (integers(a.shape[1]), integers(a.shape[1], 5), integers(5, a.shape[1]).T):
        assert np.array_equal(sk.matmul(as_torch(a), torch.from_numpy(b)), a @ b)


@pytest.mark.parametrize("index", [-1, 90])
def test_a_raw_tensors_indices_are_checked(index):
    a = as_torch(EXAMPLES["every length"]())
    a.col_indices()[40] = index
    with pytest.raises(ValueError, match="sparse"):
        sk.matmul(a, torch.ones(90, 4))
