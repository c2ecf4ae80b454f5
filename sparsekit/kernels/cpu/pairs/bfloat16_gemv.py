"""A few rows on the pairs layout, by bfloat16 dot products.

Each lane sums one weight row. One byte shuffle picks the inputs of both its values in a group of
four columns, and one dot product multiplies them.
"""

from llvmlite import ir

from ..frame.blocks import GROUP
from ..frame.columns import zipped
from ..frame.operands import Unit
from ..jit.control import span
from ..jit.tracer import I16, Pointer, Value, Variable
from ..simd.bfloat16_pairs import pick_couples, picking_order
from ..simd.floats import Simd
from .layout import DEPTH, TILE, Pairs

BATCH = 16  # rows, each with a vector register for its sum
FEW = 6  # up to this many rows, two sums take turns for each, to hide the latency


def couple_up(values: Pointer) -> Value:
    """The values of one group of four columns, with each weight row's two side by side."""
    kind = ir.VectorType(I16, GROUP)
    return zipped(values.read(kind), (values + GROUP).read(kind))


def sum_row_block(simd: Simd, weight: Pairs, unit: Unit, row_block: Value, rows: int) -> None:
    """Leave a row block's sums for each of the unit's `rows` in `unit.sums`."""
    tuning, chains = simd.tuning, 2 if rows <= FEW else 1
    totals = [[Variable(simd.zero) for _ in range(rows)] for _ in range(chains)]
    for column_block in span(0, weight.column_blocks):
        tile = row_block * weight.column_blocks + column_block
        words, values = weight.selectors + tile * GROUP, weight.values + tile * TILE
        words.prefetch(tuning.prefetch_bytes // 4, level=tuning.prefetch_level)
        selectors = Variable(simd.load_words(words))
        for way in simd.ways(unit.subnormals + weight.subnormals):
            for first in span(0, DEPTH // 4, chains):
                for chain, own in enumerate(totals):
                    four = first + chain
                    (values + four * (2 * GROUP)).prefetch(
                        tuning.prefetch_bytes, level=tuning.prefetch_level
                    )
                    weights = couple_up(values + four * (2 * GROUP)).view(simd.vector)
                    order = picking_order(simd.target, selectors)
                    x = simd.held(unit.inputs) + column_block * DEPTH + four * 4
                    for row, total in enumerate(own):
                        inputs = pick_couples(simd, x + row * unit.line, order)
                        total.set(way.add_products(total, weights, inputs))
                    selectors.set(selectors >> 4)
    for row, chained in enumerate(zip(*totals, strict=True)):
        simd.store(unit.sums + row * GROUP, sum(chained[1:], chained[0]))
