"""Test a run of offsets or indices, a cache line at a time."""

from collections.abc import Callable

from llvmlite import ir

from ..jit.control import span
from ..jit.instructions import choose, least, shuffle
from ..jit.tracer import CACHE_LINE, I1, Pointer, Value, Variable, builder, constant, tile

AHEAD = 2048  # bytes


@tile
def count_falls(offsets: Pointer, count: Value) -> Value:
    """Zero unless one of `count` offsets is greater than the next."""
    return _count_marked(
        offsets, count, lambda place, kind: (place + 1).read(kind) < place.read(kind)
    )


@tile
def count_strays(indices: Pointer, count: Value, width: Value) -> Value:
    """Zero unless one of `count` indices is negative, or not below `width`."""
    word = indices.element
    last = least(width - 1, (1 << word.width - 1) - 1)
    one = Value(builder().trunc(last.llvm, word)).view(ir.VectorType(word, 1))

    def is_stray(place: Pointer, kind: ir.VectorType) -> Value:
        found = place.read(kind)
        return (found < 0) | (found > shuffle(one, None, [0] * kind.count))

    return _count_marked(indices, count, is_stray)


def _count_marked(
    start: Pointer, count: Value, mark: Callable[[Pointer, ir.VectorType], Value]
) -> Value:
    """Zero unless `mark` sets a lane."""
    line = CACHE_LINE * 8 // start.element.width
    marked, whole = Variable(0), count & -line
    for lanes, first, end in [(line, 0, whole), (1, whole, count)]:
        kind = ir.VectorType(start.element, lanes)
        found = Variable(Value(constant(ir.VectorType(I1, lanes), 0)))
        for i in span(first, end, lanes):
            (start + i).prefetch(AHEAD)
            found.set(found | mark(start + i, kind))
        marked += choose(found.view(ir.IntType(lanes)).equals(0), 0, 1)
    return marked
