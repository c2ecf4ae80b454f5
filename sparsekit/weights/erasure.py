"""Tell whether rounding a weight to int8 would erase something, and not merely blur it.

Two things can be erased. A column that is tiny beside the others becomes zeros, though its input
may be huge, as a feature in raw units is. And a small change to values that were rounded before,
such as a merged LoRA, is rounded straight back.
"""

import math
from collections.abc import Iterable, Iterator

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

SAMPLED_ROWS, BAND = 64, 1 << 20  # the second counts weights
# A column's rounding error over its size. In most pretrained models, none has over 0.27.
ERASED, SUSPECT = 1 / 3, 1 / 4
# A column with few entries can be tiny by chance: about this often for each entry and each step.
CHANCE, UNLIKELY = 0.05, 1e-3
# Fresh values lie 0.29 of a step from the nearest code, in root mean square.
NEAR, FEWEST_CHANGED = 0.2, 200

_Steps = tuple[Tensor, Tensor | None]  # values in steps; and their columns, unless they are rows


def erasure(matrix: Matrix) -> str | None:
    """What rounding would erase, with the remedy; None if nothing."""
    if not isinstance(matrix, DenseMatrix | SparseMatrix) or 0 in matrix.shape:
        return None
    if refusal(matrix.dtype, matrix.device):  # which rounding itself will say
        return None
    parts: Iterable[_Steps]
    if isinstance(matrix, SparseMatrix):
        values, parts = matrix.values.float(), [entries := _entries_in_steps(matrix)]
        sample = entries[0]
    else:
        values = matrix.tensor[:: max(len(matrix.tensor) // SAMPLED_ROWS, 1)].float()
        errors, sizes, _ = _by_column([(sample := _rows_in_steps(values), None)], matrix.shape[1])
        parts = _bands(matrix.tensor) if (errors >= SUSPECT**2 * sizes).any() else []
    if _has_erased_columns(*_by_column(parts, matrix.shape[1])):
        return COLUMNS
    return CHANGE if _is_slightly_changed(values, sample) else None


def _rows_in_steps(rows: Tensor) -> Tensor:
    return in_steps(rows, plain_scales(rows.abs().amax(1, keepdim=True)))


def _bands(weight: Tensor) -> Iterator[_Steps]:
    for rows in weight.split(max(BAND // weight.shape[1], 1)):
        yield _rows_in_steps(rows.float()), None


def _entries_in_steps(matrix: SparseMatrix) -> _Steps:
    values, rows = matrix.values.float(), torch.from_numpy(matrix.rows)
    largest = values.new_zeros(matrix.shape[0]).scatter_reduce_(0, rows, values.abs(), "amax")
    return in_steps(values, plain_scales(largest)[rows]), torch.from_numpy(matrix.columns).long()


def _by_column(parts: Iterable[_Steps], width: int) -> Tensor:
    """For each column: its squared rounding error, its squared size, and its count of non-zeros."""
    sums = torch.zeros(3, width, dtype=torch.float32, device="cpu")
    for steps, columns in parts:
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


def _is_slightly_changed(values: Tensor, steps: Tensor) -> bool:
    """Whether many values lie near a code, but further than their dtype's rounding puts them."""
    narrow = (
        each for each in (torch.bfloat16, torch.float16) if values.to(each).float().equal(values)
    )
    noise = steps.abs() * (2 * torch.finfo(next(narrow, torch.float32)).eps) + 1e-3
    offsets = (steps - steps.round()).abs()
    changed = offsets[(offsets > noise) & (noise < NEAR / 2) & (steps.abs() > 0.5)]
    if len(changed) < FEWEST_CHANGED or changed.square().mean() > NEAR**2:
        return False
    return len(changed.unique()) > FEWEST_CHANGED / 2  # a weight of a few levels has few offsets
