"""A weight that a file holds as codes and scales."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import InvalidValueError
from ...weights.filters import matrix_shape
from ...weights.formats import FORMATS
from ...weights.formats.quantized import DTYPES, QuantizedMatrix
from ...weights.matrix import DenseMatrix, Matrix, SparseMatrix, raw_bits
from . import encodings


class Scaling(NamedTuple):
    """How a file's tensor is quantised. Its codes are always stored as (out, in)."""

    format: str
    is_transposed: bool = False  # the tensor is (in, out)

    def matrix_of(self, tensor: Tensor) -> Matrix:
        return encodings.matrix_of(tensor.t() if self.is_transposed else tensor)

    def tensor_of(self, matrix: QuantizedMatrix, shape: tuple[int, ...]) -> Tensor:
        """Its values, in COO if its codes were stored by their indices."""
        values = matrix.to_tensor()
        if not self.is_transposed:
            return encodings.unflattened(values, shape)
        return values.t().coalesce() if values.is_sparse else values.T.contiguous()


def encode(matrix: QuantizedMatrix, may_index: bool) -> tuple[str, dict[str, Tensor]]:
    """The smallest encoding of the codes, with the scales as a part."""
    matrix = matrix.to(torch.device("cpu"))
    encoding, parts = encodings.encode_matrix(matrix.codes, may_index)
    return encoding, parts | {"scales": matrix.scales.contiguous()}


def decode(
    encoding: str,
    parts: Mapping[str, Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scaling: Scaling,
) -> QuantizedMatrix:
    is_filter = (
        len(shape) > 2 and not scaling.is_transposed and encoding != "csr" and 0 not in shape
    )
    if not (len(shape) == 2 or is_filter) or dtype not in DTYPES:
        raise InvalidValueError(
            f"only a weight of 32-bit or 16-bit floats can be stored as {scaling.format}"
        )
    stored = (shape[1], shape[0]) if scaling.is_transposed else matrix_shape(shape)
    format, scales = FORMATS[scaling.format], parts["scales"]
    codes: DenseMatrix | SparseMatrix
    if encoding == "csr":
        codes = SparseMatrix(encodings.decode(encoding, parts, stored, torch.int8))
    else:
        codes = encodings.decode_matrix(encoding, parts, stored, torch.int8)
    if fault := format.codec.fault(raw_bits(parts["values"]).view("i1"), scales, stored, dtype):
        raise InvalidValueError(fault)
    return QuantizedMatrix(format, codes, scales, dtype)
