"""The blocking loops of a convolution, for any kernel that multiplies panels."""

import dataclasses
from collections.abc import Callable
from typing import Any

from numba.core import types

from ..frame import panels
from ..frame.blocks import GROUP, round_up
from ..frame.epilogue import Epilogue
from ..frame.operands import Call, Unit
from ..frame.product import Tiling, product_kernel
from ..frame.tile_work import TileWork
from ..jit.control import repeat, span, when
from ..jit.instructions import least
from ..jit.tracer import Variable
from ..simd.floats import Simd
from . import gathering
from .geometry import Geometry


def tiling_for_images(simd: Simd, usual: Tiling, weight: Any) -> Tiling:
    """How to cut a convolution, from how its kernel cuts an ordinary product."""
    tallest = int((weight.first_rows[1:] - weight.first_rows[:-1]).max())
    row_blocks = max(panels.TALLEST_BLOCK // tallest, 1)  # which share one gathering of the image
    return dataclasses.replace(
        usual,
        settings=(*usual.settings, True),
        row_blocks=row_blocks,
        line=round_up(gathering.scratch_for_a_row(simd, weight.depth) + 4, GROUP),
        sums=min(row_blocks, weight.row_blocks) * tallest,
        last_rows=None,
        loads_for_each_chunk=True,
    )


def image_kernel(
    simd: Simd,
    layout: types.Type,
    widest: int,
    sweep: Callable[[Any, TileWork], None],
    stores_first: bool = False,
) -> Callable[[Any], None]:
    """`panel_kernel` for a channels-first x. The geometry says which way round y is."""

    def load(_: Simd, call: Call, weight: Any, unit: Unit) -> None:
        gathering.find_pieces(simd, Geometry.at(call.geometry), unit)

    def multiply(_: Simd, call: Call, weight: Any, unit: Unit) -> None:
        image, width = Geometry.at(call.geometry), panels.panel_width(simd, unit)
        lines = gathering.lines_of(simd, unit, width)
        panels.clear_chunk(simd, weight, unit, stores_first)
        for column_block in span(0, weight.column_blocks):
            left = column_block * weight.depth
            columns = least(weight.n_in - left, weight.depth)
            gathering.gather(simd, call, image, unit, width, left, columns)
            own = unit._replace(subnormals=panels.make_ready(simd, unit, lines, columns, widest))
            for vectors in panels.line_widths(simd, unit, widest):
                panels.sweep_column_block(
                    simd, call, weight, own, column_block, vectors, lines, sweep
                )
        with when(image.is_channels_last > 0):
            panels.store_chunk(simd, call, weight, unit)
        with when(image.is_channels_last.equals(0)):
            _store_planes(simd, call, image, weight, unit)

    return product_kernel(simd, layout, panels.grain(simd), load, multiply)


def _store_planes(simd: Simd, call: Call, image: Geometry, weight: Any, unit: Unit) -> None:
    """Store a chunk's sums in a channels-first y, one image at a time."""
    top, width = weight.first_rows[unit.first_row_block], panels.panel_width(simd, unit)
    outputs = least(weight.first_rows[unit.end_row_block], weight.n_out) - top
    lane = Variable(0)
    for _ in repeat(lambda: lane < unit.rows):
        number = (unit.first_row + lane) // image.out_plane
        pixel = unit.first_row + lane - number * image.out_plane
        count = least(image.out_plane - pixel, unit.rows - lane)
        for output in span(0, outputs):
            epilogue = Epilogue(simd, call, top + output, 1)
            sums = unit.sums + output * width + lane
            y = call.y + (number * weight.n_out + top + output) * image.out_plane + pixel
            with when(count > simd.lanes - 1):
                for i in span(0, count, simd.lanes):
                    (y + i + width).prefetch(level=2)  # for the next panel
                    i = least(i, count - simd.lanes)  # the last vector overlaps the one before
                    epilogue.store(simd.load(sums + i), y + i)
            with when(count < simd.lanes):
                for i in span(0, count):
                    epilogue.store(simd.load(sums + i, 1), y + i)
        lane.set(lane + count)
