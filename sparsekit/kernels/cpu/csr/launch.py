"""The launch that Python makes into the kernels on compressed arrays."""

import functools
import struct
from collections.abc import Callable

import numpy as np

from ..frame import memory
from ..frame.blocks import ceil_div, round_up
from ..jit import compiler
from ..jit.job import words
from ..jit.runtime import Runtime
from ..jit.target import PRECISIONS
from ..jit.threads import caller
from ..jit.tracer import CACHE_LINE
from .frame import MOST_UNITS, ROW_LOAD, SPARE, Call, Lines
from .spmm import add_planes, by_columns

Launch = Callable[[Lines, int, int, int], bool]
"""Takes a matrix, and the addresses of b, `left` and y. It says whether the matrix was sound."""

UNIT_WORTH = 4096  # entries of one vector each: some microseconds of work
FEWEST_FOR_A_VECTOR = 8  # units: with fewer, a second thread costs more than it saves on Zen 5
WORTH_WAKING = 128  # units, for a thread that sleeps
LINES_AHEAD = 160  # of b, on their way from memory
MOST_CARRIED = 1 << 20  # numbers
PLANES_BYTES = 256 << 20  # the most for a CSC product's spare planes, unless one alone is larger
PLANE_WORTH, FRESH_PLANE_WORTH = 2, 32  # entries a row: for a kept plane, and one of new pages
_MARKS = round_up((1 + MOST_UNITS) * 8, CACHE_LINE)  # bytes
_job = struct.Struct(f"{len(Lines._fields) + len(Call._fields)}q").pack


def count_units(rows: int, entries: int, columns: int) -> int:
    """A power of two, so that threads get equal shares."""
    load = (entries + rows * ROW_LOAD) * ceil_div(columns, 16)
    most = min(load // UNIT_WORTH, MOST_UNITS, MOST_CARRIED // columns) if rows else 1
    if columns == 1 and most < FEWEST_FOR_A_VECTOR:
        return 1
    return 1 << max(most.bit_length() - 1, 0)


def entries_ahead(row_bytes: int) -> int:
    """How far to prefetch rows of b. Narrow ones are soon done, and so must be asked for early."""
    return max(LINES_AHEAD * CACHE_LINE // (row_bytes + CACHE_LINE), 8)


@functools.lru_cache(256)
def bind(
    runtime: Runtime,
    recipe: compiler.Recipe,
    dtype: str,
    index_bytes: int,
    columns: int,
    units: int,
    ahead: int,
    team: int,
) -> Launch:
    """A kernel, ready for operands whose shapes the caller checks, and which it keeps alive."""
    precision = PRECISIONS[dtype]
    kernel = compiler.load(recipe, runtime.target, precision, np.dtype(f"i{index_bytes}"))
    parts = count_parts(units, team)
    run = runtime.threads.launcher(kernel, b"", parts, team)
    alone = runtime.threads.launcher(kernel, b"", 1, team)
    beside_numpy = run if units >= WORTH_WAKING else alone
    size = _MARKS + (parts * SPARE + units * columns) * precision.summed.itemsize

    def launch(a: Lines, b: int, left: int, y: int) -> bool:
        marks, owner = memory.scratch(size)
        job = _job(*a, columns, units, ahead, b, left, y, marks, marks + _MARKS)
        (beside_numpy if caller.uses_numpy else run)(job)
        return not owner[0]

    return launch


@functools.lru_cache(256)
def bind_by_columns(
    runtime: Runtime, dtype: str, index_bytes: int, columns: int, planes: int, ahead: int, team: int
) -> Launch:
    """Likewise, the product with a CSC matrix, on a thread for each plane."""
    precision = PRECISIONS[dtype]
    multiply = compiler.load(by_columns, runtime.target, precision, np.dtype(f"i{index_bytes}"))
    add = compiler.load(add_planes, runtime.target, precision.summed)
    run, finish = (runtime.threads.launcher(each, b"", planes, team) for each in (multiply, add))

    def launch(a: Lines, b: int, _: int, y: int) -> bool:
        size = a.width * columns
        marks, owner = memory.scratch(_MARKS + (planes - 1) * size * precision.summed.itemsize)
        others = marks + _MARKS
        run(_job(*a, columns, planes, ahead, b, others, y, marks, others))
        if planes > 1:
            finish(words(size, planes - 1, y, others))
        return not owner[0]

    return launch


def count_planes(a: Lines, row_bytes: int, units: int, threads: int) -> int:
    """How many threads a CSC product is worth. Each one more must clear and add a copy of y."""
    if caller.uses_numpy and units < WORTH_WAKING:
        return 1
    size = a.width * row_bytes
    worth = PLANE_WORTH if size <= memory.KEPT_SCRATCH else FRESH_PLANE_WORTH
    spares = min(a.stored // (worth * a.width), max(PLANES_BYTES // size, 1))
    return min(count_parts(units, threads), 1 + spares)


def count_parts(units: int, threads: int) -> int:
    """How many threads are worth waking."""
    return max(1, min(threads, units // 2))
