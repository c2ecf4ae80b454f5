"""Sliced ELLPACK: a *slice* is a run of *steps*, each of which has HEIGHT values.

There are three kinds of slice. A value of zero is padding.

    band     HEIGHT consecutive rows. A step is one diagonal, so it stores only its first column.
    sorted   HEIGHT rows of about equal length. A step has an entry of each, with its column.
    long     One row. A step has its next HEIGHT entries, with their columns.

A unit of work is a range of rows, with an equal share of the entries. Rows are sorted only within
it, so that threads seldom write to the same part of y.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.extending import register_jitable

from ..csr.layout import CURSORS, Csr, Cursors, csr_record
from ..frame.traversal import row_block_kernel
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target

HEIGHT = 16
LONGEST_SORTED = 63  # entries in a row
BAND_FILL = 0.625  # the least share of a band's values that are entries
ROW_LOAD = 2  # entries that cost as much as a row
UNIT_LOAD, MOST_UNITS = 16_384, 256
_PAST_ALL = 1 << 40  # columns


class Slices(NamedTuple):
    """The slices of one kind."""

    cuts: Buffer  # int64: each unit's first slice, and then their number
    offsets: Buffer  # int64: each slice's first step, and then their number
    rows: Buffer  # int32: HEIGHT for a sorted slice, and else its first
    columns: Buffer  # int32
    values: Buffer  # raw bits


class Sliced(NamedTuple):
    bands: Slices
    sorted: Slices
    long: Slices


class _Blocks(NamedTuple):
    """Each HEIGHT consecutive rows, as a band."""

    row_blocks: Count
    is_filling: Count
    steps: Buffer  # int64: how many it has, or zero if it makes no band
    firsts: Buffer  # int64: where they start
    columns: Buffer
    values: Buffer


def slices_record(values: np.dtype) -> types.Type:
    numbers = {"cuts": np.int64, "offsets": np.int64, "rows": np.int32, "columns": np.int32}
    return record(Slices, values=values, **numbers)


def count_units(rows: int, entries: int) -> int:
    """A power of two, so that threads get equal shares."""
    most = min((entries + rows * ROW_LOAD) // UNIT_LOAD, MOST_UNITS)
    return 1 << max(most.bit_length() - 1, 0)


def pack(csr: Csr, runtime: Runtime) -> Sliced:
    lengths, units = np.diff(csr.offsets), count_units(csr.n_out, len(csr.values))
    loads = csr.offsets + np.arange(csr.n_out + 1) * ROW_LOAD
    unit_of = loads[:-1] * units // max(loads[-1], 1)

    def cuts(rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(unit_of[rows], np.arange(units + 1)).astype(np.int64)

    tops, *arrays = _bands(csr, runtime)
    bands = Slices(cuts(tops), *arrays)
    is_left = np.ones(csr.n_out, bool)
    is_left[tops[:, None] + np.arange(HEIGHT)] = False
    short = np.flatnonzero(is_left & (lengths <= LONGEST_SORTED))
    # Every other unit is in falling order, so that a slice across two has rows of like length.
    places = np.where(unit_of[short] & 1, LONGEST_SORTED - lengths[short], lengths[short])
    keys = (unit_of[short] * (LONGEST_SORTED + 1) + places).astype(np.uint16)
    short = short[np.argsort(keys, kind="stable")][: len(short) // HEIGHT * HEIGHT]
    is_left[short] = False
    long = np.flatnonzero(is_left)  # and the few that make no whole slice
    return Sliced(
        bands,
        Slices(cuts(short[::HEIGHT]), *_gathered(csr, short, HEIGHT)),
        Slices(cuts(long), *_gathered(csr, long, 1)),
    )


def _offsets(steps: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], steps.cumsum(dtype=np.int64)])


def _gathered(csr: Csr, rows: np.ndarray, together: int) -> tuple[np.ndarray, ...]:
    """All but the cuts of slices that have `together` rows each. Padding has column zero."""
    lengths = csr.offsets[rows + 1] - csr.offsets[rows]
    longest = lengths.reshape(-1, together).max(1)
    offsets = _offsets(-(-longest * together // HEIGHT))
    firsts = (offsets[:-1, None] * HEIGHT + np.arange(together)).ravel()
    before, numbers = _offsets(lengths)[:-1], np.arange(lengths.sum())
    sources = np.repeat(csr.offsets[rows] - before, lengths) + numbers
    targets = np.repeat(firsts - before * together, lengths) + numbers * together
    columns, values = (np.zeros(offsets[-1] * HEIGHT, t) for t in (np.int32, csr.values.dtype))
    columns[targets], values[targets] = csr.columns[sources], csr.values[sources]
    return offsets, rows.astype(np.int32), columns, values


def _bands(csr: Csr, runtime: Runtime) -> tuple[np.ndarray, ...]:
    """The first row of each band, and then all but their cuts."""
    steps, bits = np.zeros(csr.n_out // HEIGHT, np.int64), csr.values.dtype

    def run(*rest: Any) -> None:
        blocks = _Blocks(len(steps), *rest)
        runtime.run(merge_rows, [bits], blocks, csr, Cursors(csr.offsets.copy()))

    run(False, steps, 0, 0, 0)
    firsts, chosen = _offsets(steps), np.flatnonzero(steps)
    columns, values = np.zeros(firsts[-1], np.int32), np.zeros(firsts[-1] * HEIGHT, bits)
    run(True, steps, firsts, columns, values)
    tops = chosen * HEIGHT
    return tops, _offsets(steps[chosen]), tops.astype(np.int32), columns, values


@register_jitable
def _next_diagonal(csr: Csr, cursors: Buffer, top: int) -> int:
    """The column at which the leftmost diagonal that has an unread entry meets the top row."""
    first = _PAST_ALL
    for lane in range(HEIGHT):
        if cursors[lane] < csr.offsets[top + lane + 1]:
            first = min(first, csr.columns[cursors[lane]] - lane)
    return first


@register_jitable
def _merge(blocks: _Blocks, csr: Csr, unread: Buffer, block: int) -> int:
    """How many diagonals a block has, or zero if it makes no band."""
    top, steps = block * HEIGHT, 0
    most = (csr.offsets[top + HEIGHT] - csr.offsets[top]) / (HEIGHT * BAND_FILL)
    while True:
        first = _next_diagonal(csr, unread, top)
        if first == _PAST_ALL:
            return steps
        if steps + 1 > most or first < 0 or first + HEIGHT > csr.n_in:
            return 0
        for lane in range(HEIGHT):
            entry = unread[lane]
            if entry < csr.offsets[top + lane + 1] and csr.columns[entry] == first + lane:
                unread[lane] += 1
                if blocks.is_filling:
                    step = blocks.firsts[block] + steps
                    blocks.columns[step] = first
                    blocks.values[step * HEIGHT + lane] = csr.values[entry]
        steps += 1


def merge_rows(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    """Count each block's diagonals, or fill those of the blocks that are bands."""

    def visit(given: tuple, block: int) -> None:
        blocks, csr, cursors = given
        if blocks.steps[block] > 0 or not blocks.is_filling:
            blocks.steps[block] = _merge(blocks, csr, at(cursors.entries, block * HEIGHT), block)

    arrays = {"steps": np.int64, "firsts": np.int64, "columns": np.int32, "values": bits}
    return row_block_kernel(visit, record(_Blocks, **arrays), csr_record(bits), CURSORS)


def entries(sliced: Sliced) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, the columns and the bits of the entries, in no order."""
    bands, short, long = sliced
    lanes = np.arange(HEIGHT)
    each_slice = bands.rows[:, None] + lanes, short.rows.reshape(-1, HEIGHT), long.rows[:, None]
    rows = [
        np.broadcast_to(np.repeat(own, np.diff(kind.offsets), 0), (kind.offsets[-1], HEIGHT))
        for own, kind in zip(each_slice, sliced, strict=True)
    ]
    columns = [(bands.columns[:, None] + lanes).ravel(), short.columns, long.columns]
    values = np.concatenate([kind.values for kind in sliced])
    is_entry = values != 0
    return (
        np.concatenate(rows).ravel()[is_entry],
        np.concatenate(columns)[is_entry],
        values[is_entry],
    )
