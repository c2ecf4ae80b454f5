"""The bitmask layout: one bit for each weight, and the non-zero values.

A row block is GROUP rows. A tile holds `depth` bits for each of its rows in turn, and their values
in the same order. So a few input rows stream through the layout once, and many find each tile in
one piece. The values have `LEAD` zeros before them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.cpython.unsafe.numbers import trailing_zeros

from ..csr.layout import CURSORS, Csr, Cursors, Dense, Strided, csr_record
from ..dense.layout import describe
from ..frame import memory
from ..frame.blocks import GROUP, SLACK, ceil_div
from ..frame.traversal import row_block_kernel, tile_kernel
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target
from .compress import sifter

MASK_SLACK = 8  # a row's mask is read as 64 bits, whatever the depth
LEAD = 16  # a vector load may start before the first value that it is for


class Bitmask(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count  # 32, 48 or 64, or twice that for bfloat16 dot products
    row_blocks: Count
    column_blocks: Count
    first_rows: Buffer
    starts: Buffer
    masks: Buffer  # uint8, little bit order
    values: Buffer
    subnormals: Count = 0  # non-zero if bfloat16 dot products would flush any value to zero


def mask_row(weight: Bitmask, tile: Count, row: Count, depth: int) -> Buffer:
    """In a traced function, where one row's mask starts."""
    return weight.masks + (tile * GROUP + row) * (depth // 8)


def bitmask_record(values: np.dtype) -> types.Type:
    tables = dict.fromkeys(["first_rows", "starts"], np.int64)
    return record(Bitmask, **tables, masks=np.uint8, values=values)


def _blank(n_out: int, n_in: int, depth: int, nnz: int, bits: np.dtype) -> Bitmask:
    grid = describe(n_out, n_in, depth)
    tiles = grid.row_blocks * grid.column_blocks
    return Bitmask(
        *grid,
        starts=np.full(tiles + 1, LEAD + nnz, np.int64),
        masks=memory.zeros(tiles * GROUP * depth // 8 + MASK_SLACK, np.uint8),
        values=memory.zeros(LEAD + nnz + 2 * SLACK, bits),
    )


def pack(csr: Csr, depth: int, runtime: Runtime) -> Bitmask:
    packed = _blank(csr.n_out, csr.n_in, depth, csr.offsets[-1], csr.values.dtype)
    runtime.run(pack_bitmask, [csr.values.dtype], packed, csr, Cursors(csr.offsets.copy()))
    return packed


def pack_dense(dense: np.ndarray, mask: np.ndarray, depth: int, runtime: Runtime) -> Bitmask:
    """Pack a matrix of raw bits, given the row-major mask of its non-zeros. It needs no `Csr`."""
    n_out, n_in = dense.shape
    row_blocks, column_blocks = ceil_div(n_out, GROUP), ceil_div(n_in, depth)
    whole = np.zeros((row_blocks * GROUP, column_blocks * depth // 8), np.uint8)
    whole[:n_out, : mask.shape[1]] = mask
    by_tile = whole.view(f"V{depth // 8}").reshape(row_blocks, GROUP, column_blocks).swapaxes(1, 2)
    masks = by_tile.flatten().view(np.uint8)
    words = masks.view(np.uint64).reshape(row_blocks * column_blocks, GROUP * depth // 64)
    counts = np.bitwise_count(words).sum(1, dtype=np.int64)
    packed = _blank(n_out, n_in, depth, counts.sum(), dense.dtype)
    packed.starts[:-1], packed.masks[:-MASK_SLACK] = LEAD + counts.cumsum() - counts, masks
    runtime.run(refill_bitmask, [dense.dtype], packed, Strided.of(dense))
    return packed


def unpack(packed: Bitmask, dense: np.ndarray, runtime: Runtime) -> None:
    """Write the non-zeros into a zeroed, C-contiguous matrix of raw bits."""
    runtime.run(unpack_bitmask, [dense.dtype], packed, Dense(dense))


def refilled(packed: Bitmask, dense: np.ndarray, runtime: Runtime) -> Bitmask:
    """The same pattern, with the values that a matrix of raw bits has there."""
    fresh = packed._replace(values=memory.zeros(len(packed.values), dense.dtype))
    runtime.run(refill_bitmask, [dense.dtype], fresh, Strided.of(dense))
    return fresh


def entries(packed: Bitmask) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and value of each non-zero. Unlike `unpack`, it needs no compiled code."""
    bits = np.flatnonzero(np.unpackbits(packed.masks, bitorder="little"))
    row_blocks, column_blocks, rows, columns = np.unravel_index(
        bits, (max(packed.row_blocks, 1), max(packed.column_blocks, 1), GROUP, packed.depth)
    )
    values = packed.values[LEAD : LEAD + len(bits)]
    return row_blocks * GROUP + rows, column_blocks * packed.depth + columns, values


def pack_bitmask(_: Target, bits: np.dtype) -> Callable[[Any], None]:

    def visit(given: tuple, row_block: int) -> None:
        packed, csr, cursors = given
        top = row_block * GROUP
        slot = LEAD + csr.offsets[top]
        for column_block in range(packed.column_blocks):
            tile = row_block * packed.column_blocks + column_block
            left = column_block * packed.depth
            packed.starts[tile] = slot
            for row in range(top, min(top + GROUP, csr.n_out)):
                entry, end = cursors.entries[row], csr.offsets[row + 1]
                masks = at(packed.masks, (tile * GROUP + row - top) * packed.depth // 8)
                for first in range(0, packed.depth, 64):
                    mask, stop = 0, min(first + 64, packed.depth)
                    while entry < end and csr.columns[entry] < left + stop:
                        mask |= 1 << (csr.columns[entry] - left & 63)
                        packed.values[slot] = csr.values[entry]
                        slot, entry = slot + 1, entry + 1
                    for column in range(first, stop, 8):
                        masks[column >> 3] = mask >> (column & 63)
                cursors.entries[row] = entry

    return row_block_kernel(visit, bitmask_record(bits), csr_record(bits), CURSORS)


def unpack_bitmask(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    def unpack_tile(
        packed: Bitmask, others: tuple[Dense], row_block: int, column_block: int
    ) -> None:
        tile, top = row_block * packed.column_blocks + column_block, row_block * GROUP
        left = column_block * packed.depth
        dense, slot = others[0], packed.starts[tile]
        for row in range(top, min(top + GROUP, packed.n_out)):
            mask = at(packed.masks, (tile * GROUP + row - top) * packed.depth // 8)
            target = at(dense.values, row * packed.n_in + left)
            for column in range(min(packed.depth, packed.n_in - left)):
                present = mask[column >> 3] >> (column & 7) & 1
                target[column] = packed.values[slot] * bits.type(present)
                slot += present

    return tile_kernel(unpack_tile, bitmask_record(bits), record(Dense, values=bits))


def refill_bitmask(target: Target, bits: np.dtype) -> Callable[[Any], None]:
    sift = sifter(target, bits)

    def refill_tile(
        packed: Bitmask, others: tuple[Strided], row_block: int, column_block: int
    ) -> None:
        tile, top = row_block * packed.column_blocks + column_block, row_block * GROUP
        left = column_block * packed.depth
        dense, end = others[0], packed.starts[(row_block + 1) * packed.column_blocks]
        slot, columns = packed.starts[tile], min(packed.depth, packed.n_in - left)
        can_sift = dense.column_stride == 1 and columns % 8 == 0
        for row in range(top, min(top + GROUP, packed.n_out)):
            mask_at = (tile * GROUP + row - top) * packed.depth // 8
            start = row * dense.row_stride + left * dense.column_stride
            if can_sift and slot + columns <= end:  # the next row block may be another thread's
                slot = sift(packed, mask_at, dense, start, columns, slot)
                continue
            for first in range(0, packed.depth, 64):
                mask = 0
                for column in range(first, min(first + 64, packed.depth), 8):
                    mask |= packed.masks[mask_at + (column >> 3)] << (column & 63)
                while mask != 0:
                    place = start + (first + trailing_zeros(mask)) * dense.column_stride
                    packed.values[slot] = dense.values[place]
                    slot, mask = slot + 1, mask & mask - 1

    return tile_kernel(refill_tile, bitmask_record(bits), record(Strided, values=bits))
