"""Read the entries of a scipy or torch sparse matrix, trusting none of its indices."""

import math
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ..errors import InvalidValueError
from .memory import check_memory

_REMEDY = "Rebuild the sparse matrix with valid indices."


def canonical(weight: Any) -> scipy.sparse.csr_array:
    """A new CSR array with duplicates summed and columns sorted, as scipy would.

    scipy has no 16-bit floats, so those come back as float32.
    """
    rows, columns, values = checked_triples(weight)
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    result = scipy.sparse.coo_array((values, (rows, columns)), tuple(weight.shape)).tocsr()
    result.sum_duplicates()
    return result


def check_indices(matrix: Any) -> None:
    """Raise an error if scipy or torch would follow an index of this matrix out of bounds."""
    if not torch.is_tensor(matrix):
        _check_scipy(matrix)
    elif matrix.layout == torch.sparse_coo:
        coordinates = for_checking(matrix.detach()._indices())
        _check_coordinates(coordinates, matrix.detach()._values(), matrix.shape)
    elif matrix.ndim == 2:
        by_column, (offsets, indices, values) = compressed_arrays(matrix.detach())
        if matrix.is_cuda and values.ndim == 1:
            arrays = for_checking(offsets), for_checking(indices)
            check_compressed(matrix.shape, *arrays, min(len(indices), len(values)), by_column)
        else:
            checked_triples(matrix)
        if not offsets[-1] == len(indices) == len(values):  # torch's conversions count on it
            found = f"{len(indices)} indices and {len(values)} values"
            raise InvalidValueError(
                f"the sparse weight has {found}, and its offsets end at {int(offsets[-1])}; they "
                f"must be equal. {_REMEDY}"
            )
    else:
        _check_stack(matrix.detach())


def _check_scipy(matrix: Any) -> None:
    if matrix.format == "lil":
        _check_lists(matrix)
        matrix = matrix.tocsr()
    if matrix.format in ("csr", "csc"):
        shape, stored = (1, *matrix.shape)[-2:], min(len(matrix.indices), len(matrix.data))
        check_compressed(shape, matrix.indptr, matrix.indices, stored, matrix.format == "csc")
    elif matrix.format == "coo":
        _check_coordinates(matrix.coords, matrix.data, matrix.shape)
    elif matrix.format == "bsr":
        checked_triples(matrix)


def _check_lists(matrix: Any) -> None:
    lengths = [list(map(len, lists)) for lists in (matrix.rows, matrix.data)]
    if lengths[0] != lengths[1] or len(lengths[0]) != matrix.shape[0]:
        raise InvalidValueError(
            "the sparse weight's `rows` and `data` must each have a list for every row, of equal "
            f"lengths. {_REMEDY}"
        )


def _check_stack(matrix: torch.Tensor) -> None:
    arrays = compressed_arrays(matrix)[1]
    try:
        torch.sparse_compressed_tensor(
            *arrays, matrix.shape, layout=matrix.layout, device=matrix.device, check_invariants=True
        )
    except RuntimeError as error:
        raise InvalidValueError(f"the sparse weight is malformed: {error}. {_REMEDY}") from error


def _check_coordinates(coordinates: Any, values: Any, shape: tuple[int, ...]) -> None:
    names = ["row index", "column index"] if len(shape) == 2 else ["index"] * len(shape)
    for indices, size, name in zip(coordinates, shape, names, strict=False):
        if len(indices) != len(values):
            found = f"{len(indices)} indices and {len(values)} values"
            raise InvalidValueError(f"the sparse weight has {found}; they must be equal. {_REMEDY}")
        _check_range(indices, size, name)


def check_compressed(
    shape: tuple[int, ...], offsets: np.ndarray, indices: np.ndarray, stored: int, by_column: bool
) -> None:
    """Check the arrays of CSR or CSC, which hold `stored` entries."""
    _check_offsets(shape, offsets, shape[by_column], stored)
    what = "row index" if by_column else "column index"
    _check_range(indices[: offsets[-1]], shape[not by_column], what)


_Triples = tuple[np.ndarray, np.ndarray, np.ndarray]


