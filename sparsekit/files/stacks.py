"""A mixture's experts in a file: as one tensor of three dimensions, or each by itself.

A compact file stores converted experts apart, as `NAME[0]`, `NAME[1]` and so on.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..errors import InvalidValueError
from ..weights.matrix import Matrix
from .archive import Archive, Item, check_room
from .compact.file import Reader

_PART = re.compile(r"(.+)\[[0-9]+\]")


def part_name(stack: str, index: int) -> str:
    return f"{stack}[{index}]"


def join(archive: Archive) -> None:
    """Put one item in the place of each set of experts that are stored apart."""
    counts: dict[str, int] = defaultdict(int)
    for found in filter(None, map(_PART.fullmatch, archive.items)):
        counts[found[1]] += 1
    for stack, count in counts.items():
        parts = tuple(filter(None, (archive.items.get(part_name(stack, i)) for i in range(count))))
        if len(parts) != count or len({(each.shape, each.dtype) for each in parts}) > 1:
            raise InvalidValueError(f"it is damaged: the experts of {stack!r} do not fit together")
        read = functools.partial(_stacked, parts)
        archive.items[stack] = Item((count, *parts[0].shape), parts[0].dtype, read, parts=parts)
        for i in range(count):
            del archive.items[part_name(stack, i)]


def _stacked(parts: tuple[Item, ...]) -> Tensor:
    check_room(2 * sum(each.nbytes for each in parts))
    return torch.stack([each.read().to_dense() for each in parts])


class Slicer:
    """Reads experts out of fused tensors, and keeps the last of those for its other experts."""

    def __init__(self) -> None:
        self._read = functools.lru_cache(1)(lambda read: read().to_dense())

    def parts_of(self, item: Item) -> tuple[Item, ...]:
        reads = (functools.partial(self.part, item.read, i) for i in range(item.shape[0]))
        part = functools.partial(Item, item.shape[1:], item.dtype, scaled=item.scaled)
        return item.parts or tuple(map(part, reads))

    def part(self, read: Callable[[], Tensor], index: int) -> Tensor:
        return self._read(read)[index].clone()


class ByLayers:
    """A compact file's `Reader`, with each expert under the name of its layer's weight."""

    def __init__(self, reader: Reader, stacks: Iterable[tuple[str, int]]) -> None:
        """`stacks` has the name and the number of each projection's experts."""
        self.entries, self._reader = dict(reader.entries), reader
        self._stored_as: dict[str, str] = {}
        self._sliced: dict[str, Callable[[], Tensor]] = {}
        slicer = Slicer()
        for stack, count in stacks:
            whole, read = self.entries.get(stack), functools.partial(reader.read, stack)
            if whole and whole.shape[:1] == (count,):
                del self.entries[stack]
            for i, name in enumerate(f"{stack}.{i}.weight" for i in range(count)):
                if whole and stack not in self.entries:
                    self.entries[name] = whole._replace(shape=whole.shape[1:], scaled=None)
                    self._sliced[name] = functools.partial(slicer.part, read, i)
                elif (stored := part_name(stack, i)) in self.entries:
                    self.entries[name], self._stored_as[name] = self.entries.pop(stored), stored

    def read(self, name: str) -> Tensor:
        if name in self._sliced:
            return self._sliced[name]()
        return self._reader.read(self._stored_as.get(name, name))

    def matrix(self, name: str) -> Matrix | None:
        return (
            None if name in self._sliced else self._reader.matrix(self._stored_as.get(name, name))
        )
