"""Measure where a weight's zeros are."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .formats.quantized import QuantizedMatrix
from .matrix import DenseMatrix, Matrix, SparseMatrix, Weight, as_matrix

FIRST_ROWS = 4


@dataclass(frozen=True)
class Structure:
    """Exact facts about a weight's non-zeros. NaN is a non-zero, and -0.0 is a zero."""

    shape: tuple[int, int]
    nnz: int
    layout: str
    """How the weight arrived: "strided", "csr", "coo" and so on."""
    is_2_4: bool
    """Whether the width is a multiple of four, and no group of four has over two non-zeros."""
    block_shape: tuple[int, int] | None
    """The largest blocks that tile the weight and are each all zero or all non-zero."""
    empty_rows: int
    empty_columns: int
    row_imbalance: float
    """The fullest row's non-zeros over the mean row's."""

    @property
    def density(self) -> float:
        size = self.shape[0] * self.shape[1]
        return self.nnz / size if size else 1.0

    @property
    def sparsity(self) -> float:
        return 1 - self.density

    @property
    def pattern(self) -> str:
        """The first that fits of "dense", "block", "2:4" and "unstructured"."""
        size = self.shape[0] * self.shape[1]
        zeros = size - self.nnz
        if zeros * 100 < size or size == 0:
            return "dense"
        if self.block_shape is not None:
            return "block"
        return "2:4" if self.is_2_4 and zeros * 4 <= size * 3 else "unstructured"

    def to_dict(self) -> dict[str, Any]:
        derived = {"density": self.density, "sparsity": self.sparsity, "pattern": self.pattern}
        return asdict(self) | derived


def imagined(
    shape: tuple[int, int],
    sparsity: float,
    is_2_4: bool = False,
    block: tuple[int, int] | None = None,
) -> Structure:
    """The structure of a weight whose zeros are evenly spread, for predicting without a weight."""
    nnz = round(shape[0] * shape[1] * (1 - sparsity))
    return Structure(shape, nnz, "strided", is_2_4, block, 0, 0, 1.0)


def supposed_transpose(structure: Structure) -> Structure:
    """What is known of the transpose without looking at it. It is not taken for 2:4."""
    block = structure.block_shape
    return replace(
        structure,
        shape=(structure.shape[1], structure.shape[0]),
        is_2_4=False,
        block_shape=block and (block[1], block[0]),
        empty_rows=structure.empty_columns,
        empty_columns=structure.empty_rows,
    )


def analyze(weight: Weight) -> Structure:
    """Measure a weight of shape (out, in). A sparse one is never made dense."""
    return survey(as_matrix(weight))


def survey(matrix: Matrix) -> Structure:
    if isinstance(matrix, QuantizedMatrix):
        return replace(survey(matrix.codes), layout=matrix.layout)
    n_out, n_in = matrix.shape
    counts = matrix.row_counts
    nnz = int(counts.sum())
    if nnz == 0:
        return Structure(matrix.shape, 0, matrix.layout, n_in % 4 == 0, None, n_out, n_in, 1.0)
    if isinstance(matrix, DenseMatrix):
        found = _scan_mask(matrix) if matrix.is_on_host else _scan_on_device(matrix)
    else:
        assert isinstance(matrix, SparseMatrix)
        found = _scan_entries(matrix)
    block = _block(found, matrix.shape)
    return Structure(
        shape=matrix.shape,
        nnz=nnz,
        layout=matrix.layout,
        is_2_4=n_in % 4 == 0 and not found.has_crowded_group,
        block_shape=None if block in ((1, 1), matrix.shape) else block,
        empty_rows=int(np.count_nonzero(counts == 0)),
        empty_columns=n_in - found.used_columns,
        row_imbalance=int(counts.max()) * n_out / nnz,
    )


class _Scan(NamedTuple):
    has_crowded_group: bool  # three or four non-zeros in an aligned group of four
    used_columns: int
    row_changes: np.ndarray  # the rows whose pattern differs from the one above
    column_changes: np.ndarray  # the columns whose pattern differs from the one to the left


def _scan_mask(matrix: DenseMatrix) -> _Scan:
    """Scan a weight on the CPU. Its first rows mostly rule out both 2:4 and blocks."""
    used_columns = int(np.bitwise_count(np.bitwise_or.reduce(matrix.mask)).sum())
    first = _scan_rows(matrix.mask[:FIRST_ROWS], used_columns)
    is_settled = first.has_crowded_group and _block(first, matrix.shape) == (1, 1)
    return first if is_settled else _scan_rows(matrix.mask, used_columns)


def _scan_rows(mask: np.ndarray, used_columns: int) -> _Scan:
    shifted = mask << 1
    shifted[:, 1:] |= mask[:, :-1] >> 7
    changes = np.unpackbits(np.bitwise_or.reduce(mask ^ shifted), bitorder="little")
    return _Scan(
        has_crowded_group=any(np.bitwise_count(mask & half).max() > 2 for half in (0x0F, 0xF0)),
        used_columns=used_columns,
        row_changes=np.flatnonzero((mask[1:] != mask[:-1]).any(1)) + 1,
        column_changes=np.flatnonzero(changes),
    )


def _scan_on_device(matrix: DenseMatrix) -> _Scan:
    """Scan a weight on its GPU. Only a flag for each row and column comes to the host."""
    whole = matrix.shape[1] // 4 * 4
    crowded, used, across, down = [], [], [], []
    for part in matrix.presence(overlap=1):
        crowded.append((part[:, :whole].reshape(-1, 4).sum(1, dtype=torch.uint8) > 2).any())
        used.append(part.any(0))
        across.append((part[:, 1:] != part[:, :-1]).any(0))
        down.append((part[1:] != part[:-1]).any(1))
    return _Scan(
        has_crowded_group=bool(torch.stack(crowded).any()),
        used_columns=int(torch.stack(used).any(0).sum()),
        row_changes=np.flatnonzero(torch.cat(down).numpy(force=True)) + 1,
        column_changes=np.flatnonzero(torch.stack(across).any(0).numpy(force=True)) + 1,
    )


def _scan_entries(matrix: SparseMatrix) -> _Scan:
    rows, columns, counts = matrix.rows, matrix.columns, matrix.row_counts
    crowded = (rows[2:] == rows[:-2]) & (columns[2:] >> 2 == columns[:-2] >> 2)
    run_ends = np.flatnonzero((rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1] + 1))
    firsts, lasts = columns[np.r_[0, run_ends + 1]], columns[np.r_[run_ends, -1]]
    # In two rows of equal length, like entries are that length apart.
    above = np.maximum(np.arange(len(rows)) - counts[rows], 0)
    differs = np.r_[False, counts[1:] != counts[:-1]]
    differs[rows[columns != columns[above]]] = True
    return _Scan(
        has_crowded_group=bool(crowded.any()),
        used_columns=_distinct(columns, matrix.shape[1]),
        row_changes=np.flatnonzero(differs),
        column_changes=np.concatenate([firsts, lasts.astype(np.int64) + 1]),
    )


def _distinct(columns: np.ndarray, n_in: int) -> int:
    if n_in > 8 * len(columns):  # a table by column would outgrow the entries
        return len(np.unique(columns))
    return int(np.count_nonzero(np.bincount(columns)))


def _block(found: _Scan, shape: tuple[int, int]) -> tuple[int, int]:
    """Blocks can meet only where the pattern changes, so their size divides each such place."""
    return _divisor(found.row_changes, shape[0]), _divisor(found.column_changes, shape[1])


def _divisor(places: np.ndarray, size: int) -> int:
    return int(np.gcd.reduce(places, initial=size))
