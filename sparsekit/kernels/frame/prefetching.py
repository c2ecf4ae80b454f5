"""How far ahead of a kernel its weights are fetched, and into which cache."""

from typing import NamedTuple

from ..jit.target import Target


class Prefetching(NamedTuple):
    ahead: int  # in bytes, over all streams
    level: int  # of the cache


def prefetching_for(target: Target) -> Prefetching:
    """On Zen 4, fetching into L2 speeds up few rows from memory: in int8 by up to 1.8 times.

    Zen 3 and 5 gain nothing from it, and no other CPU has been timed both ways.
    """
    return Prefetching(8192, level=2) if target.cpu == "znver4" else Prefetching(4096, level=1)
