"""AVX2: look 32 numbers up at once in a small table, a byte of each at a time.

A *plane* holds the same byte of 16 consecutive numbers, so one byte shuffle can search it. The
planes of each run of 16 are stored XORed with those of the run before. An index takes part in the
shuffle of every run up to its own, and the XOR of what it finds there is its own run's byte.
"""

import itertools

from llvmlite import ir

from ..jit.instructions import joined, shuffle
from ..jit.tracer import I8, I16, I32, Pointer, Value, call, constant
from . import half_precision
from .floats import Simd, shuffle_bytes

RUN = 16
AT_ONCE = 32
_BYTES = ir.VectorType(I8, AT_ONCE)


def planes_pay(simd: Simd, size: int) -> bool:
    """Whether they beat loading lane by lane, which costs the same for a table of any size.

    On Zen 3 they do up to 256 bytes, and at 512 take a quarter longer.
    """
    is_able = simd.target.name == "avx2" and simd.precision.itemsize < 8
    return is_able and size * simd.precision.itemsize <= 256


class Planes:
    """`size` float32 numbers, each of which the kernel's stored format can hold exactly."""

    def __init__(self, simd: Simd, table: Pointer, size: int) -> None:
        self._simd = simd
        runs = [self._split(table + first) for first in range(0, size, RUN)]
        self._runs = [runs[0]] + [
            [own ^ earlier for own, earlier in zip(run, before, strict=True)]
            for before, run in itertools.pairwise(runs)
        ]

    def find(self, indices: Pointer) -> list[Value]:
        """The numbers at the next 32 one-byte indices, as four vectors."""
        simd, wanted = self._simd, indices.read(_BYTES)
        if simd.precision.name != "float16":  # the order that interleaving will undo
            wanted = self._evens_first(wanted)
        found = [shuffle_bytes(simd.target, plane, wanted) for plane in self._runs[0]]
        for run in self._runs[1:]:
            wanted = simd.in_register(wanted - RUN)
            found = [
                byte ^ shuffle_bytes(simd.target, plane, wanted)
                for byte, plane in zip(found, run, strict=True)
            ]
        return self._whole(found)

    def _evens_first(self, indices: Value) -> Value:
        """The even runs of four bytes, and then the odd ones."""
        kind, order = ir.VectorType(I32, 8), [0, 2, 4, 6, 1, 3, 5, 7]
        if self._simd.target.is_emulated:
            return shuffle(indices.view(kind), None, order).view(_BYTES)
        # Hidden, or LLVM would make two shuffles of this one, which is 5% slower on Zen 3.
        places = self._simd.in_register(Value(ir.Constant(kind, order)))
        return call("llvm.x86.avx2.permd", kind, indices.view(kind).llvm, places.llvm).view(_BYTES)

    def _split(self, numbers: Pointer) -> list[Value]:
        """A run's planes, from the least significant. Each fills both halves of its vector."""
        simd, size = self._simd, self._simd.precision.itemsize
        vectors = [simd.load(numbers + i) for i in range(0, RUN, simd.lanes)]
        if simd.precision.name == "float16":
            vectors = [half_precision.narrow(each, simd.precision, simd.target) for each in vectors]
        width = 2 if simd.precision.name == "float16" else 4
        run = joined(vectors).view(ir.VectorType(I8, RUN * width))
        return [
            shuffle(run, None, [i % RUN * width + byte for i in range(AT_ONCE)])
            for byte in range(width - size, width)
        ]

    def _whole(self, found: list[Value]) -> list[Value]:
        """Put numbers together from their bytes."""
        simd, tops = self._simd, _interleaved(found[-2], found[-1], I8)
        if simd.precision.name == "float16":
            halves = [each.view(ir.VectorType(I16, 16)) for each in tops]
            parts = [simd.lane(each, first, 8) for first in (0, 8) for each in halves]
            return [half_precision.widen(each, simd.precision, simd.target) for each in parts]
        bottoms = [Value(constant(_BYTES, 0))] * 2
        if len(found) == 4:
            bottoms = _interleaved(found[0], found[1], I8)
        return [
            each.view(simd.vector)
            for bottom, top in zip(bottoms, tops, strict=True)
            for each in _interleaved(bottom, top, I16)
        ]


def _interleaved(left: Value, right: Value, element: ir.IntType) -> list[Value]:
    """x86's two unpacking instructions, which alternate elements within each 16 bytes."""
    count = AT_ONCE * 8 // element.width
    kind, half = ir.VectorType(element, count), count // 2
    places = [i // half * half + i % half // 2 + i % 2 * count for i in range(count)]
    return [
        shuffle(left.view(kind), right.view(kind), [place + first for place in places])
        for first in (0, half // 2)
    ]
