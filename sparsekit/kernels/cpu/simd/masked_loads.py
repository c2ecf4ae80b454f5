"""Read only some lanes of a vector, where the others may lie outside any buffer."""

from llvmlite import ir

from ..jit.control import when
from ..jit.instructions import choose
from ..jit.target import Target
from ..jit.tracer import I32, I64, Pointer, Value, Variable, builder, call, constant


def masked_read(
    target: Target, start: Pointer, mask: Value, buffer: tuple[Pointer, Pointer]
) -> Value:
    """The vector at `start`, with zeros where `mask` is false.

    `buffer` is the start and the end of the memory that holds the lanes which are wanted. Without
    AVX-512 a masked load is slow, so it is used only where a whole one would leave that.
    """
    kind = ir.VectorType(start.element, mask.llvm.type.count)
    if target.name == "avx512":
        return _masked_load(start, mask, kind)
    first, end = (_address(each) for each in buffer)
    is_outside = (_address(start) < first) | (_address(start + kind.count) > end)
    vector = Variable(Value(constant(kind, 0)))
    with when(is_outside ^ 1):
        vector.set(choose(mask, start.read(kind), 0))
    with when(is_outside):
        vector.set(_masked_load(start, mask, kind))
    return Value(vector.llvm)


def _masked_load(start: Pointer, mask: Value, kind: ir.VectorType) -> Value:
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    return call(name, kind, start.to(kind).llvm, I32(1), mask.llvm, constant(kind, 0))


def _address(pointer: Pointer) -> Value:
    return Value(builder().ptrtoint(pointer.llvm, I64))
