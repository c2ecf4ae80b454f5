"""The pieces of code that put a bitmask's values back among their zeros."""

from collections.abc import Iterator

from llvmlite import ir

from ..jit.instructions import count_ones
from ..jit.tracer import I16, Pointer, Value, Variable
from ..simd.floats import Simd, expand_lanes


def expand_run(
    simd: Simd, mask: Pointer, left: int, count: int, values: Pointer, done: Variable
) -> Iterator[Value]:
    """Expand `count` vectors of a row of a tile, from column `left` on, and advance `done`."""
    column, end = left, left + count * simd.columns
    while column < end:
        is_double = _expands_two(simd) and column + 2 * simd.columns <= end
        columns = simd.columns * (2 if is_double else 1)
        bits = (mask + column // 8).bits(column % 8 + columns) >> column % 8
        if is_double:
            stored = (values + done).read(ir.VectorType(I16, columns))
            both = expand_lanes(simd.target, stored, bits)
            yield from (simd.widen(simd.lane(both, i, simd.lanes)) for i in (0, simd.lanes))
        else:
            yield simd.expand(values + done, bits)
        done += count_ones(bits)
        column += columns


def _expands_two(simd: Simd) -> bool:
    """Whether one instruction expands the stored numbers for two vectors of sums."""
    is_widened = simd.precision.itemsize == 2 and simd.per_lane == 1
    return is_widened and simd.target.name == "avx512" and simd.target.has("avx512vbmi2")


def spread_row(
    simd: Simd, mask: Pointer, depth: int, values: Pointer, done: Variable, target: Pointer
) -> None:
    """Write one row of a tile to scratch space, zeros and all."""
    for v, vector in enumerate(expand_run(simd, mask, 0, depth // simd.columns, values, done)):
        simd.store(target + v * simd.lanes, vector)
