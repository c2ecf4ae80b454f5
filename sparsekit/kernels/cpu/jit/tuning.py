"""All that the kernels do differently by CPU model. A setting must gain 3% to be kept here."""

from dataclasses import dataclass, replace

from .target import Target


@dataclass(frozen=True)
class Tuning:
    """The defaults serve Intel, Arm and any unknown CPU, with the prefetching chosen on Zen 3."""

    # How far ahead kernels for few rows prefetch weights, over all streams, and entries of lists.
    # On Zen 5, lists and pairs gain 10 to 30% from the longer distances.
    prefetch_bytes: int = 4096
    prefetch_entries: int = 1024
    # Into which cache. L2 is faster on Zen 4, up to 1.8 times in int8, but not on Zen 3 or 5.
    prefetch_level: int = 1
    # Likewise for the dense float kernels. L1 is up to 15% faster on Zen 5.
    dense_prefetch_level: int = 2
    # How far ahead the int8 quads prefetch for one row when they bypass L2 and L3; 0 if they never
    # do. A small language model decodes 3 to 5% faster on Zen 3, and 15% on Zen 5.
    bypassing_bytes: int = 0
    # Lists and pairs prefetch for many rows too. A few dozen rows from memory gain up to 25% on
    # Zen 3 and 5, and a weight in cache loses 1 or 2%. It is always on with AVX2.
    prefetches_for_panels: bool = False
    # With AVX-512, lists load indices three iterations early. It gains 5 to 15% on Zen 5.
    loads_indices_early: bool = False
    # With AVX-512, wide dense weights are read in streams. Faster on Zen 5; no figure was kept.
    streams_wide_rows: bool = False
    # Loads use base + index addressing. Lists gain up to 18% on Zen 3, and 5% on Zen 5.
    indexes_loads: bool = False
    # With AVX-512, lookups permute 16-bit words. It saves 20% on Zen 5, but is slower on Intel.
    permutes_words: bool = False
    # Weight rows in a register tile: 3 were best on Ice Lake, 2 on Zen 4 and 5. No figure was kept.
    tile_height: int = 3
    # Bitmask tiles find weights by popcount, not by expanding. Faster on Zen 4; no figure was kept.
    counts_bits_in_tiles: bool = False


DEFAULT = Tuning()
ZEN = Tuning(
    bypassing_bytes=2048,
    indexes_loads=True,
    permutes_words=True,
    tile_height=2,
    counts_bits_in_tiles=True,
)
ZEN_4 = replace(
    ZEN, prefetch_bytes=8192, prefetch_entries=2048, prefetch_level=2, bypassing_bytes=0
)
ZEN_5 = replace(
    ZEN,
    prefetch_bytes=8192,
    prefetch_entries=3072,
    bypassing_bytes=3584,
    dense_prefetch_level=1,
    prefetches_for_panels=True,
    loads_indices_early=True,
    streams_wide_rows=True,
)


def tuning_for(target: Target) -> Tuning:
    """The row for a CPU. A Zen that has none of its own takes Zen 3's."""
    family = ZEN if target.cpu.startswith("znver") else DEFAULT
    row = {"znver4": ZEN_4, "znver5": ZEN_5}.get(target.cpu, family)
    if target.name != "avx512":
        row = replace(row, loads_indices_early=False, streams_wide_rows=False)
    return replace(row, prefetches_for_panels=True) if target.name == "avx2" else row
