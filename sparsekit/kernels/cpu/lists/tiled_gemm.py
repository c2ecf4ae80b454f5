"""Many rows on the shallowest lists, in register tiles. It is for AVX-512.

A column block has 64 columns, so each weight row's columns make one mask, which is walked as a
bitmask's is. The values are read where they lie.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llvmlite import ir

from ....host.machine import Caches
from ..frame.blocks import GROUP
from ..frame.operands import widened
from ..frame.panels import panel_kernel, panel_tiling, vectors_in_l1
from ..frame.product import Tiling
from ..frame.tile_work import TileWork, Totals
from ..frame.tiles import Row, add_tile, fitting_height, tiles_of_group
from ..images.product import image_kernel
from ..jit.control import span
from ..jit.target import Precision, Target
from ..jit.tracer import I64, Value, Variable, builder, constant
from ..simd.floats import Simd
from . import gemv
from .gemm import most_leftover
from .groups import each_group
from .layout import TALLEST, Lists, index_type, lists_record

DEPTH = 64
VECTORS, OVERFLOW = 8, 2
NARROW = 4  # vectors: up to this many, a row has too few sums to hide their latency
AHEAD = 1024  # slots to prefetch ahead
_MASKS = ir.VectorType(I64, GROUP)


def tiling(simd: Simd, caches: Caches, n_in: int) -> Tiling:
    """How to cut a product: in panels of which one column block fits L1."""
    vectors = min(VECTORS, vectors_in_l1(simd, caches) // DEPTH)
    last_rows = gemv.tiling(simd, DEPTH, in_registers=True)
    usual = panel_tiling(lists_tiled_gemm, simd, n_in, vectors, OVERFLOW, row_blocks=1)
    return replace(usual, sums=TALLEST, spare=GROUP * (DEPTH + 2), last_rows=last_rows)


def lists_tiled_gemm(
    target: Target, precision: Precision, takes_images: bool = False
) -> Callable[[Any], None]:
    simd = Simd(target, precision)

    def sweep(weight: Lists, work: TileWork) -> None:
        height, words = fitting_height(simd, work.vectors), work.spare.to(I64)
        for group in each_group(weight, work):
            words.write(_masks(weight, group.slot, group.slots))
            values = widened(simd, weight.values + group.slot, group.slots, work.spare + 2 * GROUP)
            for top, count in tiles_of_group(height):
                masks = [words[top + r] for r in range(count)]
                rows = [Row(mask, values + top + r, stride=GROUP) for r, mask in enumerate(masks)]
                sums = [group.sums(work, top + r) for r in range(count)]
                totals = [Totals(work) for _ in rows]
                add_tile(work, rows, totals)
                for own, line in zip(totals, sums, strict=True):
                    own.add_to(line)

    layout, widest = lists_record(precision.stored, index_type(DEPTH)), VECTORS + OVERFLOW
    if takes_images:
        return image_kernel(simd, layout, widest, sweep, stores_first=True)
    leftover = most_leftover(simd, DEPTH, bundle=1)
    last_rows = gemv.stage(simd, DEPTH, range(1, leftover + 1)) if leftover else None
    return panel_kernel(simd, layout, widest, sweep, last_rows, stores_first=True)


def _masks(weight: Lists, slot: Value, size: Value) -> Value:
    """For each row of a group, a bit for each of its columns.

    Padding names column 0, which only a row's first entry can really have. An empty row keeps that
    bit, and so multiplies one zero.
    """

    def bits(at: Value) -> Value:
        (weight.values + at + AHEAD).prefetch()
        columns = (weight.columns + at).read(ir.VectorType(weight.columns.element, GROUP))
        return Value(constant(_MASKS, 1)) << Value(builder().zext(columns.llvm, _MASKS))

    later = Variable(Value(constant(_MASKS, 0)))
    for i in span(slot + GROUP, slot + size, GROUP):
        later.set(later | bits(i))
    return bits(slot) | later & -2
