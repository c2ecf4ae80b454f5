"""The int8 format: symmetric codes from -127 to 127, and a float32 scale for each row."""

import numpy as np
import torch
from torch import Tensor

from ..matrix import DenseMatrix, SparseMatrix
from .int8_erasure import erasure
from .int8_scales import LARGEST_CODE, in_steps, plain_scales, scales_for, steady_columns
from .quantized import Codec, band_height


class Int8(Codec):
    def scales(self, matrix: DenseMatrix | SparseMatrix) -> Tensor:
        """They are worked out on the host, since a GPU's could differ in the last bit."""
        largest = torch.zeros(matrix.shape[0], dtype=torch.float32, device="cpu")
        if isinstance(matrix, SparseMatrix):
            sizes = matrix.values.float().abs()
            largest.scatter_reduce_(0, torch.from_numpy(matrix.rows), sizes, "amax")
        elif 0 not in matrix.shape:
            largest = torch.maximum(matrix.tensor.amax(1), -matrix.tensor.amin(1)).cpu().float()
        if not largest.isfinite().all():
            return largest
        if isinstance(matrix, SparseMatrix) or not (steady := steady_columns(matrix.tensor)):
            return plain_scales(largest)
        height = band_height(matrix.tensor)
        bands = zip(matrix.tensor.split(height), largest.split(height), strict=True)
        return torch.cat([scales_for(rows, own, steady) for rows, own in bands])

    def encode(self, values: Tensor, scales: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """They are clamped, in case another thread is writing to the values."""
        return in_steps(values, scales[rows]).round_().clamp_(-LARGEST_CODE, LARGEST_CODE)

    def decode(self, codes: Tensor, scales: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return codes * scales[rows]

    def fault(
        self, codes: np.ndarray, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype
    ) -> str | None:
        if (scales.dtype, scales.shape) != (torch.float32, shape[:1]):
            found = f"{scales.dtype} {tuple(scales.shape)}"
            return f"its scales should be torch.float32 {shape[:1]}, not {found}"
        if not ((scales >= 0) & (scales * LARGEST_CODE).to(dtype).isfinite()).all():
            return "its scales must not be negative, and must give finite values"
        if codes.min(initial=0) < -LARGEST_CODE:
            return f"its codes must be from -{LARGEST_CODE} to {LARGEST_CODE}"
        return None

    def erasure(self, matrix: DenseMatrix | SparseMatrix, scales: Tensor) -> str | None:
        return erasure(matrix, scales)
