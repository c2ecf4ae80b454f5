"""The `.smtx` files of the Deep Learning Matrix Collection.

Three lines and no values: `rows, columns, nnz`; the row offsets; the column indices.
"""

import re

import numpy as np
import scipy.sparse

from ...errors import InvalidValueError
from ..archive import Archive, check_sides, checked_sparse


def read_smtx(text: str, name: str) -> Archive:
    """Read a DLMC pattern, as a matrix with a one for each entry."""
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] not in "#%"]
    header = _integers(lines[0].replace(",", " ") if lines else "", "first line")
    if len(header) != 3:
        raise InvalidValueError("its first line must be `rows, columns, nnz`")
    n_out, n_in, nnz = map(int, header)
    check_sides((n_out, n_in), min(nnz, len(text)))
    if len(lines) != (needed := 3 if nnz else 2):
        raise InvalidValueError(f"it has {len(lines)} lines of numbers, where {needed} are needed")
    offsets = _integers(lines[1], "row offsets")
    columns = _integers(lines[2] if nnz else "", "column indices")
    if len(offsets) != n_out + 1 or len(columns) != nnz:
        raise InvalidValueError(
            f"it declares {n_out} rows and {nnz} entries, but has {len(offsets)} row offsets and "
            f"{len(columns)} column indices; it may be cut short"
        )
    if offsets[0] != 0 or offsets[-1] != nnz or (np.diff(offsets) < 0).any():
        raise InvalidValueError(f"its row offsets must rise from 0 to {nnz}")
    if nnz and columns.max() >= n_in:
        raise InvalidValueError(f"it has the column index {columns.max()}, and only {n_in} columns")
    falls = np.setdiff1d(np.flatnonzero(np.diff(columns) < 0) + 1, offsets)
    if text[-1].isdigit() and falls.tolist() == [nnz - 1]:
        raise InvalidValueError("its last number alone is out of order; it may be cut short")
    pattern = scipy.sparse.csr_array((np.ones(nnz, np.float32), columns, offsets), (n_out, n_in))
    pattern.sum_duplicates()
    if pattern.nnz != nnz:
        raise InvalidValueError("it lists a column twice in one row")
    return Archive.of_one(name, checked_sparse(pattern), "pattern")


def _integers(line: str, what: str) -> np.ndarray:
    if wrong := re.search(r"[^0-9\s]\S{0,20}|[0-9]{19}", line):
        raise InvalidValueError(f"its {what} must be whole numbers, and {wrong[0]!r} is not")
    return np.array(line.split(), dtype=np.int64)
