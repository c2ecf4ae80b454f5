"""Many rows on the lists layout, by bfloat16 dot products.

Each instruction takes a *couple*: two consecutive entries of a weight row, wherever their columns
are. So it skips every zero, where a pair of neighbouring columns is skipped only if both are zero.
"""

from collections.abc import Iterator

from llvmlite import ir

from ..frame.columns import operands, zipped
from ..frame.panels import Step, Totals, rows_together
from ..frame.slabs import GROUP
from ..jit.tracer import I16, Pointer, Value, choose, least, span
from .groups import each_group
from .layout import Lists
from .lookahead import indices_for

AHEAD = 1024  # slots to prefetch ahead


def sweep(weight: Lists, step: Step, bundle: int) -> None:
    """Add one tile's products to its slab's sums. Each `bundle` of rows has the same columns."""
    values = step.spare.to(I16)
    columns = (values + GROUP * weight.depth).to(weight.columns.element)
    for group in each_group(weight, step):
        _couple_up(weight, group.slot, group.counts[0], values, columns)
        for way in step.simd.ways(step.subnormals + weight.subnormals):
            # The other way is too rare to be worth more code.
            together = rows_together(step) if way is step.simd else 1
            indices = indices_for(way, columns, together, entries=2)
            for lane in span(0, GROUP, together):
                sums = indices.start_run(step, group, lane)
                totals = [Totals(step._replace(simd=way)) for _ in range(together)]
                for i in span(2 * lane, 2 * lane + group.counts[lane] * GROUP, 2 * GROUP):
                    _add_couples(
                        step, totals, values + i, indices.offsets(i, step.line_bytes // 2), bundle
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
    step: Step, totals: list[Totals], values: Pointer, offsets: Iterator[Value], bundle: int
) -> None:
    """Add the products of each row's next couple."""
    named = (step.lines.moved(offset) for offset in offsets)
    line: list[Value] = []
    for r, own in enumerate(totals):
        first, second = next(named), next(named)
        if r % bundle == 0:
            line = list(operands(step.simd, first, second, step.vectors))
        own.add(step.simd.splat_operand(values + 2 * r), line)
