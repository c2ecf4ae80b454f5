"""The bitmask layout's three packers."""

import numpy as np
import pytest
import torch

from sparsekit.backends.source import Source, runtime
from sparsekit.kernels.cpu.bitmask import layout
from sparsekit.kernels.cpu.csr.from_mask import from_mask
from sparsekit.weights.matrix import DenseMatrix, raw_bits

from ..helpers import DTYPES

VIEWS = {
    "row-major": lambda weight: weight,
    "column-major": lambda weight: weight.T.contiguous().T,
    "sliced": lambda weight: torch.cat([weight, weight + 1], 1)[:, : weight.shape[1]],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("depth", [32, 48, 64, 96, 128])
@pytest.mark.slow
def test_a_dense_weight_is_packed_as_its_entries_are(depth, dtype, view):
    for shape in [(1, 1), (3, 8), (37, 53), (33, 200), (1024, 640)]:
        for share in (0, 0.5, 0.999):
            weight = torch.randn(shape).to(dtype) * (torch.rand(shape) >= share)  # some are -0.0
            matrix = DenseMatrix(VIEWS[view](weight))
            bits, mask = raw_bits(matrix.tensor), matrix.mask
            expected = layout.pack(Source(matrix).csr, depth, runtime())
            offsets, values = np.r_[0, matrix.row_counts.cumsum()], raw_bits(weight[weight != 0])
            by_mask = layout.pack(
                from_mask(mask, offsets, values, shape[1], runtime()), depth, runtime()
            )
            for found in (layout.pack_dense(bits, mask, depth, runtime()), by_mask):
                for name, ours, theirs in zip(found._fields, found, expected, strict=True):
                    assert np.array_equal(ours, theirs), (name, shape, share)
