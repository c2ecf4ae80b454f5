"""The quad layouts: a row block holds four columns of each of its rows, then the next four.

So a vector's lanes are weight rows, and no sum is ever added across lanes. `Quads` stores every
code. With `masks`, it stores one bit for each, in the same order, and only the non-zero codes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..csr.layout import Dense
from ..frame.traversal import row_block_kernel
from ..int8.column_blocks import SCALES
from ..jit.control import span
from ..jit.job import Buffer, Count, record
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..jit.tracer import Value, Variable, tile
from ..simd.int8 import QUAD, byte_simd

SLACK = 64  # zeros after the values, since a vector load may start after the last one


class Quads(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count
    row_blocks: Count
    column_blocks: Count
    height: Count  # weight rows in a row block
    quads: Count  # in a weight row
    scales: Buffer
    code_sums: Buffer
    starts: Buffer  # int64, row blocks * column blocks + 1: where each tile's values start
    masks: Buffer  # uint8, little bit order; empty if the zeros are stored
    values: Buffer  # int8


QUADS = record(Quads, **SCALES, starts=np.int64, masks=np.uint8, values=np.int8)


def unpack(packed: Quads, runtime: Runtime) -> np.ndarray:
    """The dense int8 matrix."""
    if not packed.masks.size:
        return _by_row(packed, packed.values)
    codes = np.empty(8 * len(packed.masks), np.int8)
    runtime.run(expand_quads, [], packed, Dense(codes))
    return _by_row(packed, codes)


def unpack_in_numpy(packed: Quads) -> np.ndarray:
    """The same for a weight with masks, without compiled code."""
    present = np.unpackbits(packed.masks, bitorder="little").view(np.bool_)
    codes = np.zeros(len(present), np.int8)
    codes[present] = packed.values[: packed.starts[-1]]
    return _by_row(packed, codes)


def by_quad(packed: Quads, values: np.ndarray) -> np.ndarray:
    """A view of codes that include their zeros, as int32: row blocks by quads by rows."""
    shape = packed.row_blocks, packed.quads, packed.height
    return values[: math.prod(shape) * QUAD].view(np.int32).reshape(shape)


def _by_row(packed: Quads, values: np.ndarray) -> np.ndarray:
    turned = by_quad(packed, values).swapaxes(1, 2).copy()
    whole = turned.reshape(packed.row_blocks * packed.height, packed.quads)
    return np.ascontiguousarray(whole.view(np.int8)[: packed.n_out, : packed.n_in])


def expand_quads(target: Target) -> Callable[[Any], None]:
    simd = byte_simd(target)

    @tile
    def expand(packed: Quads, dense: Dense, row_block: Value) -> None:
        size = packed.height * packed.quads * QUAD
        done = Variable(packed.starts[row_block * packed.column_blocks])
        for place in span(row_block * size, (row_block + 1) * size, simd.size):
            codes = simd.expand(packed.values, packed.masks + (place >> 3), done)
            (dense.values + place).write(codes)

    def visit(given: tuple, row_block: int) -> None:
        expand(given[0], given[1], row_block)

    return row_block_kernel(visit, QUADS, record(Dense, values=np.int8))
