"""Tell quickly whether floats hold any Inf or NaN."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..frame import memory
from ..frame.traversal import flat_kernel
from ..jit import compiler
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target
from .zeros import all_but_sign

RUN = 1 << 14  # elements that one thread takes at a time
BYTES_FOR_A_THREAD = 1 << 17
INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


class Floats(NamedTuple):
    size: Count
    infinity: Count  # its bits. Without their sign, those of NaN are greater, and all others less.
    values: Buffer
    found: Buffer  # a byte, which is set if there is one


_job = struct.Struct(f"{len(Floats._fields)}q").pack


def bind(runtime: Runtime, dtype: str, size: int) -> Callable[[int], bool]:
    """A function that takes the address of so many floats, and says whether all are finite."""
    infinity = INFINITY[dtype]
    bits = np.dtype(f"u{(infinity.bit_length() + 1) // 8}")
    team = runtime.thread_count()
    parts = max(1, min(team, size * bits.itemsize // BYTES_FOR_A_THREAD))
    kernel = compiler.load(find_nonfinite, runtime.target, bits)
    launch = runtime.threads.launcher(kernel, b"", parts, team)

    def are_finite(values: int) -> bool:
        address, found = memory.scratch(1)
        found[0] = 0
        launch(_job(size, infinity, values, address))
        return not found[0]

    return are_finite


def find_nonfinite(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    narrow, kept = bits.type, all_but_sign(bits)

    def search_run(floats: Floats, first: int, size: int) -> None:
        values, largest = at(floats.values, first), narrow(0)
        for i in range(size):
            largest = max(largest, narrow(values[i] & kept))
        if largest >= narrow(floats.infinity):
            floats.found[0] = 1

    return flat_kernel(search_run, RUN, record(Floats, values=bits, found=np.uint8))
