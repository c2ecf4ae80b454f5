import math

import pytest
import torch
import torch.nn.functional as F

from sparsekit.errors import KernelError, SparsekitWarning
from sparsekit.ops import attention

from ..helpers import threads
from ..kernels.targets import pose_as
from .test_kernels import TARGETS

HIDINGS = [None, "causal", "padding", "triangle", "random"]


@pytest.fixture(autouse=True)
def unbound():
    yield
    attention._bound.cache_clear()


def operands_for(shape, shared, keys, dtype=torch.float32, hiding=None):
    """q is a transposed view, as a model's is."""
    batch, heads, queries, width = shape
    q = torch.randn(batch, queries, heads, width).to(dtype).transpose(1, 2)
    k, v = torch.randn(2, batch, shared, keys, width).to(dtype)
    masks = {
        "padding": torch.arange(keys) <= torch.randint(keys, (batch, 1, 1, 1)),
        "triangle": torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries),
        "random": torch.rand(batch, heads, queries, keys) < 0.2,
    }
    return q, k, v, masks.get(hiding), hiding == "causal"


def assert_attends(q, k, v, mask, is_causal, scale=0.3, make=None):
    shape = q.transpose(1, 2).shape
    y = make(shape, q.dtype) if make else torch.full(shape, math.nan, dtype=q.dtype)
    attention.attend(q, k, v, mask, scale, is_causal, y)
    settings = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **settings)
    tolerance = {"rtol": torch.finfo(q.dtype).eps, "atol": 2e-5 * max(scale, 1)}
    torch.testing.assert_close(y.double(), exact.transpose(1, 2), equal_nan=True, **tolerance)


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 77), (3, 40), (5, 3), (61, 130)])
def test_it_matches_float64(queries, keys, hiding):
    with threads(3):
        assert_attends(*operands_for((2, 6, queries, 32), 2, keys, hiding=hiding))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 80), (torch.bfloat16, 16), (torch.float16, 272)], ids=str
)
@pytest.mark.parametrize("target", TARGETS)
def test_every_mask_on_every_target(target, dtype, width, monkeypatch):
    pose_as(TARGETS[target], monkeypatch)
    for hiding in HIDINGS:
        for queries in (2, 7, 20, 40, 101):
            assert_attends(*operands_for((2, 2, queries, width), 1, 70, dtype, hiding), width**-0.5)


@pytest.mark.parametrize("queries", [1, 30])
def test_extreme_scores(queries):
    q, k, v, _, _ = operands_for((1, 2, queries, 32), 2, 100)
    assert_attends(q, k, v, None, False, scale=30.0)
    k[0, 0, 50, 3], v[0, 1, 7, 5] = math.nan, math.inf
    assert_attends(q, k, v, None, False)


@pytest.mark.parametrize("queries", [1, 30])
def test_a_query_that_sees_nothing_gives_zeros(queries):
    q, k, v, mask, _ = operands_for((2, 2, queries, 32), 1, 50, hiding="random")
    mask[0], mask[1, :, 0] = False, False
    assert_attends(q, k, v, mask, False)


def test_torch_takes_strided_widths_and_kernels_that_fail(monkeypatch):
    q, k, v, mask, _ = operands_for((1, 2, 9, 32), 1, 20, hiding="padding")
    assert_attends(q, k.mT.contiguous().mT, v, mask, False)

    def fail(*_):
        raise KernelError("a kernel could not be compiled")

    monkeypatch.setattr(attention.compiler, "load", fail)
    with pytest.warns(SparsekitWarning, match="could not be compiled"):
        assert_attends(q, k, v, mask, False)


def test_what_the_kernels_lack_is_refused():
    q, k, v, mask, _ = operands_for((2, 4, 9, 32), 2, 20, hiding="random")
    assert attention.takes(q, k, v, mask)
    for operands in [
        (q.double(), k.double(), v.double(), None),
        (q, k.half(), v.half(), None),
        (q[..., :24], k[..., :24], v[..., :24], None),
        (q, k, v[..., :16], None),
        (q[:, :3], k, v, None),
        (q[:1], k, v, None),
        (q[:, :, :0], k, v, None),
        (q, k, v, mask.float()),
        (q, k, v, mask[..., :1]),
        (q, k, v, mask[:, :2]),
        (q, k, v, mask[0]),
    ]:
        assert not attention.takes(*operands)
