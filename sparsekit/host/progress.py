"""Progress bars."""

import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

from .concurrency import at_fork

Item = TypeVar("Item")


class Bar(tqdm):
    """tqdm without its monitor thread, and with a lock that a forked child finds free."""

    monitor_interval = 0


def _make_lock() -> None:
    Bar.set_lock(threading.RLock())


_make_lock()
at_fork(after_in_child=_make_lock)


def progress(items: Sequence[Item], doing: str) -> Iterator[Item]:
    """Yield the items, with a bar if standard error is a terminal."""
    yield from Bar(items, doing, file=sys.stderr, disable=None, leave=False)
