"""Move the values of a row-major bitmask, as a file holds them, into the layout's tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..frame.blocks import GROUP
from ..frame.traversal import tile_kernel
from ..jit.job import Buffer, record
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..jit.tracer import I8, Value, Variable, choose, count_ones, least, span, tile
from .layout import LEAD, Bitmask, bitmask_record

RUN_BYTES = 64  # copied at a time


class Rows(NamedTuple):
    cursors: Buffer  # int64, n_out + 1: each row's first value that is not yet moved
    values: Buffer


def fill(packed: Bitmask, offsets: np.ndarray, values: np.ndarray, runtime: Runtime) -> None:
    """Give a layout that has its mask the raw bits `values`, whose rows start at `offsets`."""
    runtime.run(retile_bitmask, [values.dtype, packed.depth], packed, Rows(offsets.copy(), values))


def retile_bitmask(_: Target, bits: np.dtype, depth: int) -> Callable[[Any], None]:
    run, octets = RUN_BYTES // bits.itemsize, ir.VectorType(I8, RUN_BYTES)

    @tile
    def move_tile(packed: Bitmask, rows: Rows, row_block: Value, column_block: Value) -> None:
        number, top = row_block * packed.column_blocks + column_block, row_block * GROUP
        # A row block's values take the same range in both orders, but for the lead. The next
        # row block may be another thread's.
        slot = Variable(packed.starts[number])
        end = packed.starts[(row_block + 1) * packed.column_blocks]
        for row in span(0, least(packed.n_out - top, GROUP)):
            masks, count = packed.masks + (number * GROUP + row) * (depth // 8), Variable(0)
            for first in range(0, depth, 64):
                count += count_ones((masks + first // 8).bits(min(depth - first, 64)))
            entry = rows.cursors[top + row]
            source, target = rows.values + entry, packed.values + slot
            has_room = (entry + count + run < end - LEAD) & (slot + count + run < end)
            by_runs = choose(has_room, count, 0)
            for i in span(0, by_runs, run):
                (target + i).write((source + i).read(octets))
            for i in span(by_runs, count):
                (target + i).write((source + i).read(source.element))
            (rows.cursors + top + row).write(entry + count)
            slot += count

    def visit(packed: Bitmask, others: tuple[Rows], row_block: int, column_block: int) -> None:
        move_tile(packed, others[0], row_block, column_block)

    return tile_kernel(visit, bitmask_record(bits), record(Rows, cursors=np.int64, values=bits))
