"""Many rows on a row-major weight, whose numbers are broadcast from where they lie.

Transposing x and y costs less than adding up the lanes of `gemv.py`'s sums, and a column block
of x stays in L1 where that kernel reads it from L2.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....host.machine import Caches
from ..frame.blocks import GROUP
from ..frame.operands import copy
from ..frame.panels import chunk_size, panel_kernel, panel_tiling
from ..frame.product import Tiling
from ..frame.tile_work import TileWork, Totals, rows_together
from ..jit.control import span
from ..jit.instructions import least
from ..jit.target import Precision, Target
from ..jit.tracer import I64, Pointer, Value, Variable
from ..simd.bfloat16_pairs import fastest_simd
from ..simd.floats import Simd
from . import gemv
from .layout import RowMajor, row_major_record

VECTORS, OVERFLOW = 4, 1
FEWEST_OUTPUTS = 64  # with fewer, transposing x is much of the work


def can_take(simd: Simd, n_out: int, n_in: int) -> bool:
    """Whether the kernel is safe and worth having. It needs AVX-512."""
    is_whole = n_in >= simd.columns and n_in % simd.per_lane == 0
    return simd.target.name == "avx512" and is_whole and n_out >= FEWEST_OUTPUTS


def _widens(simd: Simd) -> bool:
    """Whether each tile's weights are first copied into the format of the sums."""
    return simd.precision.itemsize == 2 and simd.per_lane == 1


def fitting_depth(simd: Simd, caches: Caches) -> int:
    """The deepest column block whose lines leave a third of L1 to the weights and sums."""
    lines = caches.l1 * 2 // 3 // (VECTORS * simd.target.vector_bytes)
    return max(lines // simd.lanes, 1) * simd.columns


def tiling(simd: Simd, caches: Caches, n_in: int) -> Tiling:
    row_blocks = chunk_size(simd, caches, VECTORS)
    usual = panel_tiling(dense_gemm, simd, n_in, VECTORS, OVERFLOW, row_blocks)
    spare = GROUP * fitting_depth(simd, caches) if _widens(simd) else 0
    return replace(usual, spare=spare, last_rows=gemv.tiling(simd, caches, n_in))


def dense_gemm(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = fastest_simd(target, precision)

    def sweep(weight: RowMajor, work: TileWork) -> None:
        row_block = work.tile // weight.column_blocks
        left = (work.tile - row_block * weight.column_blocks) * weight.depth

        def row(number: Value) -> Pointer:
            """Rows past the weight's last repeat that one, and their sums are never stored."""
            return (
                work.in_place
                + least(row_block * GROUP + number, weight.n_out - 1) * weight.n_in
                + left
            )

        def ready(number: Value) -> Pointer:
            return work.spare + number * weight.depth if _widens(simd) else row(number)

        if _widens(simd):
            for number in span(0, GROUP):
                copy(simd, row(number), ready(number), work.columns)
        subnormals = Variable(work.subnormals)
        if simd.per_lane > 1:  # the weight may have changed, so it is searched each time
            for number in span(0, GROUP):
                subnormals += count_subnormals(row(number), work.columns)
        for way in simd.ways(subnormals):
            together = min(rows_together(work), 8) if way is simd else 1
            for top in span(0, GROUP, together):
                rows, sums = [ready(top + r) for r in range(together)], work.sums + top * work.width
                later = [row(top + r) + GROUP * weight.n_in for r in range(together)]
                add_rows(work._replace(simd=way), rows, sums, later)

    def count_subnormals(start: Pointer, columns: Value) -> Value:
        """The last vector overlaps what comes before it, so nothing is read past a row's end."""
        last = simd.count_subnormals(start + (columns - simd.columns), Value(I64(1)))
        return simd.count_subnormals(start, columns & -simd.columns) + last

    def add_rows(work: TileWork, rows: list[Pointer], sums: Pointer, later: list[Pointer]) -> None:
        """Add some rows' products to their sums, and fetch the same columns of `later` rows."""
        totals = [Totals(work) for _ in rows]
        for first in span(0, work.columns, simd.columns):
            for row in later:
                (row + first).prefetch(level=simd.tuning.dense_prefetch_level)
            for column in span(first, least(first + simd.columns, work.columns), simd.per_lane):
                line = work.line(column * (work.line_bytes // simd.per_lane))
                line = [simd.in_register(vector) for vector in line]
                for row, own in zip(rows, totals, strict=True):
                    own.add(simd.splat_operand(row + column), line)
        for r, own in enumerate(totals):
            own.add_to(sums + r * work.width)

    return panel_kernel(simd, row_major_record(), VECTORS + OVERFLOW, sweep, gemv.stage(simd, True))
