"""The vector layer: all that differs between AVX-512, AVX2 and portable 128-bit code."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from ..jit.control import span, when
from ..jit.instructions import choose, constant_table, count_ones, opaque, shuffle
from ..jit.target import Precision, Target, lanes_of
from ..jit.tracer import (
    I1,
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    constant,
    hidden,
)
from ..jit.tuning import tuning_for
from . import half_precision

ZERO_BYTE = 0x80  # as the index in a byte shuffle, it gives zero on x86 and Arm alike


class Simd:
    """Vectors of sums for one target and precision. 16-bit data widens as it is loaded."""

    per_lane = 1  # columns in each lane of an operand
    couples_any_columns = False  # or only neighbours

    def __init__(self, target: Target, precision: Precision) -> None:
        self.target, self.precision, self.tuning = target, precision, tuning_for(target)
        self.lanes = lanes_of(target, precision)
        self.columns = self.lanes * self.per_lane
        self.scalar = ir.DoubleType() if precision.itemsize == 8 else ir.FloatType()
        self.vector = ir.VectorType(self.scalar, self.lanes)
        self.zero = Value(constant(self.vector, 0.0))

    def at_half_width(self) -> "Simd":
        """AVX-512's vectors at half their width."""
        return Simd(dataclasses.replace(self.target, features="+avx2,+fma,+f16c"), self.precision)

    def load(self, pointer: Pointer, count: int | None = None) -> Value:
        """A whole vector, or a shorter one of `count` lanes."""
        return self.widen(pointer.read(ir.VectorType(pointer.element, count or self.lanes)))

    def store(self, pointer: Pointer, vector: Value) -> None:
        is_half = pointer.element == I16
        pointer.write(
            half_precision.narrow(vector, self.precision, self.target) if is_half else vector
        )

    def held(self, scratch: Pointer) -> Pointer:
        """Scratch space, counting in the numbers that `operand` takes most quickly."""
        return scratch

    def operand(self, pointer: Pointer) -> Value:
        """`columns` numbers, ready for `add_products`."""
        return self.load(pointer)

    def add_products(self, total: Value, left: Value, right: Value) -> Value:
        return total + left * right

    def count_subnormals(self, start: Pointer, count: Value) -> Value:
        """A number that is zero unless `count` columns hold one that `add_products` would lose."""
        return Value(I64(0))

    def ways(self, subnormals: Value) -> Iterator["Simd"]:
        """Emit the body for each way to multiply, and run the fastest that loses no subnormal."""
        yield self

    def splat_operand(self, pointer: Pointer) -> Value:
        """One lane's worth of numbers, in every lane."""
        return self.splat(pointer)

    def splat(self, pointer: Pointer) -> Value:
        """One number in every lane."""
        return self.spread(self.load(pointer, 1))

    def spread(self, vector: Value) -> Value:
        """The first lane of any vector, in every lane."""
        return shuffle(vector, None, [0] * self.lanes)

    def filled(self, number: float) -> Value:
        return Value(constant(self.vector, number))

    def splats(self, pointer: Pointer, count: int) -> Iterator[Value]:
        """`splat` for each of `count` numbers. Four share a load, and a shuffle each parts them.

        With AVX2, that pays even for two.
        """
        shared = 2 if count == 2 and self.target.name == "avx2" else 4
        if count % shared or self.lanes < 8 or self.precision.itemsize == 8:
            yield from (self.splat(pointer + i) for i in range(count))
            return
        lanes = range(self.lanes)
        for first in range(0, count, shared):
            repeated = shuffle(
                self.load(pointer + first, shared), None, [i % shared for i in lanes]
            )
            # Hidden, or LLVM would turn the shuffles back into loads, which are the bottleneck.
            repeated = self.in_register(repeated)
            for i in range(shared):
                yield shuffle(repeated, None, [lane // shared * shared + i for lane in lanes])

    def in_register(self, vector: Value) -> Value:
        """x86: the same vector, with its origin hidden from the optimiser."""
        if self.target.is_emulated:
            return vector
        return hidden(vector, "v" if self.target.name == "avx512" else "x")

    def for_loads(self, address: Pointer) -> Pointer:
        """The same address, ready for several loads."""
        return address if self.tuning.indexes_loads else opaque(address)

    def lane(self, vector: Value, index: int, count: int = 1) -> Value:
        """`count` lanes from `index` on, as a shorter vector."""
        return shuffle(vector, None, range(index, index + count))

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose n vectors as squares of n by n: one square, if n is `lanes`."""
        vectors, distance = list(rows), len(rows) // 2
        while distance:
            for low in range(len(rows)):
                if not low & distance:
                    high = low + distance
                    vectors[low], vectors[high] = self._swap(vectors[low], vectors[high], distance)
            distance //= 2
        return vectors

    def folded(self, vectors: Sequence[Value], each: int = 1) -> Value:
        """One vector for the partial sums of several, which hold those of `each` totals.

        Of n totals, the lanes i, i + n, i + 2n and so on add up to the i-th. So `lanes` vectors
        with one total each fold into a vector of their totals.
        """
        while len(vectors) > 1:
            pairs = [
                self._swap(vectors[i], vectors[i + 1], each) for i in range(0, len(vectors), 2)
            ]
            vectors, each = [left + right for left, right in pairs], each * 2
        return vectors[0]

    def totals(self, vector: Value, count: int = 1) -> Value:
        """A vector of `count` lanes, for one in which `folded` left that many totals."""
        while (half := vector.llvm.type.count // 2) >= count:
            vector = self.lane(vector, 0, half) + self.lane(vector, half, half)
        return vector

    def across(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes combined, in every lane."""
        for level in range(self.lanes.bit_length() - 1):
            swapped = shuffle(vector, None, [i ^ 1 << level for i in range(self.lanes)])
            vector = combine(vector, swapped)
        return vector

    def first_lanes(self, vector: Value, count: Value) -> Value:
        """The vector, with zeros after its first `count` lanes. `count` must fit 31 bits."""
        return choose(self._is_before(count), vector, self.zero)

    def later_lanes(self, vector: Value, count: Value) -> Value:
        """The vector, with zeros in its first `count` lanes."""
        return choose(self._is_before(count), self.zero, vector)

    def _is_before(self, count: Value) -> Value:
        word = I64 if self.precision.itemsize == 8 else I32
        one = Value(builder().trunc(count.llvm, word)).view(ir.VectorType(word, 1))
        numbers = ir.Constant(ir.VectorType(word, self.lanes), list(range(self.lanes)))
        return Value(numbers) < shuffle(one, None, [0] * self.lanes)

    def lookup(self, table: Pointer, size: int | None) -> Callable[[Pointer], Value]:
        """A function that loads a vector of indices and gives `table[index]` in each lane.

        AVX-512 permutes a small float32 table in registers, which reads all `size` entries.
        Otherwise lanes are loaded one by one: gather instructions measured slower than that.
        """
        if size is None or self.lanes != 16:
            return lambda indices: self._load_lanes(table, indices)
        return self._lookup_in([self.load(table + i) for i in range(0, size, 16)])

    def lookups(
        self, tables: Sequence[Pointer], size: int | None
    ) -> Callable[[Pointer], list[Value]]:
        """`lookup`, in several tables that were widened from the stored format.

        bfloat16 fills only the top half of a lane, so two tables share each permute.
        """
        is_shared = size and self.lanes == 16 and self.precision.name == "bfloat16"
        shared = len(tables) // 2 * 2 if is_shared else 0
        twos = [self._lookup_two(tables[i], tables[i + 1], size or 0) for i in range(0, shared, 2)]
        ones = [self.lookup(table, size) for table in tables[shared:]]
        return lambda at: [*(v for find in twos for v in find(at)), *(find(at) for find in ones)]

    def _lookup_two(
        self, first: Pointer, second: Pointer, size: int
    ) -> Callable[[Pointer], list[Value]]:
        places = range(0, size, 16)
        both = [self.load_words(first + i) | self.load_words(second + i) >> 16 for i in places]
        find_both = self._lookup_in([each.view(self.vector) for each in both])

        def find(indices: Pointer) -> list[Value]:
            words = find_both(indices).view(ir.VectorType(I32, 16))
            return [(words & -0x10000).view(self.vector), (words << 16).view(self.vector)]

        return find

    def _lookup_in(self, table: Sequence[Value]) -> Callable[[Pointer], Value]:
        def find(indices: Pointer) -> Value:
            wanted = _extend(indices.read(ir.VectorType(indices.element, 16)))
            return look_up(self.target, table, wanted)

        return find

    def load_words(self, pointer: Pointer) -> Value:
        """A vector of 32-bit integers."""
        return pointer.read(ir.VectorType(I32, self.lanes))

    def splat_four(self, pointer: Pointer) -> Value:
        """Four numbers, repeated across the vector."""
        return shuffle(self.load(pointer, 4), None, [i % 4 for i in range(self.lanes)])

    def select(self, four: Value, words: Value) -> Value:
        """In each lane, the one of `splat_four`'s numbers that the word's low two bits name."""
        if self.target.name == "portable":
            octets = ir.VectorType(I8, 16)
            order = (words & 3) * 0x04040404 + 0x03020100
            return shuffle_bytes(self.target, four.view(octets), order.view(octets)).view(
                self.vector
            )
        if self.target.is_emulated:
            return pick_lanes(four, words & 3)
        name = "avx512.vpermilvar.ps.512" if self.lanes == 16 else "avx.vpermilvar.ps.256"
        return call(f"llvm.x86.{name}", self.vector, four.llvm, words.llvm)

    def expand(self, values: Pointer, mask: Value) -> Value:
        """Spread consecutive values over the lanes whose bits are set in `mask`; zero the rest.

        Reads a whole vector of values, however few are used, from up to half a vector before them.
        """
        if self.target.name == "avx512":
            if self.precision.itemsize == 2 and self.target.has("avx512vbmi2"):
                stored = values.read(ir.VectorType(I16, self.lanes))
                return self.widen(expand_lanes(self.target, stored, mask))
            return expand_lanes(self.target, self.load(values), mask)
        if self.target.name == "avx2" and self.precision.name != "float16":
            return self._expand_halves(values, mask)
        return self._expand_bytes(values, mask)

    def widen(self, vector: Value) -> Value:
        """Stored numbers in the format of the sums."""
        is_half = vector.llvm.type.element == I16
        return half_precision.widen(vector, self.precision, self.target) if is_half else vector

    def _swap(self, left: Value, right: Value, distance: int) -> tuple[Value, Value]:
        """Exchange the odd runs of `distance` lanes in `left` with the even runs in `right`."""
        lanes = range(self.lanes)
        evens = [self.lanes + i - distance if i & distance else i for i in lanes]
        return shuffle(left, right, evens), shuffle(left, right, [i + distance for i in evens])

    def _load_lanes(self, table: Pointer, indices: Pointer) -> Value:
        vector = self.zero.llvm
        by_twos = self.target.name == "avx2" and indices.element in (I8, I16)
        for lane, index in enumerate((indices.by_twos if by_twos else indices.several)(self.lanes)):
            vector = builder().insert_element(vector, table[index].llvm, I32(lane))
        return Value(vector)

    def _expand_halves(self, values: Pointer, mask: Value) -> Value:
        """AVX2: one byte shuffle, within each half of the vector, also zeroes and widens.

        So each half must hold its own values. In 16 bits both hold them all. Otherwise the load is
        centred on the point where the first half's values end, and may start before `values`.
        """
        if self.precision.itemsize == 2:
            source = shuffle(values.read(ir.VectorType(I8, 16)), None, [*range(16)] * 2)
        else:
            half = self.lanes // 2
            start = values + count_ones(mask & (1 << half) - 1) + -half
            source = start.read(ir.VectorType(I8, 32))
        return shuffle_bytes(self.target, source, self._orders(mask, 32 // self.lanes)).view(
            self.vector
        )

    def _expand_bytes(self, values: Pointer, mask: Value) -> Value:
        """Shuffle at most 16 bytes by a table."""
        order = self._orders(mask, self.precision.itemsize)
        spread = shuffle_bytes(self.target, values.read(order.llvm.type), order)
        return self.widen(spread.view(ir.VectorType(values.element, self.lanes)))

    def _orders(self, mask: Value, lane_bytes: int) -> Value:
        """Where each byte comes from, by mask, from a table. A value fills the top of its lane."""
        size, width, half = self.precision.itemsize, self.lanes * lane_bytes, self.lanes // 2
        is_centred = self.lanes * size > 16

        def place(bits: int, lane: int) -> int:
            """Which value a lane takes, among the 16 bytes that it can reach."""
            before = (bits & (1 << lane) - 1).bit_count()
            return (before - (bits & (1 << half) - 1).bit_count()) % half if is_centred else before

        def entries() -> bytearray:
            return bytearray(
                place(bits, lane) * size + byte if bits >> lane & 1 and byte >= 0 else ZERO_BYTE
                for bits in range(1 << self.lanes)
                for lane in range(self.lanes)
                for byte in range(size - lane_bytes, size)
            )

        start = constant_table(f"expand_{self.lanes}_{lane_bytes}", entries)
        return (start + mask * width).read(ir.VectorType(I8, width))


def look_up(target: Target, table: Sequence[Value], indices: Value) -> Value:
    """AVX-512: `table[index]` in each lane, for a table that is held in 2, 4 or 8 vectors.

    Masking each permute, in place of the blends, takes fewer instructions but is slower on Zen 5.
    """
    pairs, bit = zip(table[::2], table[1::2], strict=True), 2 * indices.llvm.type.count
    found = [_permute(target, low, high, indices) for low, high in pairs]
    while len(found) > 1:
        is_low = (indices & bit).equals(0)
        found = [choose(is_low, *found[i : i + 2]) for i in range(0, len(found), 2)]
        bit *= 2
    return found[0]


def _permute(target: Target, low: Value, high: Value, indices: Value) -> Value:
    """In each lane, the one of two vectors' numbers that the index's low bits name."""
    count = indices.llvm.type.count
    if target.is_emulated:
        both = [pick_lanes(each, indices & count - 1) for each in (low, high)]
        return choose((indices & count).equals(0), *both)
    name = f"llvm.x86.avx512.vpermi2var.{'ps' if count == 16 else 'hi'}.512"
    return call(name, low.llvm.type, low.llvm, indices.llvm, high.llvm)


def expand_lanes(target: Target, source: Value, mask: Value) -> Value:
    """AVX-512: the first lanes of `source`, spread over those whose bits are set in `mask`."""
    kind, emit = source.llvm.type, builder()
    zeros = constant(kind, 0)
    if target.is_emulated:
        result = Variable(Value(zeros))
        for lane in span(0, kind.count):
            with when((mask >> lane & 1) > 0):
                before = count_ones(mask ^ mask >> lane << lane)
                value = emit.extract_element(source.llvm, before.llvm)
                result.set(Value(emit.insert_element(result.llvm, value, lane.llvm)))
        return Value(result.llvm)
    bits = Value(emit.trunc(mask.llvm, ir.IntType(kind.count))).view(ir.VectorType(I1, kind.count))
    name = f"llvm.x86.avx512.mask.expand.v{kind.count}{kind.element.intrinsic_name}"
    # Zen 4's zeroing form waits for whatever its destination last held, so zeros are merged in.
    return call(name, kind, source.llvm, hidden(Value(zeros), "v").llvm, bits.llvm)


def shuffle_bytes(target: Target, source: Value, order: Value) -> Value:
    """Byte `order[i]` of the run of 16 in `source` that i lies in, or zero for a negative index."""
    count = order.llvm.type.count
    if count < 16:
        whole = [shuffle(part, None, [i % count for i in range(16)]) for part in (source, order)]
        return shuffle(shuffle_bytes(target, *whole), None, range(count))
    has_instruction = target.is_arm or target.has("ssse3") or target.name != "portable"
    if has_instruction and not target.is_emulated:
        x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[count]
        name = "aarch64.neon.tbl1.v16i8" if target.is_arm else f"x86.{x86}"
        return call(f"llvm.{name}", source.llvm.type, source.llvm, order.llvm)
    runs = Value(ir.Constant(order.llvm.type, [i & -16 for i in range(count)]))
    return choose(order > -1, pick_lanes(source, order & 15 | runs), 0)


def pick_lanes(source: Value, order: Value) -> Value:
    """Lane `order[i]` of `source` in each lane, fetched one by one. Indices must be in range."""
    emit, result = builder(), Variable(source)
    for lane in span(0, order.llvm.type.count):
        index = emit.zext(emit.extract_element(order.llvm, lane.llvm), I64)
        picked = emit.extract_element(source.llvm, index)
        result.set(Value(emit.insert_element(result.llvm, picked, lane.llvm)))
    return Value(result.llvm)


def _extend(integers: Value) -> Value:
    return Value(builder().zext(integers.llvm, ir.VectorType(I32, integers.llvm.type.count)))
