"""How a kernel receives its arguments.

OpenMP hands each thread one pointer, so every kernel is `void kernel(int64 *job)`. A job is the
words of a `Team`, then those of each argument. An argument is a named tuple of integers and
arrays; inside a kernel, the same tuple holds integers and pointers.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .trace import I32, I64

# An ndarray in Python, a C pointer in numba code, and a `trace.Pointer` in a tile.
Buffer: TypeAlias = Any
# An int in Python and in numba code, and a `trace.Value` in a tile.
Count: TypeAlias = Any

JOB = types.CPointer(types.int64)


class Team(NamedTuple):
    """The threads that share a job. See `schedule.py` for how they divide it."""

    part: Count  # which one this thread is
    parts: Count
    taken: Buffer  # int64, a cache line apart: how many units of each part are taken; starts at 0
    thread_number: Count  # address of omp_get_thread_num, which then overrides `part`; or 0


def words(*values: int | np.ndarray) -> bytes:
    """Encode integers and array addresses. The caller keeps the arrays alive."""
    numbers = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in values]
    return struct.pack(f"{len(numbers)}q", *numbers)


def record(shape: type[tuple], **arrays: Any) -> types.Type:
    """The numba type of a named tuple, given the dtypes of the fields that are arrays."""
    fields = [
        types.CPointer(numba.from_dtype(np.dtype(arrays[name]))) if name in arrays else types.int64
        for name in shape._fields  # type: ignore[attr-defined]
    ]
    return types.BaseTuple.from_types(fields, shape)


def reader(*records: types.Type) -> Callable[[Any], Any]:
    """A numba function from a job to `(team, *arguments)`."""
    kinds = [record(Team, taken=np.int64), *records]
    result = types.Tuple(kinds)

    def generate(context: Any, emit: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        loaded = [emit.load(emit.gep(args[0], [I64(i)])) for i in range(sum(map(len, kinds)))]
        loaded[0] = _own_part(emit, Team(*loaded[: len(Team._fields)]))
        remaining, members = iter(loaded), []
        for kind in kinds:
            fields = [
                emit.inttoptr(next(remaining), context.get_value_type(field))
                if isinstance(field, types.CPointer)
                else next(remaining)
                for field in kind
            ]
            members.append(context.make_tuple(emit, kind, fields))
        return context.make_tuple(emit, result, members)

    return intrinsic(lambda _, job: (result(JOB), generate))


def _own_part(emit: ir.IRBuilder, team: Team) -> ir.Value:
    part = cgutils.alloca_once_value(emit, team.part)
    with emit.if_then(emit.icmp_signed("!=", team.thread_number, I64(0))):
        query = emit.inttoptr(team.thread_number, ir.FunctionType(I32, []).as_pointer())
        emit.store(emit.sext(emit.call(query, []), I64), part)
    return emit.load(part)


def _at(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, emit, __, args: emit.gep(args[0], [args[1]])


at: Callable[[Buffer, int], Buffer] = intrinsic(_at)
"""`pointer + offset` in numba code, counted in elements."""
