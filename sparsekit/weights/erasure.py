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

from .matrix import DenseMatrix, Matrix, SparseMatrix
from .quantized import refusal
from .scales import in_steps, plain_scales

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


def erasure(matrix: Matrix) -> str | None:
    """What rounding would erase, with the remedy; None if nothing."""
    if not isinstance(matrix, DenseMatrix | SparseMatrix) or 0 in matrix.shape:
        return None
    if refusal(matrix.dtype, matrix.device):  # which rounding itself will say
        return None
    if isinstance(matrix, SparseMatrix):
        sample = _entries_in_steps(matrix)
    else:
        sample = _rows_in_steps(matrix.tensor[:: max(len(matrix.tensor) // SAMPLED_ROWS, 1)])
    # A sample of rows clears most weights: no column is suspect, and its values are fresh.
    errors, sizes, counts = sums = _by_column([sample], matrix.shape[1])
    is_fresh = errors.sum() > NEAR**2 * counts.sum()
    suspects = (errors >= SUSPECT**2 * sizes).nonzero()[:, 0]
    if len(suspects) and isinstance(matrix, DenseMatrix):
        sums[:, suspects] = _by_column(_bands(matrix.tensor, suspects), len(suspects))
    if len(suspects) and _has_erased_columns(*sums):
        return COLUMNS
    if is_fresh:
        return None
    every = _bands(matrix.tensor) if isinstance(matrix, DenseMatrix) else [sample]
    return CHANGE if _is_slightly_changed(every) else None


def _rows_in_steps(rows: Tensor, chosen: Tensor | None = None) -> _Steps:
    """Of all their columns, or the `chosen` ones."""
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).float()
    values = (rows if chosen is None else rows[:, chosen.to(rows.device)]).float()
    return _Steps(values, in_steps(values, plain_scales(largest)), None)


def _bands(weight: Tensor, chosen: Tensor | None = None) -> Iterator[_Steps]:
    width = weight.shape[1] if chosen is None else len(chosen)
    return (_rows_in_steps(each, chosen) for each in weight.split(max(BAND // width, 1)))


def _entries_in_steps(matrix: SparseMatrix) -> _Steps:
    values, rows = matrix.values.float(), torch.from_numpy(matrix.rows)
    largest = values.new_zeros(matrix.shape[0]).scatter_reduce_(0, rows, values.abs(), "amax")
    steps = in_steps(values, plain_scales(largest)[rows])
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
