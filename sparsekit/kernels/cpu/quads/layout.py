"""The quad layouts: a row block holds four columns of each of its rows, then the next four.

So a vector's lanes are weight rows, and no sum is ever added across lanes. `Quads` stores every
code. With `masks`, it stores one bit for each, in the same order, and only the non-zero codes.
"""

from typing import NamedTuple

import numpy as np

from ..int8.column_blocks import SCALES
from ..jit.job import Buffer, Count, record
from ..simd.int8 import QUAD

SLACK = 64  # zeros after the values, since a vector load may start after the last one
CHUNK = 1 << 18  # codes that are unpacked at a time, so that their indices stay in cache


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


def unpack(packed: Quads) -> np.ndarray:
    """The dense int8 matrix."""
    values = _with_zeros(packed.values, packed.masks) if packed.masks.size else packed.values
    by_row = by_quad(packed, values).swapaxes(1, 2).copy()
    whole = by_row.reshape(packed.row_blocks * packed.height, packed.quads)
    return whole.view(np.int8)[: packed.n_out, : packed.n_in]


def by_quad(packed: Quads, values: np.ndarray) -> np.ndarray:
    """A view of codes that include their zeros, as int32: row blocks by quads by rows."""
    shape = packed.row_blocks, packed.quads, packed.height
    return values[: np.prod(shape) * QUAD].view(np.int32).reshape(shape)


def _with_zeros(values: np.ndarray, masks: np.ndarray) -> np.ndarray:
    codes, done = np.zeros(len(masks) * 8, np.int8), 0
    for first in range(0, len(codes), CHUNK):
        present = np.unpackbits(masks[first // 8 : (first + CHUNK) // 8], bitorder="little")
        places = np.flatnonzero(present.view(np.bool_))
        codes[first:][places] = values[done : done + len(places)]
        done += len(places)
    return codes
