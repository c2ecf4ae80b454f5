"""How a weight's entries are spread: facts that sizes and times depend on, beyond `Structure`."""

from dataclasses import dataclass

import numpy as np

from .formats.quantized import QuantizedMatrix
from .matrix import Matrix, SparseMatrix

SLAB, GROUP = 256, 16  # as the lists layout sorts and pads rows
BAND_FILL, BAND_SAMPLES = 0.625, 16  # the first, as the slices layout has it
NEIGHBOURS = 16  # columns that count as one for `Spread.neighbourhoods`
WINDOWS, WINDOW = 4, 1 << 16  # samples of consecutive entries, and how long each is


@dataclass(frozen=True)
class Reuse:
    """How soon a column comes up again, as the entries are taken in order."""

    seen: tuple[float, ...]  # ascending counts of distinct columns
    fresh: tuple[float, ...]  # after that many have been met, the share of entries with a new one
    total: float  # how many there are

    def misses(self, capacity: float) -> float:
        """The share of entries whose column is not among the last `capacity` that were met."""
        if capacity >= self.total or not self.seen:
            return 0.0
        share = float(np.interp(np.log(max(capacity, 1)), np.log(self.seen), self.fresh))
        if capacity <= self.seen[-1]:
            return share
        return share * (self.total - capacity) / (self.total - self.seen[-1])


@dataclass(frozen=True)
class Spread:
    padding: int = 0  # entries that it takes to make each GROUP of like rows equally long
    # The rest is measured only for a weight that arrived sparse.
    length_changes: float = 1.0  # the share of rows that are not as long as the one before
    longest_row: int = 0
    banded: float = 0.0  # the share of entries in GROUPs of rows that lie on a few diagonals
    columns: Reuse | None = None
    neighbourhoods: Reuse | None = None


EVEN = Spread()


def spread_of(matrix: Matrix) -> Spread:
    if isinstance(matrix, QuantizedMatrix) or 0 in matrix.shape:
        return EVEN
    counts = matrix.row_counts
    slabs = np.pad(counts, (0, -len(counts) % SLAB)).reshape(-1, SLAB)
    padding = int(np.sort(slabs)[:, GROUP - 1 :: GROUP].sum() * GROUP - counts.sum())
    if not isinstance(matrix, SparseMatrix):
        return Spread(padding)
    return Spread(
        padding=padding,
        length_changes=np.count_nonzero(np.diff(counts)) / len(counts),
        longest_row=int(counts.max()),
        banded=_banded(matrix),
        columns=_reuse(matrix.columns, matrix.shape[1], 1),
        neighbourhoods=_reuse(matrix.columns, matrix.shape[1], NEIGHBOURS),
    )


def _banded(matrix: SparseMatrix) -> float:
    """It looks at the groups of rows that hold some evenly spaced entries."""
    offsets, columns = matrix.offsets, matrix.columns
    if len(offsets) <= GROUP or len(columns) == 0:
        return 0.0
    samples = np.linspace(0, len(columns) - 1, BAND_SAMPLES).astype(offsets.dtype)
    rows = np.searchsorted(offsets, samples, "right") - 1
    tops = np.minimum(rows // GROUP * GROUP, len(offsets) - 1 - GROUP)
    banded = 0
    for top, count in zip(*np.unique(tops, return_counts=True), strict=True):
        own = offsets[top : top + GROUP + 1]
        diagonals = columns[own[0] : own[-1]] - np.repeat(np.arange(GROUP), np.diff(own))
        banded += count * (len(np.unique(diagonals)) * GROUP * BAND_FILL <= len(diagonals))
    return float(banded / BAND_SAMPLES)


def _reuse(columns: np.ndarray, width: int, together: int) -> Reuse:
    length = min(len(columns), WINDOW)
    starts = np.unique(np.linspace(0, len(columns) - length, WINDOWS).astype(np.int64))
    ends = length >> np.arange(max(length.bit_length() - 4, 0))[::-1]  # each twice the last
    seen = np.zeros(len(ends))
    for start in starts:
        firsts = np.unique(columns[start : start + length] // together, return_index=True)[1]
        seen += np.searchsorted(np.sort(firsts), ends) / len(starts)
    fresh = np.diff(seen) / np.diff(ends)
    return Reuse(tuple((seen[1:] + seen[:-1]) / 2), tuple(fresh), width / together)
