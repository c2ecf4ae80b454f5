"""The vector layer for bfloat16 dot products, in which each lane holds a pair of columns.

The instruction takes a subnormal operand for zero, which could put a result outside the error
bound. So a kernel looks for subnormals first, and if there are any, takes the pairs apart.
"""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from ..jit.control import span, when
from ..jit.instructions import choose, count_ones, least, shuffle
from ..jit.target import Precision, Target
from ..jit.tracer import I8, I16, I32, I64, Pointer, Value, Variable, builder, call, constant
from .floats import Simd, expand_lanes, pick_lanes, shuffle_bytes

SMALLEST_NORMAL = 0x0080  # as the bits of a bfloat16


class _Brain(ir.Type):
    """LLVM's bfloat16."""

    def _to_string(self) -> str:
        return "bfloat"


BRAIN = _Brain()  # llvmlite tells such types apart by identity


class SubnormalSearch:
    """A search for what `count_subnormals` counts, among operands that are in registers anyway."""

    def __init__(self, simd: Simd) -> None:
        self._is_needed = simd.per_lane > 1
        self._halves = ir.VectorType(I16, simd.columns)
        self._smallest = Variable(Value(constant(self._halves, SMALLEST_NORMAL)))

    def see(self, operand: Value) -> None:
        if self._is_needed:
            # Taking one away first turns a zero of either sign into the largest size.
            self._smallest.set(least(operand.view(self._halves) - 1 & 0x7FFF, self._smallest))

    def count(self) -> Value:
        """A number that is zero unless a subnormal has been seen."""
        found = (self._smallest < SMALLEST_NORMAL - 1).view(ir.IntType(self._halves.count))
        return count_ones(Value(builder().zext(found.llvm, I64)))


class PairSimd(Simd):
    """An operand is 32 bfloat16 numbers as they are stored, in a vector that is typed as sums."""

    per_lane = 2

    def __init__(self, target: Target, precision: Precision, is_exact: bool = False) -> None:
        super().__init__(target, precision)
        self.is_exact = is_exact
        self._brains = ir.VectorType(BRAIN, self.columns)
        self._halves = ir.VectorType(I16, self.columns)

    def ways(self, subnormals: Value) -> Iterator[Simd]:
        with when(subnormals.equals(0)):
            yield self
        with when(subnormals > 0):
            yield type(self)(self.target, self.precision, is_exact=True)

    def held(self, scratch: Pointer) -> Pointer:
        return scratch.to(I16)

    def operand(self, pointer: Pointer) -> Value:
        return pointer.read(self.vector)

    def splat_operand(self, pointer: Pointer) -> Value:
        return self.splat(pointer.to(self.scalar))

    def expand(self, values: Pointer, mask: Value) -> Value:
        return expand_lanes(self.target, values.read(self._halves), mask).view(self.vector)

    def add_products(self, total: Value, left: Value, right: Value) -> Value:
        if self.is_exact or self.target.is_emulated:
            for one, other in zip(self._apart(left), self._apart(right), strict=True):
                total = total + one * other
            return total
        pairs = [each.view(self._brains).llvm for each in (left, right)]
        return call("llvm.x86.avx512bf16.dpbf16ps.512", self.vector, total.llvm, *pairs)

    def count_subnormals(self, start: Pointer, count: Value) -> Value:
        search = SubnormalSearch(self)
        for i in span(0, count, self.columns):
            search.see((start + i).read(self._halves))
        return search.count()

    def _apart(self, pairs: Value) -> list[Value]:
        """Each lane's two numbers, in float32. An emulation loses subnormals, as it should."""
        words = pairs.view(ir.VectorType(I32, self.lanes))
        both = [words << 16, words & -0x10000]
        if not self.is_exact:
            both = [choose((each & 0x7F800000).equals(0), 0, each) for each in both]
        return [each.view(self.vector) for each in both]


class CoupleSimd(PairSimd):
    """`PairSimd`, for a panel whose columns are kept apart, as `frame/columns.py` describes."""

    couples_any_columns = True


def picking_order(target: Target, selectors: Value) -> Value:
    """For `pick_couples`. Each lane's low four bits name two of four numbers."""
    orders = [0x01000100 + (bits & 3) * 0x0202 + (bits >> 2) * 0x02020000 for bits in range(16)]
    table = ir.Constant(selectors.llvm.type, orders)
    if target.is_emulated:
        return pick_lanes(Value(table), selectors & 15)
    return call("llvm.x86.avx512.permvar.si.512", table.type, table, selectors.llvm)


def pick_couples(simd: Simd, four: Pointer, order: Value) -> Value:
    """An operand that has, in each lane, the two of four stored numbers that `order` names."""
    octets = ir.VectorType(I8, simd.target.vector_bytes)
    repeated = shuffle(four.read(ir.VectorType(I64, 1)), None, [0] * (octets.count // 8))
    return shuffle_bytes(simd.target, repeated.view(octets), order.view(octets)).view(simd.vector)


def has_subnormals(bits: np.ndarray) -> bool:
    """What `PairSimd.count_subnormals` tells a kernel, for an array of bfloat16 bit patterns."""
    sizes = bits - np.uint16(1) & np.uint16(0x7FFF)
    return bool(sizes.min(initial=SMALLEST_NORMAL) < SMALLEST_NORMAL - 1)


def has_pair_products(target: Target, precision: Precision) -> bool:
    """Whether bfloat16 dot products are to be used.

    They are twice as fast as float32's multiply-adds on Zen 4. They have never been timed on the
    Intel CPUs that have them, which are those with AMX, and so are left alone there.
    """
    is_able = target.name == "avx512" and target.has("avx512bf16", "avx512vbmi2")
    return precision.name == "bfloat16" and is_able and not target.has("amx-bf16")


def fastest_simd(target: Target, precision: Precision) -> Simd:
    """The vector layer for a kernel that can take its columns one or two to a lane."""
    return (PairSimd if has_pair_products(target, precision) else Simd)(target, precision)


def coupling_simd(target: Target, precision: Precision) -> Simd:
    """The vector layer for a kernel that can put any two of a panel's columns in a lane."""
    return (CoupleSimd if has_pair_products(target, precision) else Simd)(target, precision)
