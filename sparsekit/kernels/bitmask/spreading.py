"""The pieces of code that put a bitmask's values back among their zeros."""

from ..jit.simd import Simd
from ..jit.tracer import Pointer, Value, Variable, count_ones


def expand_next(simd: Simd, mask: Pointer, column: int, values: Pointer, done: Variable) -> Value:
    """One vector of a row's weights, from `column` of its step on. It advances `done`."""
    bits = (mask + column // 8).bits(column % 8 + simd.columns) >> column % 8
    vector = simd.expand(values + done, bits)
    done += count_ones(bits)
    return vector


def spread_row(
    simd: Simd, mask: Pointer, depth: int, values: Pointer, done: Variable, target: Pointer
) -> None:
    """Write one row of a tile to scratch space, zeros and all."""
    for column in range(0, depth, simd.columns):
        simd.store(target + column // simd.per_lane, expand_next(simd, mask, column, values, done))
