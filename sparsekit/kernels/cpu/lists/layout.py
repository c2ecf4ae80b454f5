"""The lists layout: each non-zero with its column, in memory proportional to the entries.

In each tile the rows are sorted by their number of entries and taken GROUP at a time. A group's
rows are interleaved (entry i of row r is in slot `i * GROUP + r`) and padded with zeros to the
longest, so that they share one loop; sorting keeps that padding to a few percent. Groups with no
entries are left out, and columns are counted from the start of their column block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from ..csr.layout import CURSORS, Csr, Cursors, Dense, Strided, csr_record
from ..frame import memory
from ..frame.blocks import GROUP, SLACK, ceil_div, round_up
from ..frame.traversal import inlined, row_kernel, tile_kernel
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target

TALLEST = 256  # a row within its row block fits a byte
ENTRIES_AHEAD = 3  # a kernel may load columns this far past a row's last entry
ROW_LOAD = 8  # writing a row's output costs about as much as this many entries


class Lists(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count
    row_blocks: Count
    column_blocks: Count
    first_rows: Buffer
    starts: Buffer
    groups: Buffer  # int64, tiles + 1: where each tile's groups start
    rows: Buffer  # uint8, GROUP for each group: which rows of the row block
    counts: Buffer  # beside `rows`, in descending order: how many entries each has
    columns: Buffer  # beside `values`
    values: Buffer
    subnormals: Count = 0  # non-zero if bfloat16 dot products would flush any value to zero


class Table(NamedTuple):
    """One number for each row of the weight and each column block."""

    depth: Count
    column_blocks: Count
    cells: Buffer


def index_size(depth: int) -> int:
    return 1 if depth < 1 << 8 else 2 if depth < 1 << 16 else 4


def index_type(depth: int) -> np.dtype:
    """The type of `counts` and `columns`."""
    return np.dtype(f"u{index_size(depth)}")


def lists_record(values: np.dtype, index: np.dtype) -> types.Type:
    tables = dict.fromkeys(["first_rows", "starts", "groups"], np.int64)
    return record(Lists, **tables, rows=np.uint8, counts=index, columns=index, values=values)


def pack(csr: Csr, depth: int, runtime: Runtime) -> Lists:
    column_blocks, bits = ceil_div(max(csr.n_in, 1), depth), csr.values.dtype
    index = index_type(depth)
    first_rows = _row_block_bounds(csr.offsets, runtime.thread_count())
    heights = np.diff(first_rows)
    row_blocks, tallest = len(heights), int(heights.max())

    # The last row stands for "no row".
    counts = np.zeros((first_rows[-1] + 1, column_blocks), index)
    runtime.run(count_entries, [bits, index], csr, Table(depth, column_blocks, counts))
    within = np.arange(tallest)
    members = np.where(within < heights[:, None], first_rows[:-1, None] + within, first_rows[-1])
    by_tile = counts[members].transpose(0, 2, 1).reshape(-1, tallest)
    order = np.argsort(~by_tile, axis=1, kind="stable")
    ranked = np.take_along_axis(by_tile, order, 1).reshape(row_blocks * column_blocks, -1, GROUP)
    lengths = ranked[:, :, 0].astype(np.int64)
    used = lengths > 0

    starts = _running_total(lengths.sum(1) * GROUP)
    packed = Lists(
        csr.n_out,
        csr.n_in,
        depth,
        row_blocks,
        column_blocks,
        first_rows,
        starts=starts,
        groups=_running_total(used.sum(1)),
        rows=order.reshape(ranked.shape)[used].astype(np.uint8).ravel(),
        counts=ranked[used].ravel(),
        columns=memory.zeros(starts[-1] + ENTRIES_AHEAD * GROUP, index),
        values=memory.zeros(starts[-1] + SLACK, bits),
    )
    runtime.run(pack_lists, [bits, index], packed, csr, Cursors(csr.offsets.copy()))
    return packed


def unpack(packed: Lists, dense: np.ndarray, runtime: Runtime) -> None:
    """Write the non-zeros into a zeroed, C-contiguous matrix of raw bits."""
    runtime.run(unpack_lists, [dense.dtype, packed.columns.dtype], packed, Dense(dense))


def refilled(packed: Lists, dense: np.ndarray, runtime: Runtime) -> Lists:
    """The same pattern, with the values that a matrix of raw bits has there."""
    fresh = packed._replace(values=memory.zeros(len(packed.values), dense.dtype))
    runtime.run(refill_lists, [dense.dtype, packed.columns.dtype], fresh, Strided.of(dense))
    return fresh


def entries(packed: Lists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and value of each non-zero. Unlike `unpack`, it needs no compiled code."""
    slots = np.flatnonzero(packed.values)
    ends = packed.counts[::GROUP].cumsum(dtype=np.int64) * GROUP
    groups = np.searchsorted(ends, slots, "right")
    row_blocks, column_blocks = np.divmod(
        np.searchsorted(packed.starts, slots, "right") - 1, packed.column_blocks
    )
    rows = packed.first_rows[row_blocks] + packed.rows[groups * GROUP + slots % GROUP]
    return rows, column_blocks * packed.depth + packed.columns[slots], packed.values[slots]


