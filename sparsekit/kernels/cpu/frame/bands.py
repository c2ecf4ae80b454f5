"""The dense register tile, for weights that lie along their rows as x does.

Vectors run along the rows of both operands, so nothing is transposed, and each further row of x
costs the same. A *band* is four weight rows. It is taken a *stretch* of columns at a time, which
stays in L1 while the rows of x go past it, as many at once as the registers have sums for.

Each row of x has a vector of partial sums for each band of the row block.
"""

from typing import Any, NamedTuple

from ..jit.control import cases, span, when
from ..jit.instructions import choose
from ..jit.tracer import Pointer, Value, Variable
from ..simd.bfloat16_pairs import SubnormalSearch
from ..simd.floats import Simd
from . import interleaved_reads
from .blocks import GROUP
from .epilogue import store_row_block
from .operands import Call, Unit


class Ahead(NamedTuple):
    """Weights that are fetched at an even pace, while earlier ones are multiplied."""

    starts: list[Pointer]  # one for each row of a band, or one for all if they lie end to end
    done: Variable  # bytes from each
    pace: Value  # how many more for each vector of columns in each tile

    def advance(self, simd: Simd) -> None:
        most = band_height(simd) * simd.columns * simd.precision.itemsize // len(self.starts)
        for start in self.starts:
            start.moved(self.done).prefetch(size=most, level=simd.tuning.dense_prefetch_level)
        self.done.set(self.done + self.pace)


class Stretch(NamedTuple):
    """Part of a band, and the same columns of x."""

    band: Value  # within its row block
    weights: list[Pointer]  # one for each of its rows
    left: Value  # the first column
    columns: Value  # whole vectors
    ahead: Ahead | None  # None if each row goes on a stream, which is fetched just ahead of it


class Rows(NamedTuple):
    """Rows of x that share a tile."""

    first: Value
    size: Value
    most: int


def band_height(simd: Simd) -> int:
    return min(4, simd.lanes)


def row_block_sums(simd: Simd) -> int:
    """How many partial sums a row of x has."""
    return GROUP // band_height(simd) * simd.lanes


def rows_at_once(simd: Simd) -> int:
    """How many rows of x leave registers for the operands."""
    if simd.target.registers == 32:
        return 6
    return 3 if simd.target.name == "avx2" else 2  # without FMA, a product needs a register too


def count_tiles(simd: Simd, unit: Unit) -> Value:
    return (unit.rows + (rows_at_once(simd) - 1)) // rows_at_once(simd)


def add_stretch(simd: Simd, unit: Unit, stretch: Stretch, subnormals: Value) -> None:
    """Add a stretch's products with every row of the batch to their partial sums."""
    # The rows are shared out evenly, since a tile of one or two is bound by loads.
    first, tiles = Variable(0), count_tiles(simd, unit)
    each = unit.rows // tiles
    for number in span(0, tiles):
        count = each + choose(number < unit.rows - each * tiles, 1, 0)
        add_rows(simd, unit, stretch, subnormals, Rows(first, count, rows_at_once(simd)))
        first += count


def add_rows(simd: Simd, unit: Unit, stretch: Stretch, subnormals: Value, rows: Rows) -> None:
    """`add_stretch` for rows that fit one tile. If it meets a subnormal, it starts again."""
    found = Variable(subnormals)
    for count in cases(choose(found > 0, 0, rows.size), rows.most):
        found.set(_add_tile(simd, unit, stretch, rows.first, count, searches=True))
    for way in simd.ways(found):
        if way is not simd:  # the fallback for subnormals, one row at a time
            for row in span(rows.first, rows.first + rows.size):
                _add_tile(way, unit, stretch, row, 1, searches=False)


def _add_tile(
    simd: Simd, unit: Unit, stretch: Stretch, first: Value, rows: int, searches: bool
) -> Value:
    """Add the products with `rows` rows of x, from `first` on.

    If it `searches` the weights and finds subnormals, it adds nothing, and returns their count. The
    weight may change between calls, and a separate search would leave memory idle.
    """
    totals = [[Variable(simd.zero) for _ in stretch.weights] for _ in range(rows)]
    inputs = [simd.held(unit.inputs) + (first + i) * unit.line + stretch.left for i in range(rows)]
    search = SubnormalSearch(simd)
    # The operands of which there are fewer stay in registers while the others go by.
    kept, passing, by_passing = stretch.weights, inputs, totals
    if len(passing) < len(kept):
        kept, passing, by_passing = passing, kept, [list(own) for own in zip(*totals, strict=True)]
    for column in span(0, stretch.columns, simd.columns):
        if stretch.ahead:
            stretch.ahead.advance(simd)
        else:
            for row in stretch.weights:
                (row + column).prefetch(interleaved_reads.distance(simd.target))
        held = [simd.operand(each + column) for each in kept]
        for own, each in zip(by_passing, passing, strict=True):
            operand = simd.operand(each + column)
            for total, other in zip(own, held, strict=True):
                total.set(simd.add_products(total, operand, other))
        if searches:
            for row in stretch.weights:
                search.see(simd.operand(row + column))
    subnormals = search.count()
    with when(subnormals.equals(0)):
        for i, own in enumerate(totals):
            sums = unit.sums + (first + i) * row_block_sums(simd) + stretch.band * simd.lanes
            simd.store(sums, simd.load(sums) + simd.folded(own))
    return subnormals


def store_bands(simd: Simd, call: Call, weight: Any, unit: Unit, row_block: Value) -> None:
    """Add up a row block's partial sums, and store them in y."""
    for row in span(0, unit.rows):
        store_row_block(
            simd, call, weight, row_block, unit.first_row + row, added_up(simd, unit, row)
        )


def added_up(simd: Simd, unit: Unit, row: Value) -> Pointer:
    """Add up the partial sums of one row of x, and return where its totals lie, band by band."""
    height, lanes = band_height(simd), simd.lanes
    sums = unit.sums + row * row_block_sums(simd)
    for top in range(0, GROUP, lanes):
        bands = range(top // height, (top + lanes) // height)
        simd.store(sums + top, simd.folded([simd.load(sums + b * lanes) for b in bands], height))
    return sums
