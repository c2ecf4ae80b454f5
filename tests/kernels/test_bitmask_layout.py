"""The bitmask layout's three packers."""

import numpy as np
import pytest
import torch

from sparsekit.backends.source import Source, runtime
from sparsekit.kernels.cpu.bitmask import from_mask, layout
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
            retiled = layout.with_mask(mask, shape[1], depth, bits.dtype)
            offsets = np.r_[0, matrix.row_counts.cumsum()]
            from_mask.fill(retiled, offsets, raw_bits(weight[weight != 0]), runtime())
            for found in (layout.pack_dense(bits, mask, depth, runtime()), retiled):
                for name, ours, theirs in zip(found._fields, found, expected, strict=True):
                    assert np.array_equal(ours, theirs), (name, shape, share)
