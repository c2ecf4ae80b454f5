"""How a kernel receives its arguments.

OpenMP hands each thread one pointer, so every kernel is `void kernel(int64 *job)`. A job is the
words of each argument, then those of the team. An argument is a named tuple of integers and
arrays; inside a kernel, the same tuple holds integers and pointers.
"""

import itertools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .tracer import CACHE_LINE, I32, I64

# An ndarray in Python, a C pointer in numba code, and a `trace.Pointer` in a tile.
Buffer: TypeAlias = Any
# An int in Python and in numba code, and a `trace.Value` in a tile.
Count: TypeAlias = Any

JOB = types.CPointer(types.int64)


COUNTER_STRIDE = CACHE_LINE // 8


class Team(NamedTuple):
    """The threads that share a job. See `schedule.py` for how they divide it."""

    part: Count  # which one this thread is
    parts: Count
    taken: Buffer  # int64, COUNTER_STRIDE apart: how many units of each part are taken
    # The word after the first of those counts the units that are finished.


def team_words(parts: int, thread_number: int = 0) -> bytes:
    """The end of a job: the team's size, then room for a ticket and a counter for each part.

    `thread_number` is the address of omp_get_thread_num. Without it, threads draw tickets.
    """
    return words(parts, thread_number) + bytes((parts + 1) * CACHE_LINE)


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
    team = record(Team, taken=np.int64)
    result = types.Tuple([team, *records])

    def generate(context: Any, emit: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        places = (emit.gep(args[0], [I64(i)]) for i in itertools.count())
        arguments = []
        for kind in records:
            fields = [
                emit.inttoptr(emit.load(place), context.get_value_type(field))
                if isinstance(field, types.CPointer)
                else emit.load(place)
                for field, place in zip(kind, places, strict=False)
            ]
            arguments.append(context.make_tuple(emit, kind, fields))
        parts, thread_number, ticket = (
            emit.load(next(places)),
            emit.load(next(places)),
            next(places),
        )
        own = Team(
            _own_part(emit, thread_number, ticket), parts, emit.gep(ticket, [I64(COUNTER_STRIDE)])
        )
        return context.make_tuple(emit, result, [context.make_tuple(emit, team, own), *arguments])

    return intrinsic(lambda _, job: (result(JOB), generate))


def _own_part(emit: ir.IRBuilder, thread_number: ir.Value, ticket: ir.Value) -> ir.Value:
    part = cgutils.alloca_once(emit, I64)
    with emit.if_else(emit.icmp_signed("!=", thread_number, I64(0))) as (in_openmp, otherwise):
        with in_openmp:
            query = emit.inttoptr(thread_number, ir.FunctionType(I32, []).as_pointer())
            emit.store(emit.sext(emit.call(query, []), I64), part)
        with otherwise:
            emit.store(emit.atomic_rmw("add", ticket, I64(1), "monotonic"), part)
    return emit.load(part)


def _at(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, emit, __, args: emit.gep(args[0], [args[1]])


at: Callable[[Buffer, int], Buffer] = intrinsic(_at)
"""`pointer + offset` in numba code, counted in elements."""
