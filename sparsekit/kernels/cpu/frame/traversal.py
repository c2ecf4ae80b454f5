"""The outer loops of the kernels that pack, unpack or scan a weight.

Each helper takes a function in numba code, and inlines it into a kernel.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import types

from ..jit.job import reader
from ..jit.schedule import next_unit

Visit = Callable[..., None]

inlined = numba.njit(inline="always")


def _unit_kernel(visit: Visit, count: Callable[[Any], int], *records: types.Type) -> Visit:
    """Make a kernel whose threads call `visit(given, unit)` until `count(given)` units are taken.

    `given` is the tuple of the kernel's arguments, whose types are `records`.
    """
    arguments, visit, count = reader(*records), inlined(visit), inlined(count)

    def kernel(job: Any) -> None:
        everything = arguments(job)
        team, given = everything[0], everything[1:]
        while True:
            unit = next_unit(team, count(given))
            if unit < 0:
                return
            visit(given, unit)

    return kernel


def row_kernel(visit: Visit, *records: types.Type) -> Visit:
    """Make a kernel that calls `visit(given, row)` for each row of its first argument."""
    return _unit_kernel(visit, lambda given: given[0].n_out, *records)


def row_block_kernel(visit: Visit, *records: types.Type) -> Visit:
    """Likewise, for each of its row blocks."""
    return _unit_kernel(visit, lambda given: given[0].row_blocks, *records)


def tile_kernel(visit: Visit, *records: types.Type) -> Visit:
    """Make a kernel that calls `visit(packed, others, row_block, column_block)` for each tile.

    The layout is the first argument. One thread visits a row block's tiles, in order.
    """
    visit = inlined(visit)

    def visit_row_block(given: tuple, row_block: int) -> None:
        for column_block in range(given[0].column_blocks):
            visit(given[0], given[1:], row_block, column_block)

    return row_block_kernel(visit_row_block, *records)


def flat_kernel(visit: Visit, run: int, kind: types.Type) -> Visit:
    """Make a kernel that calls `visit(flat, first, count)` for each `run` of `flat.size` values."""
    visit = inlined(visit)

    def visit_run(given: tuple, number: int) -> None:
        visit(given[0], number * run, min(run, given[0].size - number * run))

    return _unit_kernel(visit_run, lambda given: (given[0].size + run - 1) // run, kind)
