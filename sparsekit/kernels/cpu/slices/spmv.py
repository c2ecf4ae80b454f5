"""A sliced matrix times a vector. Each lane sums a row of its own, unless the row is long."""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ..csr.frame import STREAM_AHEAD
from ..jit import compiler
from ..jit.control import span
from ..jit.instructions import choose
from ..jit.job import Buffer, Count, Team, reader, record, words
from ..jit.runtime import Runtime
from ..jit.schedule import each_unit
from ..jit.target import PRECISIONS, Precision, Target
from ..jit.threads import caller
from ..jit.tracer import Value, Variable, tile
from ..simd.floats import Simd
from .layout import HEIGHT, Sliced, Slices, slices_record

WORTH_WAKING = 32  # units, for a thread that sleeps
_addresses = struct.Struct("2q").pack


class Vectors(NamedTuple):
    b: Buffer
    y: Buffer
    units: Count


def one_column(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    places, bits = range(0, HEIGHT, simd.lanes), ir.IntType(8 * precision.itemsize)

    def sum_slice(a: Slices, number: Value, b: Buffer, is_band: bool) -> list[Value]:
        sums = [Variable(simd.zero) for _ in places]
        for step in span(a.offsets[number], a.offsets[number + 1]):
            values = a.values + step * HEIGHT
            (values + STREAM_AHEAD).prefetch(size=HEIGHT * precision.itemsize)
            if not is_band:
                (a.columns + (step * HEIGHT + STREAM_AHEAD)).prefetch()
            for total, lane in zip(sums, places, strict=True):
                if is_band:
                    found = simd.load(b + a.columns[step] + lane)
                else:
                    found = simd.lookup(b, None)(a.columns + (step * HEIGHT + lane))
                own = simd.load(values + lane)
                # Zero times an Inf or a NaN would not be zero.
                is_padding = own.view(ir.VectorType(bits, simd.lanes)).equals(0)
                total += own * choose(is_padding, simd.zero, found)
        return [Value(total.llvm) for total in sums]

    @tile
    def multiply(team: Team, call: Vectors, bands: Slices, short: Slices, long: Slices) -> None:
        for unit in each_unit(team, call.units):
            for number in span(bands.cuts[unit], bands.cuts[unit + 1]):
                for total, lane in zip(sum_slice(bands, number, call.b, True), places, strict=True):
                    (call.y + bands.rows[number] + lane).write(total)
            for number in span(short.cuts[unit], short.cuts[unit + 1]):
                sums = sum_slice(short, number, call.b, False)
                for lane, row in enumerate((short.rows + number * HEIGHT).several(HEIGHT)):
                    (call.y + row).write(simd.lane(sums[lane // simd.lanes], lane % simd.lanes))
            for number in span(long.cuts[unit], long.cuts[unit + 1]):
                total = functools.reduce(Value.__add__, sum_slice(long, number, call.b, False))
                (call.y + long.rows[number]).write(simd.totals(total))

    vectors = record(Vectors, b=precision.summed, y=precision.summed)
    arguments = reader(vectors, *[slices_record(precision.stored)] * len(Sliced._fields))

    def kernel(job: Any) -> None:
        team, call, bands, short, long = arguments(job)
        multiply(team, call, bands, short, long)

    return kernel


def load(runtime: Runtime, dtype: str) -> compiler.Kernel:
    return compiler.load(one_column, runtime.target, PRECISIONS[dtype])


def bind(runtime: Runtime, sliced: Sliced, dtype: str) -> Callable[[int, int], object]:
    """A function of the addresses of b and y. The caller keeps the matrix alive."""
    kernel, units, team = load(runtime, dtype), len(sliced.bands.cuts) - 1, runtime.thread_count()
    matrix = words(units, *(array for kind in sliced for array in kind))
    run = runtime.threads.launcher(kernel, matrix, min(units, team), team)
    alone = runtime.threads.launcher(kernel, matrix, 1, team)
    beside_numpy = run if units >= WORTH_WAKING else alone
    return lambda b, y: (beside_numpy if caller.uses_numpy else run)(_addresses(b, y))
