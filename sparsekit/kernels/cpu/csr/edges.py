"""The product with a matrix that is a list of edges, in any order. It runs on one thread."""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..frame import memory
from ..jit import compiler
from ..jit.job import Buffer, Count, at, reader, record
from ..jit.runtime import Runtime
from ..jit.target import Target

UNWEIGHTED, WEIGHTED, MEAN = range(3)


class Edges(NamedTuple):
    """Each edge adds its source's row of b, times its weight, to its target's row of y."""

    edges: Count
    stride: Count  # of the targets and of the sources
    targets: Buffer
    sources: Buffer
    kind: Count  # for MEAN, the kernel also sets each weight to one over its target's degree
    weights: Buffer
    height: Count  # of y
    width: Count  # the height of b
    columns: Count
    b: Buffer
    y: Buffer


class _Scratch(NamedTuple):
    numbers: Buffer  # int64: whether an index was out of range, and then each target's degree


_job = struct.Struct(f"{len(Edges._fields) + 1}q").pack


def scatter(_: Target, dtype: np.dtype, index: np.dtype) -> Callable[[Any], None]:
    floats = dict.fromkeys(["weights", "b", "y"], dtype)
    arguments = reader(
        record(Edges, targets=index, sources=index, **floats), record(_Scratch, numbers=np.int64)
    )
    one = dtype.type(1)

    def kernel(job: Any) -> None:
        _, a, scratch = arguments(job)
        scratch.numbers[0], degrees = 1, at(scratch.numbers, 1)
        for row in range(a.height):
            degrees[row] = 0
        for edge in range(a.edges):
            target, source = a.targets[edge * a.stride], a.sources[edge * a.stride]
            if not (0 <= target < a.height and 0 <= source < a.width):
                return
            degrees[target] += 1
        for place in range(a.height * a.columns):
            a.y[place] = 0
        for edge in range(a.edges):
            target, source = a.targets[edge * a.stride], a.sources[edge * a.stride]
            if a.kind == MEAN:
                a.weights[edge] = 1 / degrees[target]
            weight = one if a.kind == UNWEIGHTED else a.weights[edge]
            sums, row = at(a.y, target * a.columns), at(a.b, source * a.columns)
            for column in range(a.columns):
                sums[column] += weight * row[column]
        scratch.numbers[0] = 0

    return kernel


@functools.cache
def bind(runtime: Runtime, itemsize: int, index_bytes: int) -> Callable[[Edges], bool]:
    """The kernel for floats of this size. It says whether every index was in range."""
    dtypes = np.dtype(f"f{itemsize}"), np.dtype(f"i{index_bytes}")
    run = runtime.threads.launcher(compiler.load(scatter, runtime.target, *dtypes), b"", 1, 1)

    def launch(edges: Edges) -> bool:
        address, owner = memory.scratch(8 * (1 + edges.height))
        run(_job(*edges, address))
        return not owner[0]

    return launch
