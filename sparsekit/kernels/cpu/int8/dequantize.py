"""Multiply a matrix of codes by the scales of its rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..frame.traversal import row_kernel
from ..jit.control import span
from ..jit.job import Buffer, Count, record
from ..jit.target import Precision, Target
from ..jit.tracer import I8, Value, builder, tile
from ..simd.floats import Simd


class Dequantization(NamedTuple):
    n_out: Count
    n_in: Count
    codes: Buffer  # C-contiguous
    scales: Buffer
    values: Buffer  # the result, likewise


def dequantize(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = Simd(target, precision)

    @tile
    def scale_row(job: Dequantization, row: Value) -> None:
        codes, values = job.codes + row * job.n_in, job.values + row * job.n_in
        in_vectors = job.n_in & -simd.lanes
        for first, end, lanes in (0, in_vectors, simd.lanes), (in_vectors, job.n_in, 1):
            scale = simd.lane(simd.splat(job.scales + row), 0, lanes)
            for column in span(first, end, lanes):
                some = (codes + column).read(ir.VectorType(I8, lanes))
                floats = Value(builder().sitofp(some.llvm, scale.llvm.type))
                simd.store(values + column, floats * scale)

    def visit(given: tuple, row: int) -> None:
        scale_row(given[0], row)

    kinds = {"codes": np.int8, "scales": np.float32, "values": precision.stored}
    return row_kernel(visit, record(Dequantization, **kinds))
