"""Several products with one x, in one launch.

A thread that finds no unit left in one product goes on to the next, so threads wait for each other
only once. The job is the number of products, then each one's kernel and the word at which its own
job starts, and then those jobs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ..jit import compiler
from ..jit.control import span
from ..jit.job import team_words, words
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..jit.tracer import CACHE_LINE, I64, Pointer, builder, tile
from . import memory
from .blocks import round_up
from .operands import Call
from .product import Job, pack_call

Joined = Callable[[int, int, Sequence[int]], None]


def in_turn(_: Target) -> Callable[[Any], None]:
    @tile
    def run_each(job: Pointer) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer()]).as_pointer()
        for number in span(0, (job + 0).read(I64)):
            entry = job + (number * 2 + 1)
            kernel = builder().inttoptr(entry.read(I64).llvm, kind)
            builder().call(kernel, [(job + (entry + 1).read(I64)).llvm])

    def kernel(job: Any) -> None:
        run_each(job)

    return kernel


def bind(
    runtime: Runtime, jobs: Sequence[Job], starts: Sequence[int], in_place: Sequence[int]
) -> Joined:
    """A function of the addresses of x, of one buffer for all the results, and of each bias.

    `starts` are the bytes from that buffer's start to each result's, and `in_place` are the
    addresses of the weights that are read in place.
    """
    parts, size, header = max(job.parts for job in jobs), 0, [len(jobs)]
    word, members = 1 + 2 * len(jobs), []
    for job, start, weight in zip(jobs, starts, in_place, strict=True):
        last = job.last + team_words(parts)
        header += [job.kernel.address, word]
        members.append((start, weight, size, last))
        word += len(Call._fields) + len(last) // 8
        size += round_up(parts * job.scratch, CACHE_LINE)
    kernel, head = compiler.load(in_turn, runtime.target), words(*header)
    launch = runtime.threads.launcher(kernel, b"", parts, runtime.thread_count())

    def products(x: int, y: int, biases: Sequence[int], _alive: object = jobs) -> None:
        (scratch, _owner), job = memory.scratch(size), head
        for (start, weight, own, last), bias in zip(members, biases):  # noqa: B905 (it is slower)
            job += pack_call(x, y + start, bias, weight, 0, scratch + own, 0, 0, 0) + last
        launch(job)

    return products
