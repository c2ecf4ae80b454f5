"""Advice to Linux about memory. Elsewhere it does nothing, which costs only time or memory."""

import ctypes
import functools
import mmap
import sys

HUGE_PAGE = 2 << 20

# madvise's numbers. Python's own names for them are missing from some of its builds.
_HUGE_PAGES = 14  # MADV_HUGEPAGE
_PAGE_OUT = 21  # MADV_PAGEOUT, from Linux 5.4
_POPULATE = 23  # MADV_POPULATE_WRITE, from Linux 5.14


def release_freed_memory() -> None:
    """Give freed memory back to the system. glibc would keep blocks of up to 32 MB for reuse."""
    if sys.platform == "linux" and (trim := getattr(_libc(), "malloc_trim", None)):
        trim(0)


class Releaser:
    """Gives freed memory back after every so many bytes of work, since it is slow to take again."""

    EVERY = 64 << 20

    def __init__(self) -> None:
        self._since = 0

    def count(self, size: int) -> None:
        self._since += size
        if self._since >= self.EVERY:
            release_freed_memory()
            self._since = 0


def release_mapped_pages(start: int, size: int) -> None:
    """Drop a range of a mapped file from memory. A page that is touched again is read again.

    Otherwise its pages stay resident for as long as any part of the file is in use.
    """
    _advise_within(start, size, mmap.PAGESIZE, _PAGE_OUT)


def ask_for_huge_pages(start: int, size: int) -> None:
    """Ask for 2 MB pages, so that filling new memory does not fault at every 4 KB."""
    _advise_within(start, size, HUGE_PAGE, _HUGE_PAGES)


def take_pages(start: int, size: int) -> None:
    """Have new memory's pages made at once, which is quicker than a fault for each."""
    _advise(start // mmap.PAGESIZE * mmap.PAGESIZE, size, _POPULATE)


def _advise_within(start: int, size: int, page: int, advice: int) -> None:
    """Advise on the whole pages that lie in a range."""
    first, end = -(-start // page), (start + size) // page
    _advise(first * page, (end - first) * page, advice)


def _advise(start: int, size: int, advice: int) -> None:
    if sys.platform == "linux" and size > 0:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
