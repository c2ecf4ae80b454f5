"""A mixture's experts in a file: as one tensor of three dimensions, or each by itself.

A compact file stores converted experts apart, as `NAME[0]`, `NAME[1]` and so on.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import InvalidValueError
from .archive import Archive, Item, check_room
from .compact.file import Reader

_PART = re.compile(r"(.+)\[[0-9]+\]")


def part_name(stack: str, index: int) -> str:
    return f"{stack}[{index}]"


def join(archive: Archive) -> None:
    """Put one item in the place of each set of experts that are stored apart."""
    counts = Counter(found[1] for found in map(_PART.fullmatch, archive.items) if found)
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
        def read(index: int) -> Tensor:
            return self._read(item.read)[index].clone()

        shape, reads = item.shape[1:], (functools.partial(read, i) for i in range(item.shape[0]))
        part = functools.partial(Item, shape, item.dtype, scaled=item.scaled, crc32=item.crc32)
        return item.parts or tuple(map(part, reads))


def by_layers(reader: Reader, stacks: Iterable[tuple[str, int]]) -> dict[str, Item]:
    """A compact file's tensors, with each expert under the name of its layer's weight.

    `stacks` has the name and the number of each projection's experts.
    """
    items, slicer = {}, Slicer()
    for name, entry in reader.entries.items():
        read, matrix = functools.partial(reader.read, name), functools.partial(reader.matrix, name)
        items[name] = Item(
            entry.shape, entry.dtype, read, entry.scaled, matrix=matrix, crc32=entry.crc32
        )
    for stack, count in stacks:
        if stack in items and items[stack].shape[:1] == (count,):
            parts = dict(enumerate(slicer.parts_of(items.pop(stack)._replace(scaled=None))))
        else:
            names = {i: part_name(stack, i) for i in range(count)}
            parts = {i: items.pop(name) for i, name in names.items() if name in items}
        items |= {f"{stack}.{i}.weight": part for i, part in parts.items()}
    return items