def _running_total(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], sizes.cumsum(dtype=np.int64)])


def _row_block_bounds(offsets: np.ndarray, threads: int) -> np.ndarray:
    """Give each thread an equal share of the entries, in row blocks as tall as they may be."""
    n_out = len(offsets) - 1
    edges = np.arange(0, round_up(max(n_out, 1), GROUP) + 1, GROUP, dtype=np.int64)
    loads = offsets[np.minimum(edges, n_out)] + edges * ROW_LOAD
    middles = (loads[:-1] + loads[1:]) / 2
    shares = np.unique(np.searchsorted(middles, np.linspace(0, loads[-1], threads + 1)))
    bounds = [0]
    for first, groups in zip(shares, np.diff(shares), strict=False):
        row_blocks = ceil_div(groups, TALLEST // GROUP)
        bounds += [
            first + groups * (row_block + 1) // row_blocks for row_block in range(row_blocks)
        ]
    return edges[bounds]


def count_entries(_: Target, bits: np.dtype, index: np.dtype) -> Callable[[Any], None]:
    def visit(given: tuple, row: int) -> None:
        csr, table = given
        entry, end = csr.offsets[row], csr.offsets[row + 1]
        for column_block in range(table.column_blocks):
            first = entry
            while entry < end and csr.columns[entry] < (column_block + 1) * table.depth:
                entry += 1
            table.cells[row * table.column_blocks + column_block] = entry - first

    return row_kernel(visit, csr_record(bits), record(Table, cells=index))


def _list_kernel(visit: Callable[..., None], *records: types.Type) -> Callable[[Any], None]:
    """A `tile_kernel` that calls `visit(packed, others, row, left, slot, count)` for each row.

    The row has `count` entries, GROUP apart from `slot` on, with columns counted from `left`.
    """
    visit = inlined(visit)

    def visit_tile(packed: Lists, others: tuple, row_block: int, column_block: int) -> None:
        tile = row_block * packed.column_blocks + column_block
        slot = packed.starts[tile]
        for group in range(packed.groups[tile], packed.groups[tile + 1]):
            for lane in range(GROUP):
                count = packed.counts[group * GROUP + lane]
                if count == 0:
                    break
                row = packed.first_rows[row_block] + packed.rows[group * GROUP + lane]
                visit(packed, others, row, column_block * packed.depth, slot + lane, count)
            slot += packed.counts[group * GROUP] * GROUP

    return tile_kernel(visit_tile, *records)


def pack_lists(_: Target, bits: np.dtype, index: np.dtype) -> Callable[[Any], None]:
    def pack_row(packed: Lists, others: tuple, row: int, left: int, slot: int, count: int) -> None:
        csr, cursors = others
        entry = cursors.entries[row]
        for i in range(count):
            column = csr.columns[entry + i] - left
            packed.columns[slot + i * GROUP] = min(max(column, 0), packed.depth - 1)
            packed.values[slot + i * GROUP] = csr.values[entry + i]
        cursors.entries[row] = entry + count

    return _list_kernel(pack_row, lists_record(bits, index), csr_record(bits), CURSORS)


def unpack_lists(_: Target, bits: np.dtype, index: np.dtype) -> Callable[[Any], None]:
    def write_row(packed: Lists, others: tuple, row: int, left: int, slot: int, count: int) -> None:
        target = at(others[0].values, row * packed.n_in + left)
        for i in range(count):
            target[packed.columns[slot + i * GROUP]] = packed.values[slot + i * GROUP]

    return _list_kernel(write_row, lists_record(bits, index), record(Dense, values=bits))


def refill_lists(_: Target, bits: np.dtype, index: np.dtype) -> Callable[[Any], None]:
    def read_row(packed: Lists, others: tuple, row: int, left: int, slot: int, count: int) -> None:
        (dense,) = others
        source = at(dense.values, row * dense.row_stride + left * dense.column_stride)
        for i in range(count):
            column = np.int64(packed.columns[slot + i * GROUP])
            packed.values[slot + i * GROUP] = source[column * dense.column_stride]

    return _list_kernel(read_row, lists_record(bits, index), record(Strided, values=bits))
