"""Conversions between float32 and the 16-bit formats, on traced vectors."""

from llvmlite import ir

from ..jit.instructions import choose
from ..jit.target import Precision, Target
from ..jit.tracer import I16, I32, Value, builder, constant

F16, F32 = ir.HalfType(), ir.FloatType()
INFINITY = 0x7F800000
REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's
SMALLEST_NORMAL_HALF = REBIAS + (1 << 23)
HALF_OVERFLOW = (127 + 16) << 23
ONE_HALF = 126 << 23  # next to 0.5, float32 steps by 2^-24, as subnormal float16 does


def widen(halves: Value, precision: Precision, target: Target) -> Value:
    """A vector of uint16 bit patterns as float32, exactly."""
    count = halves.llvm.type.count
    floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count)
    if precision.name == "float16" and _converts_float16(target):
        return Value(builder().fpext(halves.view(ir.VectorType(F16, count)).llvm, floats))
    bits = Value(builder().zext(halves.llvm, words))
    if precision.name == "bfloat16":
        return (bits << 16).view(floats)
    digits = bits & 0x7FFF
    normal = (digits << 13) + REBIAS
    subnormal = ((digits + ONE_HALF).view(floats) - 0.5).view(words)
    size = choose(digits < 0x0400, subnormal, choose(digits < 0x7C00, normal, normal + REBIAS))
    return (size | (bits & 0x8000) << 16).view(floats)


def narrow(floats: Value, precision: Precision, target: Target) -> Value:
    """A float32 vector as uint16 bit patterns, rounded to nearest, ties to even."""
    count = floats.llvm.type.count
    halves, words = ir.VectorType(I16, count), ir.VectorType(I32, count)
    if precision.name == "float16" and _converts_float16(target):
        return Value(builder().fptrunc(floats.llvm, ir.VectorType(F16, count))).view(halves)
    bits = floats.view(words)
    size = bits & 0x7FFFFFFF
    if precision.name == "bfloat16":
        result = choose(size > INFINITY, 0x7FC0, _round_off(bits, 16))
    else:
        subnormal = (size.view(floats.llvm.type) + 0.5).view(words) - ONE_HALF
        finite = choose(size < SMALLEST_NORMAL_HALF, subnormal, _round_off(size - REBIAS, 13))
        beyond = choose(size > INFINITY, Value(constant(words, 0x7E00)), 0x7C00)
        result = choose(size < HALF_OVERFLOW, finite, beyond) | (bits >> 16) & 0x8000
    return Value(builder().trunc(result.llvm, halves))


def _round_off(bits: Value, places: int) -> Value:
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places


def _converts_float16(target: Target) -> bool:
    """Whether the CPU converts float16 itself. If not, LLVM calls a library that is not loaded."""
    return (target.is_arm or target.has("f16c")) and not target.is_emulated
