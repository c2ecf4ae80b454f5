"""Lookups of 16-bit *words*, with which one permute serves two entries of each weight row.

In bfloat16 a word is a whole input, and the two entries are a *couple* for one dot product. A
float32 input is two words, which are looked up apart and then joined.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir

from ..frame.blocks import GROUP
from ..jit.control import span
from ..jit.instructions import shuffle
from ..jit.tracer import I16, I32, Pointer, Value, Variable, builder
from ..simd.floats import Simd, look_up

COUNT = 2 * GROUP  # words in a vector
_WORDS, _LANES = ir.VectorType(I16, COUNT), ir.VectorType(I32, GROUP)
# Orders for two consecutive entries of a group. One puts each weight row's two side by side. The
# other gives each entry half of every 128 bits, which is what one in-lane shuffle joins.
_COUPLED = [row + entry for row in range(GROUP) for entry in (0, GROUP)]
_JOINABLE = [
    top + entry + r for top in range(0, GROUP, 4) for entry in (0, GROUP) for r in range(4)
]

Entries = Callable[[Value, int], tuple[Pointer, Pointer]]
"""Gives the values and columns from a slot on, and is told how many will be used."""

GroupSummer = Callable[[Value, Value], list[list[Variable]]]
"""Takes a group's first slot and its length, and gives its sums for each row of x."""


def words_pay(simd: Simd) -> bool:
    """Whether inputs are looked up as words, and not as whole numbers."""
    return simd.couples_any_columns or (simd.lanes == GROUP and simd.tuning.permutes_words)


def group_summer(simd: Simd, xs: list[Pointer], window: int, entries_at: Entries) -> GroupSummer:
    """The code that sums a group, for column blocks of x that have `window` columns."""
    is_coupled = simd.couples_any_columns
    tables = [_tables(x, window) for x in xs]

    def inputs(own: list[list[Value]], indices: Value) -> list[Value]:
        found = [look_up(simd.target, table, indices) for table in own]
        return [found[0].view(simd.vector)] if is_coupled else list(_joined(simd, *found))

    def weights(values: Pointer, second_bits: Value | None) -> list[Value]:
        """Two entries' values, with only `second_bits` of the second's kept."""
        if is_coupled:
            both = shuffle(values.read(_WORDS), None, _COUPLED).view(_LANES)
            if second_bits is not None:
                both = both & (second_bits | 0xFFFF)
            return [both.view(simd.vector)]
        first, second = simd.load(values), simd.load(values + GROUP)
        if second_bits is not None:
            second = (second.view(_LANES) & second_bits).view(simd.vector)
        return [first, second]

    def add(totals: list[list[Variable]], slot: Value, second_bits: Value | None = None) -> None:
        values, columns = entries_at(slot, COUNT)
        stored = columns.read(ir.VectorType(columns.element, COUNT))
        indices = Value(builder().zext(stored.llvm, _WORDS))
        indices = shuffle(indices, None, _COUPLED if is_coupled else _JOINABLE)
        factors = weights(values, second_bits)
        for chains, own in zip(totals, tables, strict=True):
            for total, weight, x in zip(chains, factors, inputs(own, indices), strict=True):
                total.set(simd.add_products(total, weight, x))

    def sum_group(slot: Value, length: Value) -> list[list[Variable]]:
        totals = [[Variable(simd.zero) for _ in own] for own in tables]
        # An odd length starts with one entry and zeros for a second, which takes no branch.
        odd = length & 1
        add(totals, slot, _in_every_lane(odd - 1))
        for i in span(slot + COUNT - odd * GROUP, slot + length * GROUP, COUNT):
            add(totals, i)
        return [[Variable(sum(chains[1:], chains[0]))] for chains in totals]

    return sum_group


def _tables(x: Pointer, window: int) -> list[list[Value]]:
    """A column block of x as words: one table for 16-bit x, or else a low and a high one."""
    if x.element == I16:
        return [[(x + i).read(_WORDS) for i in range(0, window, COUNT)]]
    pairs = [((x + i).read(_WORDS), (x + i + GROUP).read(_WORDS)) for i in range(0, window, COUNT)]
    return [[shuffle(*pair, range(half, 2 * COUNT, 2)) for pair in pairs] for half in (0, 1)]


def _joined(simd: Simd, low: Value, high: Value) -> Iterator[Value]:
    """The inputs of each of two entries, from words that were found in the joinable order."""
    for entry in (0, GROUP):
        places = [_JOINABLE.index(entry + row) for row in range(GROUP)]
        order = [place + side for place in places for side in (0, COUNT)]
        yield shuffle(low, high, order).view(simd.vector)


def _in_every_lane(number: Value) -> Value:
    word = Value(builder().trunc(number.llvm, I32)).view(ir.VectorType(I32, 1))
    return shuffle(word, None, [0] * GROUP)
