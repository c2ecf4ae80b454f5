"""The quad layouts: a slab holds the first four columns of each of its rows, then the next four.

So a vector's lanes are weight rows, and no sum is ever added across lanes. `Quads` stores every
code. With `masks`, it stores one bit for each, in the same order, and only the non-zero codes.
"""

from typing import NamedTuple

import numpy as np

from ..frame import memory
from ..frame.slabs import ceil_div
from ..int8.steps import SCALES, depth_for, padded, steps_for
from ..jit.byte_simd import QUAD
from ..jit.job import Buffer, Count, record

SLACK = 64  # zeros after the values, since a vector load may start after the last one
CHUNK = 1 << 18  # codes that are sifted at a time, so that their indices stay in cache


class Quads(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count
    slabs: Count
    steps: Count
    height: Count  # weight rows in a slab
    quads: Count  # in a weight row
    scales: Buffer
    code_sums: Buffer
    starts: Buffer  # int64, slabs * steps + 1: where each tile's values start
    masks: Buffer  # uint8, little bit order; empty if the zeros are stored
    values: Buffer  # int8


QUADS = record(Quads, **SCALES, starts=np.int64, masks=np.uint8, values=np.int8)


def pack(codes: np.ndarray, scales: np.ndarray, height: int, keeps_zeros: bool) -> Quads:
    """Pack a dense int8 matrix."""
    (n_out, n_in), depth = codes.shape, depth_for(codes.shape[1])
    slabs, steps, quads = ceil_div(n_out, height), steps_for(n_in), ceil_div(n_in, QUAD)
    whole = np.zeros((slabs * height, quads * QUAD), np.int8)
    whole[:n_out, :n_in] = codes
    code_sums = memory.zeros(steps * slabs * height, np.float32)
    counts = np.zeros((slabs, steps), np.int64)
    for step in range(steps):
        part = whole[:, step * depth : (step + 1) * depth]
        code_sums.reshape(steps, -1)[step] = part.sum(1, dtype=np.int32)
        for slab in range(slabs):
            tile = part[slab * height : (slab + 1) * height]
            counts[slab, step] = tile.size if keeps_zeros else np.count_nonzero(tile)
    starts = np.concatenate([[0], counts.cumsum()])
    by_quad = whole.view(np.int32).reshape(slabs, height, quads).swapaxes(1, 2)
    values, masks = padded(by_quad, by_quad.size).view(np.int8), np.zeros(0, np.uint8)
    if not keeps_zeros:
        values, masks = _without_zeros(values, starts[-1])
    scales = padded(scales, slabs * height)
    sizes = n_out, n_in, depth, slabs, steps, height, quads
    return Quads(*sizes, scales, code_sums, starts, masks, values)


def unpack(packed: Quads) -> np.ndarray:
    """The dense int8 matrix."""
    values = _with_zeros(packed.values, packed.masks) if packed.masks.size else packed.values
    shape = packed.slabs, packed.quads, packed.height
    by_quad = values[: np.prod(shape) * QUAD].view(np.int32).reshape(shape)
    whole = by_quad.swapaxes(1, 2).copy().reshape(packed.slabs * packed.height, packed.quads)
    return whole.view(np.int8)[: packed.n_out, : packed.n_in]


def _without_zeros(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    values, masks = memory.zeros(count + SLACK, np.int8), memory.zeros(len(codes) // 8, np.uint8)
    done = 0
    for first in range(0, len(codes), CHUNK):
        part = codes[first : first + CHUNK]
        present = part != 0
        masks[first // 8 : (first + CHUNK) // 8] = np.packbits(present, bitorder="little")
        kept = part.take(np.flatnonzero(present))
        values[done : done + len(kept)] = kept
        done += len(kept)
    return values, masks


def _with_zeros(values: np.ndarray, masks: np.ndarray) -> np.ndarray:
    codes, done = np.zeros(len(masks) * 8, np.int8), 0
    for first in range(0, len(codes), CHUNK):
        present = np.unpackbits(masks[first // 8 : (first + CHUNK) // 8], bitorder="little")
        places = np.flatnonzero(present.view(np.bool_))
        codes[first:][places] = values[done : done + len(places)]
        done += len(places)
    return codes
