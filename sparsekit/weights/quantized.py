"""Round a weight to int8: symmetric, with a scale for each output row.

Rounding the dequantised values again gives the same codes and scales, in each dtype that is
allowed. So they can stand for the weight wherever it is read, copied or saved.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..errors import InvalidValueError, UnsupportedError
from .formats import INT8, Format
from .matrix import (
    DenseMatrix,
    Matrix,
    SparseMatrix,
    dtype_name,
    format_of,
    operand_dtype,
    raw_bits,
)
from .scales import LARGEST_CODE, in_steps, plain_scales, scales_for, steady_columns

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK = 1 << 18  # weights at a time, so that the temporaries stay in cache
_DEVICE_CHUNK = 1 << 24  # on a GPU, so that they stay small beside a model


class QuantizedMatrix(Matrix):
    """A private copy. Its values are `codes * scales`, rounded to `dtype`."""

    format = INT8

    def __init__(self, codes: DenseMatrix | SparseMatrix, scales: Tensor, like: Matrix) -> None:
        self.codes, self.scales = codes, scales
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device
        self.layout = codes.layout = like.layout
        self.filter = like.filter

    @property
    def row_counts(self) -> np.ndarray:
        return self.codes.row_counts

    @property
    def dense_codes(self) -> Tensor:
        return self.codes.to_dense()

    def to_dense(self) -> Tensor:
        return dequantized(self.dense_codes, self.scales, self.dtype).to(self.device)

    def has_values(self, values: Tensor) -> bool:
        """Whether a tensor of its shape and dtype equals its dequantised values."""
        codes = self.dense_codes
        return all(
            torch.equal(values[rows], (codes[rows] * self.scales[rows, None]).to(self.dtype))
            for rows in _bands(codes)
        )

    def has_codes_of(self, other: "QuantizedMatrix") -> bool:
        is_scaled_alike = torch.equal(self.scales, other.scales)
        return is_scaled_alike and torch.equal(self.dense_codes, other.dense_codes)


def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    """Why a weight cannot be quantised, whatever its values, or None if it can."""
    if device.type not in ("cpu", "cuda"):
        return f"its kernels run on the CPU and on CUDA, and the weight is on {device}"
    if dtype not in DTYPES:
        return f"it takes float32, bfloat16 or float16, and the weight is {dtype_name(dtype)}"
    return None


def check_supported(dtype: torch.dtype, device: torch.device) -> None:
    if reason := refusal(dtype, device):
        raise UnsupportedError(
            f"quantize='int8' cannot be used: {reason}. Make it a float32 weight on the CPU, or "
            "do without int8."
        )


def check_finite(values: Tensor) -> None:
    if values.numel() and not all(each.isfinite() for each in torch.aminmax(values)):
        raise InvalidValueError(
            "the weight holds NaN or Inf, which int8 cannot; mend it, or leave `quantize` out"
        )


def as_asked(matrix: Matrix, quantize: str | None) -> Matrix:
    """The matrix under the option `quantize`."""
    return matrix if quantize is None else quantized(matrix)


def in_format(values: Tensor, format: Format, on_gpu: bool = False) -> Matrix:
    """A dense matrix's values, rounded to a format."""
    matrix = DenseMatrix(values.to(operand_dtype(format, on_gpu)))
    if format is INT8:
        return quantized(matrix)
    matrix.format = format
    return matrix


def quantized(matrix: Matrix) -> QuantizedMatrix:
    """Each value as the nearest multiple of its row's scale. A sparse matrix is not made dense."""
    if isinstance(matrix, QuantizedMatrix):
        return matrix
    format_of(matrix.dtype)  # which refuses any but a float
    check_supported(matrix.dtype, matrix.device)
    if isinstance(matrix, SparseMatrix):
        return _from_entries(matrix)
    assert isinstance(matrix, DenseMatrix)
    weight = matrix.tensor
    codes = weight.new_empty(matrix.shape, dtype=torch.int8)
    scales = codes.new_zeros(len(codes), dtype=torch.float32)
    steady = steady_columns(weight)
    for rows in _bands(weight):
        values = weight[rows].float()
        # Scales are chosen on the host. A GPU sums in another order and divides by a constant with
        # its reciprocal, so its scales could differ in the last bit.
        check_finite(largest := values.abs().amax(1).cpu())
        scales[rows] = scales_for(values, largest, steady, matrix.dtype)
        codes[rows] = _codes_for(values, scales[rows, None])
    return QuantizedMatrix(DenseMatrix(codes, owned=True), scales, matrix)


def from_codes(codes: DenseMatrix, scales: Tensor, dtype: torch.dtype) -> QuantizedMatrix | None:
    """The weight with these very codes and scales; None unless rounding its values would give them.

    That is sure if each row reaches the largest code, by a scale that `quantized` could have chosen
    and that keeps every value a normal number.
    """
    signed = raw_bits(codes.tensor).view(np.int8)
    reach = torch.from_numpy(
        np.concatenate([np.abs(signed[r]).max(1) for r in _bands(codes.tensor)])
    )
    is_chosen = plain_scales((scales * LARGEST_CODE).to(dtype).float()) == scales
    is_full = (reach == LARGEST_CODE) & is_chosen & (scales >= torch.finfo(dtype).smallest_normal)
    if not (is_full | ((reach == 0) & (scales == 0))).all():
        return None
    matrix = QuantizedMatrix(codes, scales, like=codes)
    matrix.dtype = dtype
    return matrix


def dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A new dense tensor of the values that dense codes stand for."""
    values = codes.new_empty(codes.shape, dtype=dtype)
    for rows in _bands(codes):
        values[rows] = codes[rows] * scales[rows, None]
    return values


def _from_entries(matrix: SparseMatrix) -> QuantizedMatrix:
    values, rows = matrix.values.float(), torch.from_numpy(matrix.rows)
    check_finite(values)
    largest = values.new_zeros(matrix.shape[0]).scatter_reduce_(0, rows, values.abs(), "amax")
    scales = plain_scales(largest)
    codes = _codes_for(values, scales[rows]).to(torch.int8).numpy()
    entries = scipy.sparse.csr_array((codes, matrix.columns, matrix.offsets), matrix.shape)
    return QuantizedMatrix(SparseMatrix(entries), scales, matrix)


def _codes_for(values: Tensor, scales: Tensor) -> Tensor:
    """The nearest codes. They are clamped, in case another thread is writing to the values."""
    return in_steps(values, scales).round_().clamp_(-LARGEST_CODE, LARGEST_CODE)


def _bands(matrix: Tensor) -> Iterator[slice]:
    n_out, n_in = matrix.shape
    if n_in:
        height = max(1, (_CHUNK if matrix.is_cpu else _DEVICE_CHUNK) // n_in)
        yield from (slice(top, top + height) for top in range(0, n_out, height))
