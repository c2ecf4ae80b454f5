"""Copy the values that a mask marks from a row of a dense matrix, a byte shuffle at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from ..csr.layout import Strided
from ..jit.control import span
from ..jit.instructions import constant_table, count_ones
from ..jit.target import Target
from ..jit.tracer import I8, Value, Variable, tile
from ..simd.floats import ZERO_BYTE, shuffle_bytes


def sifter(target: Target, bits: np.dtype) -> Callable[..., Any]:
    """A function for a kernel, which fills a bitmask's values from `slot` on and returns the next.

    It reads `columns` values, a multiple of 8, from `start`, with their mask from `mask_at`. It
    writes whole vectors, so as many slots must be the caller's to overwrite.
    """
    size = bits.itemsize
    lanes = min(8, 16 // size)
    octets = ir.VectorType(I8, lanes * size)

    def orders() -> bytearray:
        table = bytearray()
        for mask in range(1 << lanes):
            kept = bytes(byte for byte in range(octets.count) if mask >> byte // size & 1)
            table += kept.ljust(octets.count, bytes([ZERO_BYTE]))
        return table

    @tile
    def sift(
        packed: Any, mask_at: Value, dense: Strided, start: Value, columns: Value, slot: Value
    ) -> Value:
        place, table = Variable(slot), constant_table("sifting", orders)
        for column in span(0, columns, 8):
            byte = packed.masks[mask_at + (column >> 3)]
            for first in range(0, 8, lanes):
                mask = byte >> first & (1 << lanes) - 1
                order = (table + mask * octets.count).read(octets)
                values = (dense.values + start + column + first).read(octets)
                (packed.values + place).write(shuffle_bytes(target, values, order))
                place += count_ones(mask)
        return place

    return sift
