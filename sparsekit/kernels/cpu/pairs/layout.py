"""The pairs layout, for 2:4 weights: two values of every four columns, and two bits for each.

A row block is GROUP rows and a column block is DEPTH columns, so a row has 16 values in each tile.
The rows are interleaved: value i of row r is in slot `i * GROUP + r`. Bits 2i and 2i + 1 of the
row's selector say which of its four columns that value belongs to. Under-full groups are padded
with zeros, so every loop over this layout has a fixed length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from ..csr.layout import Csr, Dense, Strided, csr_record
from ..dense.layout import describe
from ..frame import memory
from ..frame.blocks import GROUP
from ..frame.traversal import inlined, row_block_kernel, tile_kernel
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target

DEPTH = 32
TILE = GROUP * DEPTH // 2  # values in a tile


class Pairs(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count
    row_blocks: Count
    column_blocks: Count
    first_rows: Buffer
    selectors: Buffer  # uint32, GROUP for each tile
    values: Buffer
    subnormals: Count = 0  # non-zero if bfloat16 dot products would flush any value to zero


def pairs_record(values: np.dtype) -> types.Type:
    return record(Pairs, first_rows=np.int64, selectors=np.uint32, values=values)


def pack(csr: Csr, runtime: Runtime) -> Pairs:
    """Pack a matrix, which must be 2:4."""
    grid = describe(csr.n_out, csr.n_in, DEPTH)
    tiles = grid.row_blocks * grid.column_blocks
    selectors = memory.zeros(tiles * GROUP, np.uint32)
    packed = Pairs(*grid, selectors, values=memory.zeros(tiles * TILE, csr.values.dtype))
    runtime.run(pack_pairs, [csr.values.dtype], packed, csr)
    return packed


def unpack(packed: Pairs, dense: np.ndarray, runtime: Runtime) -> None:
    """Write the non-zeros into a zeroed, C-contiguous matrix of raw bits."""
    runtime.run(unpack_pairs, [dense.dtype], packed, Dense(dense))


def refilled(packed: Pairs, dense: np.ndarray, runtime: Runtime) -> Pairs:
    """The same pattern, with the values that a matrix of raw bits has there."""
    fresh = packed._replace(values=memory.zeros(len(packed.values), dense.dtype))
    runtime.run(refill_pairs, [dense.dtype], packed, fresh, Strided.of(dense))
    return fresh


def entries(packed: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and value of each non-zero. Unlike `unpack`, it needs no compiled code."""
    slots = np.flatnonzero(packed.values)
    row_blocks, column_blocks, places, rows = np.unravel_index(
        slots, (max(packed.row_blocks, 1), max(packed.column_blocks, 1), DEPTH // 2, GROUP)
    )
    choices = packed.selectors[slots // TILE * GROUP + rows] >> 2 * places & 3
    return (
        row_blocks * GROUP + rows,
        column_blocks * DEPTH + places // 2 * 4 + choices,
        packed.values[slots],
    )


def pack_pairs(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    def visit(given: tuple, row_block: int) -> None:
        packed, csr = given
        for lane in range(min(GROUP, csr.n_out - row_block * GROUP)):
            row, previous = row_block * GROUP + lane, -1
            for entry in range(csr.offsets[row], csr.offsets[row + 1]):
                column = csr.columns[entry]
                tile, four = row_block * packed.column_blocks + column // DEPTH, column >> 2
                i = four % (DEPTH // 4) * 2 + (four == previous)
                packed.values[tile * TILE + i * GROUP + lane] = csr.values[entry]
                packed.selectors[tile * GROUP + lane] |= (column & 3) << 2 * i
                previous = four

    return row_block_kernel(visit, pairs_record(bits), csr_record(bits))


def _entry_kernel(visit: Callable[..., None], *records: types.Type) -> Callable[[Any], None]:
    """A `tile_kernel` that calls `visit(packed, others, slot, row, column)` for each non-zero."""
    visit = inlined(visit)

    def visit_tile(packed: Pairs, others: tuple, row_block: int, column_block: int) -> None:
        tile = row_block * packed.column_blocks + column_block
        for lane in range(GROUP):
            for i in range(DEPTH // 2):
                slot = tile * TILE + i * GROUP + lane
                if packed.values[slot] != 0:
                    choice = packed.selectors[tile * GROUP + lane] >> 2 * i & 3
                    column = column_block * DEPTH + i // 2 * 4 + choice
                    visit(packed, others, slot, row_block * GROUP + lane, column)

    return tile_kernel(visit_tile, *records)


def unpack_pairs(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    def write(packed: Pairs, others: tuple[Dense], slot: int, row: int, column: int) -> None:
        others[0].values[row * packed.n_in + column] = packed.values[slot]

    return _entry_kernel(write, pairs_record(bits), record(Dense, values=bits))


def refill_pairs(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    def read(_: Pairs, others: tuple[Pairs, Strided], slot: int, row: int, column: int) -> None:
        fresh, dense = others
        fresh.values[slot] = at(dense.values, row * dense.row_stride)[column * dense.column_stride]

    return _entry_kernel(read, pairs_record(bits), pairs_record(bits), record(Strided, values=bits))
