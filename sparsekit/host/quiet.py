"""Ignore a library's warnings on one thread. `warnings.catch_warnings` would do so on all."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _OfOneThread(type):
    """The type of a filter's category that every warning of one thread belongs to."""

    thread: int

    def __subclasscheck__(cls, subclass: type) -> bool:
        return threading.get_ident() == cls.thread


@contextlib.contextmanager
def quietly(message: str = "") -> Iterator[None]:
    """Ignore the warnings whose text starts with a match of this pattern."""
    category: Any = _OfOneThread("Quieted", (Warning,), {"thread": threading.get_ident()})
    filters: Any = warnings.filters
    try:
        warnings.filterwarnings("ignore", message, category)
        yield
    finally:
        category.thread = 0  # in case another thread's `catch_warnings` has copied the filter
        for own in [each for each in filters if each[2] is category]:
            filters.remove(own)
