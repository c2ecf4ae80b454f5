"""Tell whether rounding a weight to int8 would erase something, and not merely blur it.

Two things can be erased. A column that is tiny beside the others becomes zeros, though its input
may be huge, as a feature in raw units is. And a small change to values that were rounded before,
such as a merged LoRA, is rounded straight back.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..matrix import DenseMatrix, SparseMatrix
from .int8_scales import in_steps, plain_scales

COLUMNS = (
    "int8 would erase some of its columns, which are tiny beside the others. Scale its inputs to "
    "like sizes, or if those inputs are dead, set the columns to zero"
)
CHANGE = (
    "int8 would erase a small change, such as a merged LoRA, to values that were rounded before. "
    "Make the change to the original floats and round those, or keep the adapter unmerged"
)

SAMPLED_ROWS, BAND = 64, 1 << 18  # the second counts weights
# A column's rounding error over its size. In most pretrained models, none has over 0.27.
ERASED, SUSPECT = 1 / 3, 1 / 4
# A column with few entries can be tiny by chance: about this often for each entry and each step.
CHANCE, UNLIKELY = 0.05, 1e-3
# Fresh values lie 0.29 of a step from the nearest code, in root mean square.
NEAR, FEWEST_CHANGED = 0.27, 200


class _Steps(NamedTuple):
    """Some of a weight's values, and the same as multiples of their scales."""

    values: Tensor
    steps: Tensor
    columns: Tensor | None  # of each, unless they are whole rows


def erasure(matrix: DenseMatrix | SparseMatrix, scales: Tensor) -> str | None:
    """What rounding would erase, with the remedy; None if nothing."""
    if isinstance(matrix, SparseMatrix):
        sample = _entries_in_steps(matrix, scales)
    else:
        sample = _rows_in_steps(matrix.tensor[:: max(len(matrix.tensor) // SAMPLED_ROWS, 1)])
    # A sample of rows clears most weights: no column is suspect, and its values are fresh.
    errors, sizes, counts = sums = _by_column([sample], matrix.shape[1])
    is_fresh = errors.sum() > NEAR**2 * counts.sum()
    suspects = (errors >= SUSPECT**2 * sizes).nonzero()[:, 0]
    if len(suspects) and isinstance(matrix, DenseMatrix):
        sums[:, suspects] = _by_column(_columns(matrix.tensor, suspects, scales), len(suspects))
    if len(suspects) and _has_erased_columns(*sums):
        return COLUMNS
    if is_fresh:
        return None
    every: Iterable[_Steps] = [sample]
    if isinstance(matrix, DenseMatrix):
        every = map(_rows_in_steps, matrix.tensor.split(max(BAND // matrix.shape[1], 1)))
    return CHANGE if _is_slightly_changed(every) else None


def _rows_in_steps(rows: Tensor) -> _Steps:
    """By plain scales, which are those that any earlier rounding has left the values on."""
    values = rows.float()
    return _Steps(values, in_steps(values, plain_scales(values.abs().amax(1, keepdim=True))), None)


def _columns(weight: Tensor, chosen: Tensor, scales: Tensor) -> Iterator[_Steps]:
    height = max(BAND // len(chosen), 1)
    for rows, own in zip(weight.split(height), scales.split(height), strict=True):
        values = rows[:, chosen.to(rows.device)].float()
        yield _Steps(values, in_steps(values, own.to(rows.device)[:, None]), None)


def _entries_in_steps(matrix: SparseMatrix, scales: Tensor) -> _Steps:
    values = matrix.values.float()
    steps = in_steps(values, scales[torch.from_numpy(matrix.rows)])
    return _Steps(values, steps, torch.from_numpy(matrix.columns).long())


def _by_column(parts: Iterable[_Steps], width: int) -> Tensor:
    """For each column: its squared rounding error, its squared size, and its count of non-zeros."""
    sums = torch.zeros(3, width, dtype=torch.float32, device="cpu")
    for _, steps, columns in parts:
        terms = (steps - steps.round()).square_(), steps.square(), (steps != 0).float()
        for total, term in zip(sums, terms, strict=True):
            if columns is None:
                total += term.sum(0).cpu()
            else:
                total.index_add_(0, columns, term)
    return sums


def _has_erased_columns(errors: Tensor, sizes: Tensor, counts: Tensor) -> bool:
    is_erased = (errors >= ERASED**2 * sizes) & (counts > 0)
    if not is_erased.any():
        return False
    sizes, own = sizes[is_erased], counts[is_erased]
    log_chances = own * (CHANCE * (sizes / own).sqrt()).log()
    return bool(log_chances.min() < math.log(UNLIKELY / int(counts.count_nonzero())))


def _offsets(part: _Steps) -> Tensor:
    """How far values lie from their codes, where that is more than their dtype's own rounding."""
    values, sizes = part.values, part.steps.abs()
    narrow = (
        kind for kind in (torch.bfloat16, torch.float16) if values.to(kind).float().equal(values)
    )
    noise = sizes * (2 * torch.finfo(next(narrow, torch.float32)).eps) + 1e-3
    offsets = (sizes - sizes.round()).abs_()
    return offsets[(offsets > noise) & (noise < 0.1) & (sizes > 0.5)]


def _is_slightly_changed(parts: Iterable[_Steps]) -> bool:
    count, squares, levels = 0, 0.0, set()
    for offsets in map(_offsets, parts):
        count, squares = count + len(offsets), squares + float(offsets.square().sum())
        levels.update(offsets[: FEWEST_CHANGED * 10].tolist())
    if count < FEWEST_CHANGED or len(levels) < FEWEST_CHANGED / 2:  # as a few exact levels give
        return False
    return math.sqrt(squares / count) < NEAR - 0.5 / math.sqrt(count)  # less four standard errors
