"""Progress bars."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Sequence[Item], doing: str) -> Iterator[Item]:
    """Yield the items, with a bar if standard error is a terminal."""
    yield from tqdm(items, doing, file=sys.stderr, disable=None, leave=False)
