"""The blocking loops for many rows.

A *panel* is a few vectors' worth of input rows, transposed, so that each column of x is one line.
A non-zero weight is broadcast and multiplied by the line of its column. One column block's lines
stay in L1 while every row block of a chunk uses them, and the chunk's sums stay in L2.
"""

from collections.abc import Callable, Iterator
from typing import Any

from numba.core import types

from ....host.machine import Caches
from ..jit.compiler import Recipe
from ..jit.control import cases, span, when
from ..jit.instructions import joined, least
from ..jit.tracer import CACHE_LINE, Pointer, Value, Variable
from ..simd.floats import Simd
from .blocks import GROUP
from .columns import part_columns
from .epilogue import Epilogue
from .operands import Call, Unit, clear, move
from .product import Stage, Tiling, product_kernel
from .tile_work import TileWork

LARGEST_PANEL = 8 << 20  # bytes: bounds a thread's scratch for very wide weights
TALLEST_BLOCK = 512  # weight rows
# Rows of y often lie a multiple of 4 kB apart, and so in one set of L1, which has 8 or 12 ways.
STORED_ROWS = 8  # at once
STORED_RUN = 128  # outputs: their sums stay in L1, if it takes two passes to read each vector


def panel_tiling(
    recipe: Recipe, simd: Simd, n_in: int, grains: int, overflow: int, row_blocks: int
) -> Tiling:
    """Panels `grains` wide if `LARGEST_PANEL` allows, and chunks of `row_blocks` of GROUP rows."""
    batch = max(1, min(grains, LARGEST_PANEL // (max(n_in, 1) * simd.target.vector_bytes)))
    return Tiling(
        recipe=recipe,
        grain=grain(simd),
        batch=batch,
        overflow=overflow if batch == grains else 0,
        row_blocks=row_blocks,
        sums=row_blocks * GROUP,
    )


def vectors_in_l1(simd: Simd, caches: Caches) -> int:
    """How many vectors of x may be in L1, leaving a quarter of it to weights and sums."""
    return caches.l1 * 3 // 4 // simd.target.vector_bytes


def chunk_size(simd: Simd, caches: Caches, vectors: int) -> int:
    """The row blocks in a chunk: 128 to 512 rows, whose sums fill about an eighth of L2."""
    rows = caches.l2 // 8 // (vectors * simd.target.vector_bytes)
    return min(max(rows, 128), TALLEST_BLOCK) // GROUP


def panel_kernel(
    simd: Simd,
    layout: types.Type,
    widest: int,
    sweep: Callable[[Any, TileWork], None],
    last_rows: Stage | None,
    thin: bool = False,
    column_blocks_at_once: int = 1,
    stores_first: bool = False,
) -> Callable[[Any], None]:
    """`sweep` adds one tile's products to its row block's sums. It is emitted for each panel width.

    `last_rows` multiplies those that are left over after whole vectors.
    If `thin`, a batch that fits half a vector uses half vectors, which load faster.
    Couples are no use to leftover rows, or to a batch that fits one vector.
    With several `column_blocks_at_once`, `sweep` gets the first one's tile and all their columns.
    Sums start at zero, unless `stores_first` says that the first column block stores them all.
    """
    plain = Simd(simd.target, simd.precision) if simd.couples_any_columns else simd
    narrower = [plain.at_half_width()] if thin else []
    if plain is not simd:
        narrower.append(plain)

    def widths(unit: Unit) -> Iterator[tuple[Simd, int]]:
        """Emit the body for each vector layer, with the most vectors that its lines may have."""
        fewest = 0
        for each in narrower:
            with when((unit.rows > fewest) & (unit.rows < each.lanes + 1)):
                yield each, 1
            fewest = each.lanes
        with when(unit.rows > fewest):
            yield simd, widest

    def load(_: Simd, call: Call, weight: Any, unit: Unit) -> Value:
        subnormals = Variable(0)
        for used, most in widths(unit):
            _load_panel(used, call, weight, unit)
            subnormals.set(make_ready(used, unit, unit.inputs, weight.n_in, most))
        return subnormals

    def multiply(_: Simd, call: Call, weight: Any, unit: Unit) -> None:
        for used, most in widths(unit):
            clear_chunk(used, weight, unit, stores_first)
            for vectors in line_widths(used, unit, most):
                line = vectors * used.lanes // used.per_lane
                for block in span(0, weight.column_blocks, column_blocks_at_once):
                    lines = unit.inputs + block * weight.depth * line
                    sweep_column_block(
                        used,
                        call,
                        weight,
                        unit,
                        block,
                        vectors,
                        lines,
                        sweep,
                        column_blocks_at_once,
                    )
            store_chunk(used, call, weight, unit)

    return product_kernel(plain, layout, grain(simd), load, multiply, last_rows)


def make_ready(simd: Simd, unit: Unit, lines: Pointer, columns: Value, widest: int) -> Value:
    """Finish lines that have just been loaded, and return the value for `unit.subnormals`."""
    count = (columns + (simd.per_lane - 1)) // simd.per_lane
    if simd.couples_any_columns:
        for vectors in line_widths(simd, unit, widest):
            part_columns(lines, count, vectors)
    numbers = count * simd.per_lane * panel_width(simd, unit)
    return simd.count_subnormals(simd.held(lines), numbers)


def line_widths(simd: Simd, unit: Unit, widest: int) -> Iterator[int]:
    """Emit the body for each number of vectors that a line may have, and run the unit's."""
    together = grain(simd) // simd.lanes
    for grains in cases(panel_width(simd, unit) // grain(simd), widest // together):
        yield grains * together


def clear_chunk(simd: Simd, weight: Any, unit: Unit, stores_first: bool) -> None:
    """Zero a chunk's sums, unless it has a first column block that will store them all."""
    with when(weight.column_blocks.equals(0) | int(not stores_first)):
        height = weight.first_rows[unit.end_row_block] - weight.first_rows[unit.first_row_block]
        clear(simd, unit.sums, height * panel_width(simd, unit))


def sweep_column_block(
    simd: Simd,
    call: Call,
    weight: Any,
    unit: Unit,
    column_block: Value,
    vectors: int,
    lines: Pointer,
    sweep: Callable[[Any, TileWork], None],
    column_blocks: int = 1,
) -> None:
    """Multiply the lines of `column_blocks`, from `column_block` on, by the unit's row blocks."""
    top = weight.first_rows[unit.first_row_block]
    columns = least(weight.n_in - column_block * weight.depth, weight.depth * column_blocks)
    for row_block in span(unit.first_row_block, unit.end_row_block):
        sums = unit.sums + (weight.first_rows[row_block] - top) * (vectors * simd.lanes)
        height = weight.first_rows[row_block + 1] - weight.first_rows[row_block]
        tile, is_first = row_block * weight.column_blocks + column_block, column_block.equals(0)
        place = tile, is_first, height, columns, vectors, lines, sums
        sweep(weight, TileWork(simd, *place, unit.spare, unit.subnormals, call.weight))


def grain(simd: Simd) -> int:
    """A panel's rows come in multiples of this."""
    return simd.columns if simd.couples_any_columns else simd.lanes


def panel_width(simd: Simd, unit: Unit) -> Value:
    """The numbers in a line."""
    return (unit.rows + (grain(simd) - 1)) & -grain(simd)


def _row(unit: Unit, lane: Value) -> Value:
    """The row of x for a lane. Lanes past the end repeat the last row, so nothing needs a mask."""
    return unit.first_row + least(lane, unit.rows - 1)


def _load_panel(simd: Simd, call: Call, weight: Any, unit: Unit) -> None:
    lanes, width = simd.lanes, panel_width(simd, unit)
    whole, per_lane = weight.n_in & -simd.columns, simd.per_lane
    if per_lane > 1:  # the last column may have no partner
        clear(simd, unit.inputs + (weight.n_in - 1) // per_lane * width, width)
    for first in span(0, width, lanes):
        lines = unit.inputs + first
        rows = [call.x + _row(unit, first + i) * weight.n_in for i in range(lanes)]
        for column in span(0, whole, simd.columns):
            square = simd.transpose([simd.operand(row + column) for row in rows])
            for i, line in enumerate(square):
                simd.store(lines + (column // per_lane + i) * width, line)
        for column in span(whole, weight.n_in):
            for lane in span(0, lanes):
                source = call.x + _row(unit, first + lane) * weight.n_in + column
                target = simd.held(lines + column // per_lane * width + lane)
                move(simd, source, target + (column & per_lane - 1), 1)


def store_chunk(simd: Simd, call: Call, weight: Any, unit: Unit) -> None:
    """Transpose a chunk's sums into the rows of y, through the epilogue."""
    lanes, width = simd.lanes, panel_width(simd, unit)
    top = weight.first_rows[unit.first_row_block]
    count = least(weight.first_rows[unit.end_row_block], weight.n_out) - top
    whole, y, height = count & -lanes, call.y + top, min(lanes, STORED_ROWS)

    def store_rows(first: Value, outputs: Iterator[Value]) -> None:
        lines = unit.sums + first
        rows = [y + _row(unit, first + i) * weight.n_out for i in range(height)]
        for output in outputs:
            epilogue = Epilogue(simd, call, top + output, lanes)
            sums = [simd.load(lines + (output + i) * width, height) for i in range(lanes)]
            squares = simd.transpose([joined(sums[i::height]) for i in range(height)])
            # Backwards, so that the last row overwrites what lanes past the end put in its place.
            for row, results in zip(rows[::-1], squares[::-1], strict=True):
                (row + output).prefetch(CACHE_LINE)  # the hardware follows too few rows at once
                epilogue.store(results, row + output)

    run = STORED_RUN if height < lanes else TALLEST_BLOCK
    for left in span(0, whole, run):
        for first in span(0, unit.rows, height):
            store_rows(first, span(left, least(left + run, whole), lanes))
    for output in span(whole, count):
        epilogue = Epilogue(simd, call, top + output, 1)
        for i in span(0, unit.rows):
            result = simd.load(unit.sums + output * width + i, 1)
            epilogue.store(result, y + (unit.first_row + i) * weight.n_out + output)
