"""Many rows on the lists layout, by bfloat16 dot products.

Each instruction takes a *couple*: two consecutive entries of a weight row, wherever their columns
are. So it skips every zero, where a pair of neighbouring columns is skipped only if both are zero.
"""

from collections.abc import Iterator

from llvmlite import ir

from ..frame.blocks import GROUP
from ..frame.columns import operands, zipped
from ..frame.tile_work import TileWork, Totals, rows_together
from ..jit.control import span
from ..jit.instructions import choose, least
from ..jit.tracer import I16, Pointer, Value
from .groups import each_group
from .layout import Lists
from .lookahead import indices_for

AHEAD = 1024  # slots to prefetch ahead


def sweep(weight: Lists, work: TileWork, bundle: int) -> None:
    """Add one tile's products to its sums. Each `bundle` of rows has the same columns."""
    values = work.spare.to(I16)
    columns = (values + GROUP * weight.depth).to(weight.columns.element)
    for group in each_group(weight, work):
        _couple_up(weight, group.slot, group.counts[0], values, columns)
        for way in work.simd.ways(work.subnormals + weight.subnormals):
            # Subnormals are rare, so their fallback takes one row at a time.
            together = rows_together(work) if way is work.simd else 1
            indices = indices_for(way, columns, together, entries=2)
            for lane in span(0, GROUP, together):
                sums = indices.start_run(work, group, lane)
                totals = [Totals(work._replace(simd=way)) for _ in range(together)]
                for i in span(2 * lane, 2 * lane + group.counts[lane] * GROUP, 2 * GROUP):
                    _add_couples(
                        work, totals, values + i, indices.offsets(i, work.line_bytes // 2), bundle
                    )
                for own, line in zip(totals, sums, strict=True):
                    own.add_to(line)


def _couple_up(weight: Lists, slot: Value, count: Value, values: Pointer, columns: Pointer) -> None:
    """Copy a group's entries with each row's next two side by side. An odd last one gets a zero."""

    def entries(array: Pointer, i: Value) -> Value:
        return (array + slot + i * GROUP).read(ir.VectorType(array.element, GROUP))

    for i in span(0, count, 2):
        (weight.values + slot + i * GROUP + AHEAD).prefetch()
        (weight.columns + slot + i * GROUP + AHEAD).prefetch()
        partner = least(i + 1, count - 1)
        second = choose(partner > i, entries(weight.values, partner), 0)
        (values + i * GROUP).write(zipped(entries(weight.values, i), second))
        (columns + i * GROUP).write(zipped(*(entries(weight.columns, j) for j in (i, partner))))


def _add_couples(
    work: TileWork, totals: list[Totals], values: Pointer, offsets: Iterator[Value], bundle: int
) -> None:
    """Add the products of each row's next couple."""
    named = (work.lines.moved(offset) for offset in offsets)
    line: list[Value] = []
    for r, own in enumerate(totals):
        first, second = next(named), next(named)
        if r % bundle == 0:
            line = list(operands(work.simd, first, second, work.vectors))
        own.add(work.simd.splat_operand(values + 2 * r), line)
