"""Measures that a part of the output which never varies cannot flatter."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_COLUMNS = 2048  # of a wider output, so many are looked at
FEWEST_RANKED = 8
NOISE = 4  # units of the last place: an output that varies by less is taken not to vary


class Variation:
    """The mean squared error, and the reference's variance between samples at each position."""

    def __init__(self) -> None:
        self._error = self._noise = 0.0
        # For each width, and each position: a count, a sum of squares, and a sum for each column.
        self._sums: dict[int, Tensor] = {}

    def add(self, found: Tensor, expected: Tensor, real: Tensor, eps: float) -> None:
        """The first two are (samples, positions, width), and zero wherever `real` is false."""
        self._error += float((found - expected).square().sum())
        squares = expected.square().sum((0, 2))
        self._noise += float(squares.sum()) * (NOISE * eps) ** 2
        new = torch.cat([real.sum(0)[:, None], squares[:, None], expected.sum(0)], 1)
        old = self._sums.get(expected.shape[2], new[:0])
        length = max(len(old), len(new))
        old, new = (F.pad(each, (0, 0, 0, length - len(each))) for each in (old, new))
        self._sums[expected.shape[2]] = old + new

    def share_lost(self) -> float | None:
        """1 - R²: 0 for equal outputs, and 1 for a model that always gives the mean one.

        With only one sample, its positions stand for samples. It is None if nothing varies.
        """
        tables = list(self._sums.values())
        if all(table[:, 0].max() < 2 for table in tables if len(table)):
            tables = [table.sum(0, keepdim=True) for table in tables]
        rows = freedom = spread = 0.0
        for table in tables:
            counts, squares, sums = table[table[:, 0] > 0].tensor_split((1, 2), 1)
            rows, freedom = rows + float(counts.sum()), freedom + float((counts - 1).sum())
            spread += float((squares - sums.square().sum(1, keepdim=True) / counts).sum())
        if freedom == 0 or spread <= self._noise:
            return None
        return (self._error / rows) / (spread / freedom)


@dataclass
class Ranks:
    """The scores of each batch, from a model and from its reference."""

    batches: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def correlation(self) -> float | None:
        """Spearman's: over all the scores, or the mean of each batch's if that is less.

        A batch may be one query's candidates, and those matter only beside each other.
        """
        if not self.batches:
            return None
        whole = _spearman(*(torch.cat(side) for side in zip(*self.batches, strict=True)))
        within = [each for batch in self.batches if (each := _spearman(*batch)) is not None]
        return min(whole, sum(within) / len(within)) if whole is not None and within else whole


def _spearman(found: Tensor, expected: Tensor) -> float | None:
    if len(expected) < FEWEST_RANKED or (expected == expected[0]).all():
        return None
    if (found == found[0]).all():
        return 0.0
    if not (found.isfinite().all() and expected.isfinite().all()):
        return math.nan
    from scipy.stats import spearmanr  # late, since it is slow to import

    return float(spearmanr(found.numpy(), expected.numpy()).statistic)
