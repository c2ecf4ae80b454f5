"""The operands of one product, and the pieces of code that read and copy them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from ..jit.control import span
from ..jit.job import Buffer, Count, record
from ..jit.target import Precision
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd


class Call(NamedTuple):
    """The addresses for y = x · weightᵀ + bias. All the operands are contiguous.

    With a `scale`, it is y = x · weightᵀ * scale + bias + residual, which may then be rectified.
    """

    x: Buffer
    y: Buffer
    bias: Buffer  # or null
    weight: Buffer  # null, unless it is read in place
    geometry: Buffer  # null, unless x and y are images
    scratch: Buffer
    scale: Buffer  # for each output, in the format of the sums; or null
    residual: Count  # bytes from y to an array like it; or 0
    rectifies: Count


class Split(NamedTuple):
    """How a product is cut into units: a batch of input rows times a chunk of row blocks."""

    rows: Count  # in all the batches
    leftover: Count  # further rows, which go with the last batch, by another method
    batches: Count
    chunks: Count
    line: Count  # scratch for one row of x, padded to whole column blocks and a little more
    leftover_at: Count  # a thread's scratch holds a batch, the leftover rows, sums and spare room
    sums_at: Count
    spare_at: Count
    scratch_stride: Count
    bypasses: Count  # see `Tiling`


class Unit(NamedTuple):
    """One thread's present piece of work."""

    first_row: Count
    rows: Count
    first_row_block: Count
    end_row_block: Count
    line: Count
    inputs: Buffer
    sums: Buffer
    spare: Buffer
    subnormals: Count  # non-zero if bfloat16 dot products would flush any input to zero
    bypasses: Count


def call_record(precision: Precision) -> types.Type:
    operands = dict.fromkeys(["x", "y", "bias", "weight"], precision.stored)
    summed = dict.fromkeys(["scratch", "scale"], precision.summed)
    return record(Call, **operands, **summed, geometry=np.int64)


def clear(simd: Simd, target: Pointer, count: Value | int) -> None:
    """Zero `count` numbers, a whole number of vectors."""
    for i in span(0, count, simd.lanes):
        simd.store(target + i, simd.zero)


def copy(simd: Simd, source: Pointer, target: Pointer, count: Value) -> None:
    """Copy exactly `count` stored numbers, as they are or into the summed format."""
    for i, lanes in pieces(count, simd.lanes):
        move(simd, source + i, target + i, lanes)


def move(simd: Simd, source: Pointer, target: Pointer, lanes: int) -> None:
    """`copy` for one vector, or part of one."""
    if source.element == target.element:
        target.write(source.read(ir.VectorType(source.element, lanes)))
    else:
        simd.store(target, simd.load(source, lanes))


def pieces(count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Emit a loop over whole vectors of `lanes`, and then one over the numbers that are left."""
    whole = count & -lanes
    yield from ((i, lanes) for i in span(0, whole, lanes))
    yield from ((i, 1) for i in span(whole, count))


def widened(simd: Simd, values: Pointer, count: Value | int, spare: Pointer) -> Pointer:
    """Values that can be broadcast straight from memory: 16-bit ones are converted into `spare`."""
    if simd.precision.itemsize > 2:
        return values
    for i in span(0, count, simd.lanes):
        simd.store(spare + i, simd.load(values + i))
    return spare


def load_rows(simd: Simd, call: Call, weight: Any, unit: Unit) -> Value:
    """Copy a batch of x, one row to each `unit.line`, padded with zeros to whole column blocks.

    It returns the value for `unit.subnormals`.
    """
    whole, padded = weight.n_in & -simd.lanes, weight.column_blocks * weight.depth
    subnormals = Variable(0)
    for row in span(0, unit.rows):
        target = simd.held(unit.inputs) + row * unit.line
        clear(simd, target + whole, padded - whole)
        copy(simd, call.x + (unit.first_row + row) * weight.n_in, target, weight.n_in)
        subnormals += simd.count_subnormals(target, padded)
    return subnormals
