"""How far ahead of a kernel its weights are fetched, and into which cache."""

from typing import NamedTuple

from ..jit.target import Target


class Prefetching(NamedTuple):
    ahead: int  # in bytes, over all streams
    level: int  # of the cache
    slots: int  # how far ahead the entries of lists are


def prefetching_for(target: Target) -> Prefetching:
    """The distances for few rows from memory. Those for any other CPU were chosen on Zen 3.

    On Zen 4, fetching into L2 is faster: in int8 by up to 1.8 times. Zen 3 and 5 gain nothing from
    that. On Zen 5, lists and pairs gain 10 to 30% from the longer distances.
    """
    if target.cpu == "znver4":
        return Prefetching(8192, level=2, slots=2048)
    if target.cpu == "znver5":
        return Prefetching(8192, level=1, slots=3072)
    return Prefetching(4096, level=1, slots=1024)


def level_for_dense(target: Target) -> int:
    """The cache into which the dense loops fetch weights. L1 is up to 15% faster on Zen 5."""
    return 1 if target.cpu == "znver5" else 2


def fetches_early_for_panels(target: Target) -> bool:
    """Whether many rows on lists and pairs fetch their weights long before they need them.

    On Zen 3 and 5, a few dozen rows from memory gain up to 25%, and a weight in cache loses 1 or
    2%. No other CPU has been timed both ways.
    """
    return target.name == "avx2" or target.cpu == "znver5"


def fetches_sums_for_tiles(target: Target) -> bool:
    """Whether register tiles on lists and pairs fetch their sums before they start multiplying.

    It gains 1 to 2% on Zen 5. No other CPU has been timed both ways.
    """
    return target.cpu == "znver5"


def loads_indices_early(target: Target) -> bool:
    """Whether many-row kernels load indices and masks into registers well before they use them.

    On Zen 5, lists gain 5 to 15% and register tiles 2%. No other CPU has been timed both ways.
    """
    return target.cpu == "znver5" and target.name == "avx512"
