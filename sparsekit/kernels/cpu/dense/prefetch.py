"""Which weights the dense kernel for few rows fetches, while it multiplies a band."""

from typing import NamedTuple

from ..frame.bands import Ahead, band_height, count_tiles
from ..frame.blocks import GROUP
from ..frame.operands import Call, Unit
from ..jit.instructions import choose
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .layout import RowMajor


class Place(NamedTuple):
    """One band's part of a stretch."""

    row_block: Value
    band: Value
    left: Value
    columns: Value


def next_band(simd: Simd, call: Call, weight: RowMajor, unit: Unit, top: Value) -> Ahead:
    """The band after the one at row `top`, from end to end."""
    height = band_height(simd)
    start = call.weight + (top + height) * weight.n_in
    return Ahead([start], Variable(0), _pace(simd, unit, height))


def later_weights(simd: Simd, call: Call, weight: RowMajor, unit: Unit, place: Place) -> Ahead:
    """The place that comes next, in a row block that is summed a stretch at a time.

    In 16 bits, it is quicker on Zen 5 to fetch as much of the next row block, from end to end.
    """
    height = band_height(simd)
    if simd.precision.itemsize == 2:
        done = place.left * GROUP + place.band * height * place.columns
        share = call.weight + (place.row_block + 1) * GROUP * weight.n_in + done
        return Ahead([share], Variable(0), _pace(simd, unit, height))
    first = _next_place(simd, call, weight, place)
    rows = [first + r * weight.n_in for r in range(height)]
    return Ahead(rows, Variable(0), _pace(simd, unit, 1))


def _next_place(simd: Simd, call: Call, weight: RowMajor, place: Place) -> Pointer:
    """The first weight of the next band, or else of the next stretch or row block."""
    top, right = (place.band + 1) * band_height(simd), place.left + place.columns
    past_bands = choose(right < weight.n_in, right, GROUP * weight.n_in)
    within = choose(top < GROUP, top * weight.n_in + place.left, past_bands)
    return call.weight + place.row_block * GROUP * weight.n_in + within


def _pace(simd: Simd, unit: Unit, vectors: int) -> Value:
    """The pace at which all the tiles together fetch `vectors` for each vector of columns."""
    tiles = count_tiles(simd, unit)
    return (tiles + (vectors * simd.columns * simd.precision.itemsize - 1)) // tiles
