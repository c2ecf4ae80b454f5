"""The loops and branches of a traced function that remain at run time."""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from .tracer import I32, Value, Variable, builder, raw

LOOP_ALIGNMENT = 64  # bytes. At 16 or 32, a few loops fall badly and lose 10 to 12% on Zen 3.


def span(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """A loop at run time. LLVM leaves it as written, neither unrolled nor vectorised."""
    index, end = Variable(start), Value(raw(stop))
    for _ in repeat(lambda: index < end):
        yield Value(index.llvm)
        index.set(index + step)


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop at run time."""
    emit = builder()
    body, after = emit.append_basic_block("repeat"), emit.append_basic_block("repeat.end")
    emit.cbranch(condition().llvm, body, after)
    emit.position_at_end(body)
    yield
    emit.cbranch(condition().llvm, body, after).set_metadata("llvm.loop", _as_written(emit.module))
    emit.position_at_end(after)


def _as_written(module: ir.Module) -> ir.MDValue:
    hints = [
        module.add_metadata(["llvm.loop.align", I32(LOOP_ALIGNMENT)]),
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.vectorize.width", I32(1)]),
        module.add_metadata(["llvm.loop.interleave.count", I32(1)]),
    ]
    loop = ir.MDValue(module, hints, name=str(len(module.metadata)))
    loop.operands = (loop, *hints)  # LLVM knows a loop's metadata by its reference to itself
    return loop


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """A branch at run time."""
    with builder().if_then(condition.llvm):
        yield


def cases(value: Value, last: int) -> Iterator[int]:
    """Emit the body once for each number from 1 to `last`, and run the one that `value` equals."""
    for number in range(1, last + 1):
        with when(value.equals(number)):
            yield number


def each_way(can_hold: bool, condition: Value) -> Iterator[bool]:
    """Emit the body for where `condition` holds (True), if it ever can, and for the rest."""
    if not can_hold:
        yield False
        return
    with when(condition):
        yield True
    with when(condition ^ 1):
        yield False
