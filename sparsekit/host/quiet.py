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
def quietly() -> Iterator[None]:
    category: Any = _OfOneThread("Quieted", (Warning,), {"thread": threading.get_ident()})
    filters: Any = warnings.filters
    try:
        warnings.simplefilter("ignore", category)
        yield
    finally:
        category.thread = 0  # in case another thread's `catch_warnings` has copied the filter
        with contextlib.suppress(ValueError):
            filters.remove(("ignore", None, category, None, 0))
