"""How the many-row kernels on lists get a group's columns and rows, as offsets of lines.

On Zen 5, index loads stall the loop, so we issue them three iterations early.
"""

from collections.abc import Iterator, Sequence

from llvmlite import ir

from ..frame.blocks import GROUP
from ..frame.tile_work import TileWork
from ..jit.instructions import shuffle
from ..jit.tracer import (
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    bit_field,
    builder,
    constant,
    hidden,
)
from ..simd.floats import Simd
from .groups import Group
from .layout import ENTRIES_AHEAD

FEWEST_ROWS = 4  # in a run: a wider panel gains nothing, and has no registers to spare
WORD = 8  # indices in a general register


class Indices:
    """A group's indices, each loaded when it is needed.

    The group is summed in *runs* of `rows` weight rows. A trip takes `entries` of each of them.
    """

    def __init__(self, columns: Pointer, rows: int, entries: int) -> None:
        self.columns, self.rows, self.count = columns, rows, rows * entries

    def start_run(self, work: TileWork, group: Group, lane: Value) -> Iterator[Pointer]:
        """Begin the next run, which starts at `lane`, and give the lines of sums for its rows."""
        return (group.sums(work, lane + r) for r in range(self.rows))

    def offsets(self, place: Value, scale: int) -> Iterator[Value]:
        """The columns of the next trip, which start at `place`, times `scale`."""
        return (self.columns + place).several(self.count, scale)


class EarlyIndices(Indices):
    """The same for one-byte columns, through a queue that is `ENTRIES_AHEAD` trips long.

    The *heads* hold the first trips' columns for the whole group, so a run starts with no load.
    """

    def __init__(self, simd: Simd, columns: Pointer, rows: int, entries: int) -> None:
        super().__init__(columns, rows, entries)
        self._simd, self._stride = simd, GROUP * entries
        # Half a word waits in a vector register, which is quicker. More would be slower there.
        self._is_parked = self.count < WORD
        self._word, self._words = (I32, 1) if self._is_parked else (I64, self.count // WORD)
        whole = ir.VectorType(self._word, self._stride * 8 // self._word.width)
        self._heads = [
            Variable(simd.in_register((columns + trip * self._stride).read(whole)))
            for trip in range(ENTRIES_AHEAD)
        ]
        self._queue: list[list[Variable]] = []

    def start_run(self, work: TileWork, group: Group, lane: Value) -> Iterator[Pointer]:
        self._queue = [[Variable(word) for word in self._take_words(head)] for head in self._heads]
        starts = [group.rows + lane + r for r in range(0, self.rows, WORD)]
        words = [hidden(start.bits(8 * min(self.rows, WORD)), "r") for start in starts]
        return (work.sums.moved(offset) for offset in _bytes(words, self.rows, work.line_bytes))

    def offsets(self, place: Value, scale: int) -> Iterator[Value]:
        words = [self._in_general_register(word) for word in self._queue[0]]
        later = self.columns + place + ENTRIES_AHEAD * self._stride
        loaded = [self._load(later + i * WORD) for i in range(self._words)]
        following: list[Sequence[Value]] = [*self._queue[1:], loaded]
        for trip, replacements in zip(self._queue, following, strict=True):
            for word, replacement in zip(trip, replacements, strict=True):
                word.set(replacement)
        return _bytes(words, self.count, scale)

    def _take_words(self, head: Variable) -> list[Value]:
        """One run's words from the front of a head, which is turned to the next run's."""
        length = head.llvm.type.count
        if self._is_parked:
            taken = [self._simd.in_register(shuffle(head, None, range(4)))]
        else:
            taken = [_lane(head, i) for i in range(self._words)]
        turned = shuffle(head, None, [(i + self._words) % length for i in range(length)])
        head.set(self._simd.in_register(turned))
        return taken

    def _load(self, start: Pointer) -> Value:
        word = start.read(self._word)
        if not self._is_parked:
            return word
        zeros = constant(ir.VectorType(I32, 4), 0)
        return self._simd.in_register(Value(builder().insert_element(zeros, word.llvm, I32(0))))

    def _in_general_register(self, queued: Value) -> Value:
        word = _lane(self._simd.in_register(queued), 0) if self._is_parked else queued
        return Value(builder().zext(word.llvm, I64))


def indices_for(simd: Simd, columns: Pointer, rows: int, entries: int = 1) -> Indices:
    if simd.tuning.loads_indices_early and columns.element == I8 and rows >= FEWEST_ROWS:
        return EarlyIndices(simd, columns, rows, entries)
    return Indices(columns, rows, entries)


def _bytes(words: list[Value], count: int, scale: int) -> Iterator[Value]:
    return (bit_field(words[i // WORD], i % WORD * 8, 8, scale) for i in range(count))


def _lane(vector: Value, index: int) -> Value:
    return Value(builder().extract_element(vector.llvm, I32(index)))
