"""The vector layer for int8: all that differs between instruction sets in sums of byte products.

A *quad* is four bytes. A vector holds one quad in each 32-bit lane, and a dot product adds the
four products of two quads to that lane's sum.
"""

import functools

from llvmlite import ir

from ..jit.instructions import choose, constant_table, count_ones, greatest, joined, least, shuffle
from ..jit.target import Target
from ..jit.tracer import I1, I8, I16, I32, I64, Pointer, Value, Variable, builder, call, constant
from .floats import ZERO_BYTE, pick_lanes, shuffle_bytes

QUAD = 4
PAIR_LIMIT = 128  # 255 times this is the most that a 16-bit sum of two products can hold


class ByteSimd:
    """Vectors of bytes, and of their 32-bit sums, for one target."""

    def __init__(self, target: Target) -> None:
        self.target, self.size = target, target.vector_bytes
        self.lanes = self.size // QUAD
        self.octets, self.sums = ir.VectorType(I8, self.size), ir.VectorType(I32, self.lanes)
        self.zero = Value(constant(self.sums, 0))
        is_wide = target.name == "avx512"
        vnni = "avx512vnni" if is_wide else "avxvnni"
        self.has_vnni = target.name != "portable" and target.has(vnni)
        # x86 without VNNI first adds pairs of products in 16 bits, which saturate.
        self.adds_pairs = not self.has_vnni and (target.name != "portable" or target.has("ssse3"))
        self.has_sdot = target.is_arm and target.has("dotprod")
        self.has_expand = is_wide and target.has("avx512vbmi2")
        self.window = 64 if is_wide and target.has("avx512vbmi") else 16

    def load(self, pointer: Pointer) -> Value:
        return pointer.read(self.octets)

    def splat_quad(self, pointer: Pointer) -> Value:
        """Four bytes, in every lane."""
        quad = pointer.read(ir.VectorType(I32, 1))
        return shuffle(quad, None, [0] * self.lanes).view(self.octets)

    def add_unsigned_dots(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """Add the dot products of unsigned and signed quads. Only x86 has this.

        If `adds_pairs`, it is exact only while each pair of products fits in 16 bits.
        """
        if self.has_vnni and not self.target.is_emulated:
            name = f"llvm.x86.avx512.vpdpbusd.{self.size * 8}"
            # LLVM took these bytes as 32-bit lanes until version 22, and still upgrades that form.
            quads = [each.view(self.sums).llvm for each in (unsigned, signed)]
            return call(name, self.sums, sums.llvm, *quads)
        if self.target.is_emulated:
            pairs = _pair_sums(_widened(unsigned, I32, is_signed=False) * _widened(signed, I32))
            if self.adds_pairs:
                pairs = greatest(least(pairs, 2**15 - 1), -(2**15))
            return sums + _pair_sums(pairs)
        words = ir.VectorType(I16, self.size // 2)
        multiply, widen = {
            16: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
            32: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
            64: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        }[self.size]
        pairs = call(f"llvm.x86.{multiply}", words, unsigned.llvm, signed.llvm)
        return sums + call(f"llvm.x86.{widen}", self.sums, pairs.llvm, constant(words, 1))

    def add_signed_dots(self, sums: Value, left: Value, right: Value) -> Value:
        """Add the dot products of signed quads, exactly. No byte may be -128.

        On x86, `left` hands its signs to `right`, so it should be the one that is used more often.
        """
        if self.has_vnni or self.adds_pairs:
            return self.add_unsigned_dots(sums, _signed_as(left, left), self._signed(right, left))
        if self.has_sdot and not self.target.is_emulated:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return call(name, self.sums, sums.llvm, left.llvm, right.llvm)
        pairs = _pair_sums(_widened(left, I16) * _widened(right, I16))
        return sums + _pair_sums(_widened(pairs, I32))

    def load_positions(self, pointer: Pointer) -> Value:
        """A vector of places in a window. Below 16, two share a byte, half a vector apart."""
        if self.window > 16:
            return self.load(pointer)
        half = pointer.read(ir.VectorType(I32, self.lanes // 2))
        shifts = ir.Constant(self.sums, [0] * (self.lanes // 2) + [4] * (self.lanes // 2))
        return (joined([half, half]) >> Value(shifts)).view(self.octets) & 15

    def fetch(self, window: Pointer, positions: Value) -> Value:
        """`window[position]` in each byte. It reads all `self.window` bytes."""
        source = window.read(ir.VectorType(I8, self.window))
        if self.window == 16:
            return shuffle_bytes(self.target, joined([source] * (self.size // 16)), positions)
        if self.target.is_emulated:
            return pick_lanes(source, positions & 63)
        return call("llvm.x86.avx512.permvar.qi.512", self.octets, source.llvm, positions.llvm)

    def load_wide_positions(self, pointer: Pointer) -> tuple[Value, Value]:
        """Places in a window of 32 bytes, as an order for each half that skips the other's places.

        Their low four bits are stored as for `load_positions`. The fifth bits follow, in a word for
        each eight lanes: bit `8 * slot + lane`.
        """
        words = (pointer + self.size // 2).read(ir.VectorType(I32, max(self.lanes // 8, 1)))
        shifts = ir.Constant(self.sums, [7 - lane % 8 for lane in range(self.lanes)])
        by_lane = shuffle(words, None, [lane // 8 for lane in range(self.lanes)]) << Value(shifts)
        in_first = self.load_positions(pointer) | by_lane.view(self.octets) & ZERO_BYTE
        return in_first, in_first ^ ZERO_BYTE

    def fetch_wide(self, window: Pointer, positions: tuple[Value, Value]) -> Value:
        """As `fetch`, from 32 bytes. It is for targets whose own windows have 16."""
        return self.fetch(window, positions[0]) | self.fetch(window + 16, positions[1])

    def expand(self, values: Pointer, mask: Pointer, done: Variable) -> Value:
        """Spread `values[done:]` over the bytes whose bits are set in `mask`, and advance `done`.

        It reads up to a whole vector of values, however few are used.
        """
        if self.has_expand and not self.target.is_emulated:
            wanted, source = mask.read(I64), self.load(values + done)
            done += count_ones(wanted)
            bits, zeros = wanted.view(ir.VectorType(I1, 64)), constant(self.octets, 0)
            name = "llvm.x86.avx512.mask.expand.v64i8"
            return call(name, self.octets, source.llvm, zeros, bits.llvm)
        run = ir.VectorType(I8, 16)
        table = constant_table("expand_bytes", _expansion_orders)
        sources, firsts, seconds = [], [], []
        for byte in range(0, self.size // 8, 2):
            sources.append((values + done).read(run))
            firsts.append((table + mask[byte] * 16).read(run))
            seconds.append((table + (mask[byte + 1] + 256) * 16).read(run))
            done += count_ones((mask + byte).bits(16))
        return shuffle_bytes(self.target, joined(sources), joined(firsts) + joined(seconds))

    def _signed(self, values: Value, signs: Value) -> Value:
        """`values`, negated where `signs` is negative. Where that is zero, it may be anything."""
        if self.size == 64 or self.target.is_emulated:
            return _signed_as(values, signs)
        name = "avx2.psign.b" if self.size == 32 else "ssse3.psign.b.128"
        return call(f"llvm.x86.{name}", self.octets, values.llvm, signs.llvm)


@functools.cache
def byte_simd(target: Target) -> ByteSimd:
    """The vector layer for a target. Planning asks for it often."""
    return ByteSimd(target)


def _signed_as(values: Value, signs: Value) -> Value:
    return choose(signs < 0, Value(builder().neg(values.llvm)), values)


def _widened(vector: Value, element: ir.Type, is_signed: bool = True) -> Value:
    extend = builder().sext if is_signed else builder().zext
    return Value(extend(vector.llvm, ir.VectorType(element, vector.llvm.type.count)))


def _pair_sums(vector: Value) -> Value:
    count = vector.llvm.type.count
    return shuffle(vector, None, range(0, count, 2)) + shuffle(vector, None, range(1, count, 2))


def _expansion_orders() -> bytearray:
    """Two tables, by the first and by the second byte of a mask. Their sum spreads 16 values."""

    def order(bits: int) -> list[int]:
        return [(bits & (1 << i) - 1).bit_count() if bits >> i & 1 else ZERO_BYTE for i in range(8)]

    firsts = [order(bits) + [bits.bit_count()] * 8 for bits in range(256)]
    seconds = [[0] * 8 + order(bits) for bits in range(256)]
    return bytearray(byte for entry in firsts + seconds for byte in entry)
