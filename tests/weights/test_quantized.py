import math

import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsekit as sk
from sparsekit.weights.formats.quantized import DTYPES, quantized
from sparsekit.weights.matrix import as_matrix, dtype_name

from ..helpers import rounded


def with_steady_columns(shape=(300, 64)):
    """Like GPT-2's output layer: three columns hold nearly the same value in every row."""
    weight = torch.randn(shape) * 0.12
    weight[:, :3] = torch.tensor([-0.2, 0.25, -0.3]) + torch.randn(shape[0], 3) * 0.002
    return weight


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@given(place=st.floats(0, 1), is_steady=st.booleans(), seed=st.integers(0, 1000))
def test_rounding_is_within_half_a_step_and_a_second_changes_nothing(dtype, place, is_steady, seed):
    torch.manual_seed(seed)
    limits = torch.finfo(dtype)
    size = (limits.smallest_normal * limits.eps) ** (1 - place) * limits.max**place
    weight = with_steady_columns() if is_steady else torch.randn(300, 64) * (torch.rand(64) < 0.6)
    weight = (weight.double() * size).clamp(limits.min, limits.max).to(dtype)
    once = quantized(as_matrix(weight), "int8")
    values, steps = once.to_dense(), once.scales.double()[:, None]
    assert ((once.dense_codes * steps - weight).abs() <= steps * 0.5001).all()
    largest = weight.double().abs().amax(1, keepdim=True)
    assert (steps <= (largest / 126.5).clamp(min=2.0**-126)).all()
    assert values.isfinite().all()
    assert not values[weight == 0].any()
    twice = quantized(as_matrix(values), "int8")
    assert torch.equal(twice.to_dense(), values)
    assert torch.equal(twice.dense_codes, once.dense_codes)


def test_an_ordinary_weight_is_scaled_by_its_rows_largest_sizes():
    weight = torch.randn(500, 300) * torch.rand(300) * (torch.rand(300) < 0.9)
    assert torch.equal(quantized(as_matrix(weight), "int8").to_dense(), rounded(weight))


def test_steady_columns_are_spared():
    weight, x = with_steady_columns(), torch.randn(64)
    x[:3] = torch.tensor([120.0, -50.0, 40.0])
    ours, plain = (
        ((each - weight) @ x).norm()
        for each in (quantized(as_matrix(weight), "int8").to_dense(), rounded(weight))
    )
    assert ours < 0.7 * plain


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse])
def test_a_weight_that_is_not_finite_is_refused(poison, form):
    weight = torch.randn(100, 8)
    weight[70, 3] = poison
    with pytest.raises(ValueError, match=r"NaN or Inf.*leave `quantize` out"):
        sk.prepare(form(weight), quantize="int8")


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (torch.eye(4).double(), {}, sk.UnsupportedError, "the weight is float64"),
        (torch.eye(4).int(), {}, TypeError, "the weight is int32"),
        (torch.eye(4), {"backend": "numba_bitmask_gemm"}, sk.UnsupportedError, "no int8 form"),
        (torch.eye(4), {"quantize": "int4"}, ValueError, "'int4'; give 'int8' or None"),
        (torch.eye(4), {"quantize": True}, TypeError, "give 'int8' or None"),
        (
            torch.eye(4),
            {"quantize": None, "backend": "numba_int8_dense"},
            sk.UnsupportedError,
            "only with quantize='int8'",
        ),
        (scipy.sparse.eye_array(500_000, dtype="f"), {}, sk.UnsupportedError, "nearly empty"),
    ],
)
def test_what_cannot_be_quantised_gets_the_reason(weight, options, error, message):
    with pytest.raises(error, match=message):
        sk.prepare(weight, **{"quantize": "int8"} | options)


def test_another_accelerator_is_refused_with_the_reason():
    matrix = as_matrix(torch.eye(4))
    matrix.device = torch.device("mps")
    with pytest.raises(sk.UnsupportedError, match="on CUDA, and the weight is on mps"):
        quantized(matrix, "int8")
