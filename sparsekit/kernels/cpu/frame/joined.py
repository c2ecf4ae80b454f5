"""Several products with one x, in one launch.

A thread that finds no unit left in one product goes on to the next, so threads wait for each other
only once. The job is `Shared`, each bias's address, each `Member`, and then the members' own jobs.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from ..jit import compiler
from ..jit.control import span
from ..jit.job import Count, team_words, words
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..jit.tracer import CACHE_LINE, I64, Pointer, builder, tile
from . import memory
from .blocks import round_up
from .operands import Call
from .product import Job, pack_call

Joined = Callable[[Any, Sequence[Any], Any], None]


class Shared(NamedTuple):
    x: Count
    y: Count
    scratch: Count
    members: Count


class Member(NamedTuple):
    kernel: Count
    word: Count  # at which its own job starts
    y: Count  # bytes from the shared one
    scratch: Count


def in_turn(_: Target) -> Callable[[Any], None]:
    @tile
    def run_each(job: Pointer) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer()]).as_pointer()
        shared, biases = _read(Shared, job), job + len(Shared._fields)
        for number in span(0, shared.members):
            member = _read(Member, biases + shared.members + number * len(Member._fields))
            own, scratch = job + member.word, shared.scratch + member.scratch
            bias = (biases + number).read(I64)
            call = {"x": shared.x, "y": shared.y + member.y, "bias": bias, "scratch": scratch}
            for name, address in call.items():  # every thread writes the same
                (own + Call._fields.index(name)).write(address)
            builder().call(builder().inttoptr(member.kernel.llvm, kind), [own.llvm])

    def kernel(job: Any) -> None:
        run_each(job)

    return kernel


def _read(kind: Any, start: Pointer) -> Any:
    return kind(*((start + i).read(I64) for i in range(len(kind._fields))))


def bind(
    runtime: Runtime, jobs: Sequence[Job], starts: Sequence[int], in_place: Sequence[int]
) -> Joined:
    """A function of x, the biases (or none), and one buffer for all the results.

    Each of those has a `data_ptr`. `starts` are the bytes from the buffer's start to each result's,
    and `in_place` are the addresses of the weights that are read in place.
    """
    parts, size, header = max(job.parts for job in jobs), 0, list[int]()
    word, members = len(Shared._fields) + len(jobs) * (1 + len(Member._fields)), []
    for job, start, weight in zip(jobs, starts, in_place, strict=True):
        header += Member(job.kernel.address, word, start, size)
        members.append(pack_call(0, 0, 0, weight, 0, 0, 0, 0, 0) + job.last + team_words(parts))
        word += len(members[-1]) // 8
        size += round_up(parts * job.scratch, CACHE_LINE)
    kernel, last = compiler.load(in_turn, runtime.target), words(*header) + b"".join(members)
    launch = runtime.threads.launcher(kernel, last, parts, runtime.thread_count())
    count, none = len(jobs), (0,) * len(jobs)
    pack = struct.Struct(f"{len(Shared._fields) + count}q").pack

    def products(x: Any, biases: Sequence[Any], y: Any, _alive: object = jobs) -> None:
        scratch, _owner = memory.scratch(size)
        addresses = [each.data_ptr() for each in biases] if biases else none
        launch(pack(x.data_ptr(), y.data_ptr(), scratch, count, *addresses))

    return products
