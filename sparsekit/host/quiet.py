"""Ignore a library's warnings on one thread. `warnings.catch_warnings` would do so on all."""

import contextlib
import threading
import warnings
from collections.abc import Iterator


class _Thread(threading.local):
    is_quiet = False


_thread = _Thread()


class _MatchingWhileQuiet(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _thread.is_quiet


class Quieted(Warning, metaclass=_MatchingWhileQuiet):
    """As a filter's category, it matches every warning of a thread that is inside `quietly`."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    warnings.simplefilter("ignore", Quieted)  # which puts it first, and never adds it twice
    before, _thread.is_quiet = _thread.is_quiet, True
    try:
        yield
    finally:
        _thread.is_quiet = before
