"""Pack dense int8 codes into the quad layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..bitmask.compress import sifter
from ..csr.layout import Strided
from ..frame import memory
from ..frame.blocks import ceil_div
from ..frame.traversal import row_block_kernel
from ..int8.column_blocks import depth_for, padded, steps_for
from ..jit.job import record
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..simd.int8 import QUAD
from .layout import QUADS, SLACK, Quads


def pack(
    codes: np.ndarray, scales: np.ndarray, height: int, keeps_zeros: bool, runtime: Runtime
) -> Quads:
    """Pack a dense int8 matrix."""
    (n_out, n_in), depth = codes.shape, depth_for(codes.shape[1])
    row_blocks, column_blocks = ceil_div(n_out, height), steps_for(n_in)
    quads = ceil_div(n_in, QUAD)
    if n_in % QUAD or n_out % height:
        codes = np.pad(codes, [(0, -n_out % height), (0, -n_in % QUAD)])
    widths = np.diff(np.minimum(np.arange(column_blocks + 1) * depth, quads * QUAD))
    whole = Quads(
        *(n_out, n_in, depth, row_blocks, column_blocks, height, quads),
        scales=padded(scales, row_blocks * height),
        code_sums=memory.zeros(column_blocks * row_blocks * height, np.float32),
        starts=np.concatenate([[0], np.tile(widths * height, row_blocks).cumsum()]),
        masks=np.zeros(0, np.uint8),
        values=memory.zeros(row_blocks * height * quads * QUAD, np.int8),
    )
    by_row = np.ascontiguousarray(codes).view(np.int32).reshape(row_blocks, height, quads)
    whole.values.view(np.int32).reshape(row_blocks, quads, height)[...] = by_row.swapaxes(1, 2)
    for block, sums in enumerate(whole.code_sums.reshape(column_blocks, len(codes))):
        sums[...] = codes[:, block * depth : (block + 1) * depth].sum(1, dtype=np.int32)
    return whole if keeps_zeros or whole.values.size == 0 else _without_zeros(whole, runtime)


def _without_zeros(whole: Quads, runtime: Runtime) -> Quads:
    masks = padded(np.packbits(whole.values, bitorder="little"), len(whole.values) // 8)
    ones = np.bitwise_count(masks.view(np.uint16))  # a tile has at least four rows of a quad
    counts = np.add.reduceat(ones, whole.starts[:-1] // 16, dtype=np.int64)
    starts = np.concatenate([[0], counts.cumsum()])
    values = memory.zeros(starts[-1] + SLACK, np.int8)
    packed = whole._replace(starts=starts, masks=masks, values=values)
    runtime.run(sift_quads, [], packed, Strided.of(whole.values.reshape(whole.row_blocks, -1)))
    return packed


def sift_quads(target: Target) -> Callable[[Any], None]:
    sift = sifter(target, np.dtype(np.int8))

    def visit(given: tuple, row_block: int) -> None:
        packed, whole = given
        slot = packed.starts[row_block * packed.column_blocks]
        end = packed.starts[(row_block + 1) * packed.column_blocks]
        code, last = row_block * whole.row_stride, (row_block + 1) * whole.row_stride
        # Sifting may write a slot for each code read, and the next row block is not ours.
        while min(last - code, end - slot) >= 8:
            count = min(last - code, end - slot) // 8 * 8
            slot, code = sift(packed, code // 8, whole, code, count, slot), code + count
        while slot < end:
            packed.values[slot] = whole.values[code]
            slot, code = slot + (whole.values[code] != 0), code + 1

    return row_block_kernel(visit, QUADS, record(Strided, values=np.int8))
