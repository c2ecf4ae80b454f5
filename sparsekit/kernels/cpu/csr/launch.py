"""The launch that Python makes into the kernels on compressed arrays."""

import functools
import struct
from collections.abc import Callable

import numpy as np

from ..frame import memory
from ..frame.blocks import ceil_div, round_up
from ..jit import compiler
from ..jit.runtime import Runtime
from ..jit.target import PRECISIONS
from ..jit.threads import caller
from ..jit.tracer import CACHE_LINE
from .frame import MOST_UNITS, ROW_LOAD, SPARE, Call, Lines
from .spmm import by_columns

Launch = Callable[[Lines, int, int, int], bool]
"""Takes a matrix, and the addresses of b, `left` and y. It says whether the matrix was sound."""

UNIT_WORTH = 4096  # entries of one vector each: some microseconds of work
WORTH_WAKING = 128  # units, for a thread that sleeps
LINES_AHEAD = 160  # of b, on their way from memory
MOST_CARRIED = 1 << 20  # numbers
_MARKS = round_up((1 + MOST_UNITS) * 8, CACHE_LINE)  # bytes
_job = struct.Struct(f"{len(Lines._fields) + len(Call._fields)}q").pack


def count_units(rows: int, entries: int, columns: int) -> int:
    """A power of two, so that threads get equal shares."""
    load = (entries + rows * ROW_LOAD) * ceil_div(columns, 16)
    most = min(load // UNIT_WORTH, MOST_UNITS, MOST_CARRIED // columns) if rows else 1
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
    parts = 1 if recipe is by_columns else count_parts(units, team)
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


def count_parts(units: int, threads: int) -> int:
    """How many threads are worth waking."""
    return max(1, min(threads, units // 2))
