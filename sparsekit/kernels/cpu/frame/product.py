"""The outer loop of every product, and the launch that Python makes into it."""

import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from ..jit import compiler
from ..jit.control import when
from ..jit.instructions import least
from ..jit.job import Team, reader, record, words
from ..jit.runtime import Runtime
from ..jit.schedule import each_unit
from ..jit.target import Precision
from ..jit.tracer import Value, Variable, tile
from ..simd.floats import Simd
from . import memory
from .blocks import GROUP, ceil_div, round_up
from .operands import Call, Split, Unit, call_record, load_rows

Stage = Callable[[Simd, Call, Any, Unit], Value | None]

Product = Callable[..., None]

UNITS_PER_THREAD = 8  # enough for a thread that finishes early to find some left
UNEVEN = 1.15
# Numbers that fill a cache line, even in 16 bits. Rows of x in scratch start at multiples of it,
# and one more keeps rows of a power-of-two length out of each other's cache sets.
LINE_PADDING = 32

pack_call = struct.Struct(f"{len(Call._fields)}q").pack


def product_kernel(
    simd: Simd,
    layout: types.Type,
    grain: int,
    load: Stage,
    multiply: Stage,
    last_rows: Stage | None = None,
) -> Callable[[Any], None]:
    """Make the kernel that takes units of work until none is left.

    Batches are cut at multiples of `grain` rows. `load` may return `unit.subnormals`.
    `last_rows` multiplies the leftover rows by each chunk straight after the last batch, while the
    chunk's weights are still in cache.
    """
    arguments = reader(call_record(simd.precision), record(Split), layout)

    # Traced rather than left to numba, which would spend a tenth of a second on it in each kernel.
    @tile
    def take_units(team: Team, call: Call, split: Split, weight: Any) -> None:
        inputs = call.scratch + team.part * split.scratch_stride
        sums, spare = inputs + split.sums_at, inputs + split.spare_at
        grains, loaded = (split.rows + (grain - 1)) // grain, Variable(-1)
        subnormals, leftover_subnormals = Variable(0), Variable(0)

        def run(load: Stage, multiply: Stage, unit: Unit, is_loaded: Value) -> None:
            with when(is_loaded ^ 1):
                found = load(simd, call, weight, unit)
                unit.subnormals.set(0 if found is None else found)
            multiply(simd, call, weight, unit)

        for number in each_unit(team, split.batches * split.chunks):
            batch = number // split.chunks
            chunk = number - batch * split.chunks
            first_row = grains * batch // split.batches * grain
            unit = Unit(
                first_row=first_row,
                rows=least(grains * (batch + 1) // split.batches * grain, split.rows) - first_row,
                first_row_block=weight.row_blocks * chunk // split.chunks,
                end_row_block=weight.row_blocks * (chunk + 1) // split.chunks,
                line=split.line,
                inputs=inputs,
                sums=sums,
                spare=spare,
                subnormals=subnormals,
                bypasses=split.bypasses,
            )
            run(load, multiply, unit, batch.equals(loaded))
            if last_rows:
                with when((split.leftover > 0) & batch.equals(split.batches - 1)):
                    leftover = unit._replace(
                        first_row=split.rows,
                        rows=split.leftover,
                        inputs=inputs + split.leftover_at,
                        subnormals=leftover_subnormals,
                    )
                    run(load_rows, last_rows, leftover, batch.equals(loaded))
            loaded.set(batch)

    def kernel(job: Any) -> None:
        team, call, split, weight = arguments(job)
        take_units(team, call, split, weight)

    return kernel


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A kernel, and the limits within which a product must be cut for it."""

    recipe: compiler.Recipe  # makes the kernel, from the target, the precision and `settings`
    settings: tuple[Hashable, ...] = ()  # after the target and the precision
    grain: int = 1  # rows are taken in multiples of this
    batch: int  # grains in a batch, ideally
    overflow: int = 0  # how many more it may have, to save a thin last batch
    row_blocks: int | None = None  # in a chunk at most; None for any number
    line: int | None = None  # scratch for a row of x, unless that is held as it is summed
    sums: int  # scratch for each row of a batch
    spare: int = 0  # further scratch
    last_rows: "Tiling | None" = None  # that of the method for leftover rows, if the kernel has one
    loads_for_each_chunk: bool = False  # so chunks are to be as few as keep the threads even
    bypasses: bool = False  # weights that are read only once are kept out of the outer caches

    def chunks(self, batches: int, parts: int) -> int:
        """How many chunks the row blocks are best cut into, for this many threads."""
        if parts == 1:
            return 1
        if not self.loads_for_each_chunk:
            return ceil_div(parts * UNITS_PER_THREAD, batches)
        return even_blocks(batches, parts)

    def batches(self, rows: int) -> int:
        return max(1, ceil_div(ceil_div(rows, self.grain) - self.overflow, self.batch))


def even_blocks(batches: int, parts: int) -> int:
    """The fewest chunks with which no thread has much more than its share of the units."""
    counts = range(1, parts + 1)
    return next(n for n in counts if round_up(batches * n, parts) <= UNEVEN * batches * n)


def even_parts(units: int, parts: int, team: int) -> int:
    """The number of threads near `parts` that leaves none idle for long.

    Twelve units take eleven threads as long as they take six.
    """
    return ceil_div(units, max(round(units / parts), ceil_div(units, team)))


class Job(NamedTuple):
    """All of one product's launch but its `Call`."""

    kernel: compiler.Kernel
    last: bytes  # the words that follow the call's
    parts: int
    scratch: int  # bytes for each part
    weight: Any  # whose addresses are in `last`


def job_for(
    runtime: Runtime,
    precision: Precision,
    tiling: Tiling,
    weight: Any,
    rows: int,
    leftover: int,
    parts: int,
) -> Job:
    """The product for one packed weight and `rows + leftover` rows, on about `parts` threads."""
    batches = tiling.batches(rows)
    wanted = tiling.chunks(batches, parts)
    chunks = max(
        ceil_div(weight.row_blocks, tiling.row_blocks or weight.row_blocks),
        min(wanted, weight.row_blocks),
    )
    widest = ceil_div(ceil_div(rows, tiling.grain), batches) * tiling.grain
    line = tiling.line or round_up(weight.column_blocks * weight.depth, LINE_PADDING) + LINE_PADDING
    last_rows = tiling.last_rows or tiling
    leftover_at = widest * line
    sums_at = leftover_at + leftover * line
    spare_at = sums_at + max(widest * tiling.sums, leftover * last_rows.sums)
    stride = spare_at + round_up(max(tiling.spare, last_rows.spare), GROUP)
    places = leftover_at, sums_at, spare_at, stride
    split = Split(rows, leftover, batches, chunks, line, *places, tiling.bypasses)

    kernel = compiler.load(tiling.recipe, runtime.target, precision, *tiling.settings)
    parts = even_parts(batches * chunks, parts, runtime.thread_count())
    size = stride * precision.summed.itemsize
    return Job(kernel, words(*split, *weight), parts, size, weight)


def bind(runtime: Runtime, job: Job, geometry: tuple[int, ...] = ()) -> Product:
    """A function that takes the fields of a `Call`, but for the geometry and the scratch.

    The caller has checked the operands' shapes, and keeps them alive.
    """
    launch = runtime.threads.launcher(job.kernel, job.last, job.parts, runtime.thread_count())
    table, size = np.array(geometry, np.int64), job.parts * job.scratch
    table_at = table.ctypes.data if geometry else 0

    def product(
        x: int,
        y: int,
        bias: int,
        in_place: int,
        scale: int = 0,
        residual: int = 0,
        rectifies: bool = False,
        _alive: Any = (job, table),
    ) -> None:
        scratch, _owner = memory.scratch(size)
        launch(pack_call(x, y, bias, in_place, table_at, scratch, scale, residual, rectifies))

    return product
