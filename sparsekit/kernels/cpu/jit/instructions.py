"""The instructions of a traced function that Python has no operator for."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from .tracer import CACHE_LINE, I1, I8, I32, I64, Pointer, Value, builder, hidden, raw


def choose(condition: Value, yes: Value | int, no: Value | int) -> Value:
    """`yes if condition else no`, lane by lane and without a branch."""
    kind = next((value.llvm.type for value in (yes, no) if isinstance(value, Value)), I64)
    return Value(builder().select(condition.llvm, raw(yes, kind), raw(no, kind)))


def either(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(choose(condition, yes, no).llvm, yes.element)


def least(left: Value, right: Value | int) -> Value:
    return choose(left < right, left, right)


def greatest(left: Value, right: Value | int) -> Value:
    return choose(left > right, left, right)


def shuffle(left: Value, right: Value | None, lanes: Sequence[int]) -> Value:
    """A vector of the chosen lanes. Those of `right` are numbered after those of `left`."""
    order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return Value(
        builder().shuffle_vector(left.llvm, (left if right is None else right).llvm, order)
    )


def joined(vectors: Sequence[Value]) -> Value:
    """Equal vectors end to end. Their number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return shuffle(low, high, range(2 * low.llvm.type.count))


def constant_table(name: str, entries: Callable[[], bytearray]) -> Pointer:
    """The start of a table of bytes that is part of the kernel. `entries` is called only once."""
    module = builder().module
    if name not in module.globals:
        content = entries()
        table = ir.GlobalVariable(module, ir.ArrayType(I8, len(content)), name)
        table.initializer = ir.Constant(table.value_type, content)
        table.linkage, table.global_constant, table.align = "internal", True, CACHE_LINE
    return Pointer(builder().bitcast(module.globals[name], I8.as_pointer()), I8)


def count_ones(word: Value) -> Value:
    return Value(builder().ctpop(word.llvm))


def lowest_one(word: Value) -> Value:
    """The position of the lowest set bit. `word` must not be zero."""
    return Value(builder().cttz(word.llvm, I1(1)))


def opaque(pointer: Pointer) -> Pointer:
    """The same address, worked out once into a register of its own.

    LLVM would fold the sum into each load as base + index, and Intel cores split an arithmetic
    instruction that is addressed that way in two.
    """
    return Pointer(hidden(pointer, "r").llvm, pointer.element)


def align_stack() -> None:
    """Make vectors that spill from registers lie on cache lines. It costs the frame's register."""
    slot = cgutils.alloca_once(builder(), I8)
    slot.align = CACHE_LINE
    builder().asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)
