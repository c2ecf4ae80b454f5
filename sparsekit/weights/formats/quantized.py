"""A weight as codes and scales, and what a format must do to make them and read them back.

Once a weight is rounded, its codes and scales are its state. Packing, copies, pickles and files all
carry them as they are, so rounding need not give the same codes a second time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...errors import InvalidValueError, UnsupportedError
from ..matrix import DenseMatrix, Matrix, SparseMatrix, dtype_name, format_of, operand_dtype
from . import FORMATS, Format

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK = 1 << 18  # weights at a time, so that the temporaries stay in cache
_DEVICE_CHUNK = 1 << 24  # on a GPU, so that they stay small beside a model


class Codec(ABC):
    """A quantised format's arithmetic.

    Each weight has a code that fits int8, and code 0 stands for zero. The scales are one tensor
    whose first dimension is the weight's. `rows` and `columns` give the place of each value or
    code, as index tensors that broadcast to them.
    """

    @abstractmethod
    def scales(self, matrix: DenseMatrix | SparseMatrix) -> Tensor:
        """Choose a weight's scales. They must not be finite if any of its values is not."""

    @abstractmethod
    def encode(self, values: Tensor, scales: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The nearest codes to some float32 values, as whole numbers in any dtype."""

    @abstractmethod
    def decode(self, codes: Tensor, scales: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The float32 values that some codes stand for."""

    @abstractmethod
    def fault(
        self, codes: np.ndarray, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype
    ) -> str | None:
        """What is wrong with a file's codes and scales for a weight of this shape, if anything."""

    def erasure(self, matrix: DenseMatrix | SparseMatrix, scales: Tensor) -> str | None:
        """What rounding with these scales would erase and not merely blur, with the remedy."""
        return None


class QuantizedMatrix(Matrix):
    """Codes and scales, which are never written to. Its values are rounded to `dtype`."""

    def __init__(
        self, format: Format, codes: DenseMatrix | SparseMatrix, scales: Tensor, dtype: torch.dtype
    ) -> None:
        self.format, self.codes, self.scales, self.dtype = format, codes, scales, dtype
        self.shape, self.device, self.layout = codes.shape, codes.device, "strided"

    @property
    def row_counts(self) -> np.ndarray:
        return self.codes.row_counts

    @property
    def dense_codes(self) -> Tensor:
        return self.codes.to_dense()

    def to_dense(self) -> Tensor:
        codes = self.dense_codes
        return _in_bands(self.format.codec.decode, codes, self.scales, self.dtype).to(self.device)

    def to_tensor(self) -> Tensor:
        """Its values; in COO if its codes are sparse."""
        if isinstance(self.codes, DenseMatrix):
            return self.to_dense()
        places = _places(self.codes)
        values = self.format.codec.decode(self.codes.values, self.scales, *places).to(self.dtype)
        return torch.sparse_coo_tensor(
            torch.stack(places), values, self.shape, device="cpu", check_invariants=False
        ).coalesce()

    def to(self, device: torch.device) -> "QuantizedMatrix":
        """A new matrix, which shares the codes if they are there already."""
        codes = (
            self.codes if device == self.device else DenseMatrix(self.dense_codes.to(device), True)
        )
        return _like(self, QuantizedMatrix(self.format, codes, self.scales.to(device), self.dtype))

    def has_values(self, values: Tensor) -> bool:
        """Whether a tensor on its device equals it."""
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            return False
        codes, decode = self.dense_codes, self.format.codec.decode
        return all(
            torch.equal(values[band], decode(codes[band], self.scales, *places).to(self.dtype))
            for band, *places in _bands(codes)
        )

    def has_codes_of(self, other: "QuantizedMatrix") -> bool:
        is_scaled_alike = torch.equal(self.scales, other.scales)
        return is_scaled_alike and torch.equal(self.dense_codes, other.dense_codes)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.format.name, self.dense_codes, self.scales, self.dtype
        return _unpickle, arguments, {"layout": self.layout, "filter": self.filter}


def _unpickle(format: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> QuantizedMatrix:
    return QuantizedMatrix(FORMATS[format], DenseMatrix(codes, owned=True), scales, dtype)


def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    """Why a weight cannot be quantised, whatever its values, or None if it can."""
    if device.type not in ("cpu", "cuda"):
        return f"its kernels run on the CPU and on CUDA, and the weight is on {device}"
    if dtype not in DTYPES:
        return f"it takes float32, bfloat16 or float16, and the weight is {dtype_name(dtype)}"
    return None


def check_supported(name: str, dtype: torch.dtype, device: torch.device) -> None:
    if reason := refusal(dtype, device):
        raise UnsupportedError(
            f"quantize={name!r} cannot be used: {reason}. Make it a float32 weight on the CPU, or "
            f"do without {name}."
        )


def check_finite(name: str, values: Tensor) -> None:
    if values.numel() and not all(each.isfinite() for each in torch.aminmax(values)):
        raise InvalidValueError(
            f"the weight holds NaN or Inf, which {name} cannot; mend it, or leave `quantize` out"
        )


def quantized(matrix: Matrix, name: str | None) -> Any:
    """The matrix under the option `quantize`. A sparse one is not made dense."""
    return _converted(matrix, name, may_erase=True)[0]


def unless_erasing(matrix: Matrix, name: str | None) -> tuple[Any, str | None]:
    """Like `quantized`; but if that would erase something, the matrix in floats, and why."""
    return _converted(matrix, name, may_erase=False)


def _converted(matrix: Any, name: str | None, may_erase: bool) -> tuple[Matrix, str | None]:
    if isinstance(matrix, QuantizedMatrix) and matrix.format.name != name:
        matrix = _like(matrix, DenseMatrix(matrix.to_dense(), owned=True))
    if name is None or isinstance(matrix, QuantizedMatrix):
        return matrix, None
    format_of(matrix.dtype)  # which refuses any but a float
    check_supported(name, matrix.dtype, matrix.device)
    codec = FORMATS[name].codec
    check_finite(name, scales := codec.scales(matrix))
    if not may_erase and 0 not in matrix.shape and (erased := codec.erasure(matrix, scales)):
        return matrix, erased
    return with_scales(matrix, FORMATS[name], scales), None


def with_scales(matrix: Any, format: Format, scales: Tensor) -> QuantizedMatrix:
    """Round a dense or sparse matrix, with scales that are chosen already."""
    encode = format.codec.encode
    codes: DenseMatrix | SparseMatrix
    if isinstance(matrix, SparseMatrix):
        own = encode(matrix.values.float(), scales.cpu(), *_places(matrix)).to(torch.int8).numpy()
        codes = SparseMatrix(
            scipy.sparse.csr_array((own, matrix.columns, matrix.offsets), matrix.shape)
        )
        codes.device = matrix.device
    else:
        codes = DenseMatrix(_in_bands(encode, matrix.tensor, scales, torch.int8), owned=True)
    return _like(matrix, QuantizedMatrix(format, codes, scales.to(matrix.device), matrix.dtype))


def in_format(values: Tensor, format: Format, on_gpu: bool = False) -> Matrix:
    """A dense matrix in a format, with the dtype that the format is calibrated with."""
    matrix = DenseMatrix(values.to(operand_dtype(format, on_gpu)))
    if format.is_quantized:
        return quantized(matrix, format.name)
    matrix.format = format
    return matrix


def _like(original: Matrix, matrix: Any) -> Any:
    matrix.layout, matrix.filter = original.layout, original.filter
    return matrix


def _places(matrix: SparseMatrix) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(matrix.rows), torch.from_numpy(matrix.columns).long()


def _in_bands(
    convert: Callable[..., Tensor], source: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Encode or decode a whole dense matrix."""
    result, scales = source.new_empty(source.shape, dtype=dtype), scales.to(source.device)
    for band, *places in _bands(source):
        part = source[band]
        result[band] = convert(part.float() if part.is_floating_point() else part, scales, *places)
    return result


def band_height(matrix: Tensor) -> int:
    """How many rows to take at a time."""
    return max(1, (_CHUNK if matrix.is_cpu else _DEVICE_CHUNK) // max(matrix.shape[1], 1))


def _bands(matrix: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield some rows at a time, with their `rows` and `columns`."""
    rows, columns = (torch.arange(side, device=matrix.device) for side in matrix.shape)
    for top in range(0, len(matrix), height := band_height(matrix)):
        band = slice(top, top + height)
        yield band, rows[band, None], columns
