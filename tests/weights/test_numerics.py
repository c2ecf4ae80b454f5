import pytest
import torch
import torch.nn.functional as F

from sparsekit.weights.numerics import Reference

from ..helpers import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_check_accepts_dense_and_rejects_a_lost_term(dtype):
    x, weight = (torch.rand(3, 16) + 1).to(dtype), (torch.rand(5, 16) + 1).to(dtype)
    reference, y = Reference(x, weight, None), F.linear(x, weight)
    assert reference.accepts(y)
    assert not reference.accepts(F.linear(x[:, 1:], weight[:, 1:]))
    assert not reference.accepts(y * float("nan"))
    assert not reference.accepts(y[:1])
