"""A bfloat16 panel in which each column lies by itself, so that any two can share a dot product.

A panel is loaded with two neighbouring columns in each lane, and an even number of vectors in a
line. Each line is then rearranged in place, into the even column and the odd one. Their rows are so
ordered that one in-lane shuffle of two columns' vectors gives an operand.
"""

from collections.abc import Iterator

from llvmlite import ir

from ..jit.control import span
from ..jit.instructions import shuffle
from ..jit.tracer import I16, Pointer, Value
from ..simd.floats import Simd

LANES = 16  # only AVX-512 has these dot products
_NUMBERS = ir.VectorType(I16, 2 * LANES)
_RUNS = range(0, LANES, 4)  # the first of each four rows that share 128 bits of an operand


def part_columns(lines: Pointer, count: Value, vectors: int) -> None:
    """Rearrange `count` lines that are each `vectors` wide."""
    rows = [first + run + i for run in _RUNS for first in (0, LANES) for i in range(4)]
    for number in span(0, count):
        line = lines + number * (vectors * LANES)
        old = [(line + v * LANES).read(_NUMBERS) for v in range(vectors)]
        new = [
            shuffle(old[v], old[v + 1], [2 * row + parity for row in rows])
            for parity in (0, 1)
            for v in range(0, vectors, 2)
        ]
        for v, vector in enumerate(new):
            (line + v * LANES).write(vector)


def operands(simd: Simd, first: Pointer, second: Pointer, vectors: int) -> Iterator[Value]:
    """The vectors of a line that has these two columns in each lane."""
    for v in range(vectors // 2):
        # Hidden, or LLVM would load one of them again for its second use.
        one, other = (simd.in_register((at + v * LANES).read(_NUMBERS)) for at in (first, second))
        for start in (0, 4):
            places = [2 * run + start + i for run in _RUNS for i in range(4)]
            order = [place + side for place in places for side in (0, 2 * LANES)]
            yield shuffle(one, other, order).view(simd.vector)


def zipped(first: Value, second: Value) -> Value:
    """The lanes of two vectors in turn, which puts each weight row's couple side by side."""
    return shuffle(first, second, [i + other for i in range(LANES) for other in (0, LANES)])