def checked_triples(weight: Any) -> _Triples:
    rows, columns, values = _from_torch(weight) if torch.is_tensor(weight) else _from_scipy(weight)
    if not rows.shape == columns.shape == values.shape:
        sizes = f"{rows.size} row indices, {columns.size} column indices and {values.size} values"
        raise InvalidValueError(f"the sparse weight has {sizes}; they must be equal. {_REMEDY}")
    _check_range(rows, weight.shape[0], "row index")
    _check_range(columns, weight.shape[1], "column index")
    return rows, columns, values


def _from_scipy(weight: Any) -> _Triples:
    if weight.format in ("csr", "csc", "bsr"):
        arrays = weight.indptr, weight.indices, weight.data
        return _from_compressed(weight.shape, *arrays, by_column=weight.format == "csc")
    if weight.format == "lil":
        _check_lists(weight)
    try:
        coo = weight.tocoo()
    except ValueError as error:
        raise InvalidValueError(f"the sparse weight is malformed: {error}. {_REMEDY}") from error
    return coo.row, coo.col, coo.data


def _from_torch(weight: torch.Tensor) -> _Triples:
    weight = weight.detach()
    if weight.layout == torch.sparse_coo:
        indices, values = _array(weight._indices()), _array(weight._values())
        if len(indices) == 2:
            return indices[0], indices[1], values
        found = np.nonzero(values)  # a hybrid tensor stores whole rows, or the whole matrix
        rows = indices[0, found[0]] if len(indices) else found[1]
        return rows, found[-1], values[found]
    by_column, parts = compressed_arrays(weight)
    offsets, indices, values = map(_array, parts)
    return _from_compressed(weight.shape, offsets, indices, values, by_column=by_column)


def compressed_arrays(weight: torch.Tensor) -> tuple[bool, tuple[Any, Any, Any]]:
    """Whether it is stored by column, and its offsets, indices and values."""
    if weight.layout in (torch.sparse_csc, torch.sparse_bsc):
        return True, (weight.ccol_indices(), weight.row_indices(), weight.values())
    return False, (weight.crow_indices(), weight.col_indices(), weight.values())


def for_checking(indices: torch.Tensor) -> Any:
    """Indices as the checks take them: an ndarray, or on a GPU, the tensor where it is."""
    if not indices.is_cuda:
        return _array(indices)
    check_memory("a part of the sparse weight", indices)
    return indices


def _array(tensor: torch.Tensor) -> np.ndarray:
    check_memory("a part of the sparse weight", tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _from_compressed(
    shape: tuple[int, ...],
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    by_column: bool,
) -> _Triples:
    height, width = values.shape[1:] if values.ndim == 3 else (1, 1)
    lines = shape[1] // width if by_column else shape[0] // height
    stored = min(len(indices), len(values))
    _check_offsets(shape, offsets, lines, stored)
    major = np.repeat(np.arange(lines, dtype=offsets.dtype), np.diff(offsets))
    minor, values = indices[: len(major)], values[: len(major)]
    rows, columns = (minor, major) if by_column else (major, minor)
    if values.ndim == 1:
        return rows, columns, values
    _check_range(rows, shape[0] // height, "block row index")  # before scaling can overflow
    _check_range(columns, shape[1] // width, "block column index")
    block, down, across = np.nonzero(values)
    rows, columns = rows.astype(np.int64)[block], columns.astype(np.int64)[block]
    return rows * height + down, columns * width + across, values[block, down, across]


def _check_offsets(shape: tuple[int, ...], offsets: np.ndarray, lines: int, stored: int) -> None:
    if offsets.shape != (lines + 1,):
        found = (
            f"{math.prod(offsets.shape)} offsets where its shape {tuple(shape)} needs {lines + 1}"
        )
        raise InvalidValueError(f"the sparse weight has {found}. {_REMEDY}")
    if offsets[0] != 0 or offsets[-1] > stored or (offsets[1:] < offsets[:-1]).any():
        found = np.array2string(np.array(offsets.tolist()), threshold=8, separator=", ")
        needed = f"start at 0, never fall, and end within its {stored} entries"
        raise InvalidValueError(f"the sparse weight's offsets {found} must {needed}. {_REMEDY}")


def _check_range(indices: np.ndarray, size: int, what: str) -> None:
    if 0 in indices.shape:
        return
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < size:
            raise InvalidValueError(
                f"the sparse weight has the {what} {index}, outside 0 to {size - 1}. {_REMEDY}"
            )
