"""A caller's sparse matrix as `Entries`. CSR and CSC keep their own arrays."""

import contextlib
import copy
import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...backends.cpu.csr import bound, product_recipe
from ...backends.source import warn_of_failure
from ...backends.torch_csr import times
from ...errors import KernelError
from ...host import torch_private
from ...host.modes import is_watched, needs_torchs_rules, unwatched
from ...kernels.cpu.csr.frame import Lines
from ...kernels.cpu.csr.spmm import by_columns
from ...weights import outputs
from ...weights.matrix import SparseMatrix, as_tensor, dtype_name, format_of
from ...weights.memory import check_memory, has_memory, is_plain, is_row_major
from ...weights.sparse_input import canonical, check_indices
from .entries import Entries
from .pattern import Pattern

COMPRESSED = torch.sparse_csr, torch.sparse_csc
_SPARSE = frozenset([*COMPRESSED, torch.sparse_coo, torch.sparse_bsr, torch.sparse_bsc])
_INDEX_TYPES = np.dtype(np.int32), np.dtype(np.int64)
_SUMMED = {np.dtype(name): name for name in ("float32", "float64")}

_sound = WeakIdKeyDictionary()  # by tensor on a GPU: its state when its indices were checked


def is_sparse(operand: Any) -> bool:
    if isinstance(operand, Tensor):
        return operand.layout in _SPARSE
    return scipy.sparse.issparse(operand)


def entries_of(matrix: Any, dtype: torch.dtype | None = None, is_copied: bool = False) -> Entries:
    """A two-dimensional matrix of floats.

    One of scipy's may be given another `dtype`, and copied, since autograd cannot see writes to it.
    """
    if isinstance(matrix, Tensor):
        format_of(matrix.dtype)
        is_trained = matrix.requires_grad and matrix.is_leaf and torch.is_grad_enabled()
        if is_trained and matrix.layout not in (torch.sparse_coo, torch.sparse_csr):
            check_indices(matrix)
            matrix = _AsCoo.apply(matrix)
        return _from_compressed(matrix) if matrix.layout in COMPRESSED else _from_triples(matrix)
    with unwatched():
        if matrix.format in ("csr", "csc") and _is_regular(matrix):
            arrays = matrix.indptr, matrix.indices, matrix.data
            offsets, indices, values = (as_tensor(a.copy() if is_copied else a) for a in arrays)
            pattern = Pattern(offsets, indices, matrix.shape, by_column=matrix.format == "csc")
        else:
            clean = SparseMatrix(matrix if dtype is None else _widened(matrix))
            offsets, indices = (torch.from_numpy(a).long() for a in (clean.offsets, clean.columns))
            pattern, values = Pattern(offsets, indices, clean.shape), clean.values
        values = values.to(dtype or values.dtype)
    format_of(values.dtype)
    return Entries(pattern, values)


class _AsCoo(torch.autograd.Function):
    """A leaf in COO, as its gradient stays: torch cannot accumulate one in CSC or in blocks."""

    @staticmethod
    def forward(_: Any, matrix: Tensor) -> Tensor:
        return matrix.to_sparse_coo().coalesce()

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return grad


def in_floats(weight: Any) -> Any:
    """A sparse matrix of booleans or integers in float32, or in float64 if it needs that.

    Anything else is returned as it is.
    """
    if not is_sparse(weight):
        return weight
    if isinstance(weight, Tensor):
        if weight.is_floating_point() or weight.is_complex():
            return weight
        wide = weight.to(torch.float64)
        return wide.float() if _fits_float32(wide) else wide
    if weight.dtype.kind not in "biu":
        return weight
    check_indices(weight)
    wide = _widened(weight.tocsr() if weight.format in ("dok", "lil") else weight)
    if _fits_float32(wide):
        wide.data = wide.data.astype(np.float32)
    return wide


def _fits_float32(matrix: Any) -> bool:
    return matrix.ndim != 2 or np.abs(canonical(matrix).data).max(initial=0) <= 2**24


def _widened(matrix: Any) -> Any:
    """One whose duplicates sum without overflow. scipy's `astype` would sum them first."""
    if matrix.format in ("dok", "lil"):  # which have none
        return matrix
    twin = copy.copy(matrix)
    twin.data = matrix.data.astype(np.float64)
    return twin


def _is_regular(matrix: Any) -> bool:
    """Whether a kernel can take a scipy matrix's three arrays as they are."""
    offsets, indices, values = matrix.indptr, matrix.indices, matrix.data
    return (
        offsets.dtype == indices.dtype
        and indices.dtype in _INDEX_TYPES
        and offsets.ndim == indices.ndim == 1
        and values.shape == indices.shape
        and offsets.flags.c_contiguous
        and indices.flags.c_contiguous
        and values.flags.c_contiguous
    )


def _from_compressed(matrix: Tensor) -> Entries:
    by_column = matrix.layout is torch.sparse_csc
    with unwatched() if is_watched() else contextlib.nullcontext():  # which is 10 us quicker
        offsets = matrix.ccol_indices() if by_column else matrix.crow_indices()
        indices = matrix.row_indices() if by_column else matrix.col_indices()
        own = offsets, indices
        if offsets.dtype != indices.dtype or indices.dtype not in (torch.int32, torch.int64):
            offsets, indices = offsets.long(), indices.long()
        offsets, indices, values = offsets.contiguous(), indices.contiguous(), matrix.values()
    if matrix.requires_grad:  # only then, since torch's transforms refuse a CSR tensor
        values = matrix.values()
    if values.shape != indices.shape or indices.ndim != 1:
        return _from_triples(matrix)
    shape = matrix.shape[0], matrix.shape[1]
    pattern = Pattern(offsets, indices, shape, by_column)
    if indices.is_cuda:
        is_own = offsets is own[0] and indices is own[1] and values.is_contiguous()
        pattern = _checked_once(pattern, matrix, is_own)
    return Entries(pattern, values)


def _checked_once(pattern: Pattern, matrix: Tensor, is_own: bool) -> Pattern:
    """A GPU's pattern, checked there. That waits for it, so a tensor's verdict is remembered.

    It is not unless the pattern `is_own`: on the very arrays that `gpu_product` would hand over.
    A write that goes round the tensor's version counter is missed, and is then as unsafe as it is
    in torch's own product.
    """
    arrays = pattern.offsets, pattern.indices
    version = None if matrix.is_inference() or not is_own else torch_private.version_of(matrix)
    state = version, pattern.shape, *((each.data_ptr(), len(each)) for each in arrays)
    if version is None or _sound.get(matrix) != state:
        pattern.check()
        with unwatched():
            if int(pattern.offsets[-1]) != len(pattern.indices):  # which cuSPARSE counts on
                return pattern
        if version is not None:
            _sound[matrix] = state
    return dataclasses.replace(pattern, is_checked=True)


def gpu_product(a: Any, b: Any) -> Tensor | None:
    """`a @ b` straight by cuSPARSE, without the microseconds that a small product would notice.

    None unless `a` is a CSR tensor that was found sound, and no gradient or cast is wanted.
    """
    if type(a) is not Tensor or (state := _sound.get(a)) is None or not is_plain(b):
        return None
    if a.layout is not torch.sparse_csr or a.is_inference():
        return None
    if state[:2] != (torch_private.version_of(a), a.shape) or not 0 < b.ndim < 3:
        return None
    if (b.dtype, b.device, b.shape[0]) != (a.dtype, a.device, state[1][1]) or b.itemsize < 4:
        return None
    if a.requires_grad or b.requires_grad or not (is_row_major(b) and b.numel()):
        return None
    if is_watched() or needs_torchs_rules(b) or torch_private.is_any_autocast_enabled():
        return None
    check_memory("b", b)
    return torch.mv(a, b) if b.ndim == 1 else times(a, b).contiguous()


def _from_triples(matrix: Tensor) -> Entries:
    with unwatched():
        check_indices(matrix)  # torch's own conversions trust them
    coo = (matrix if matrix.is_sparse else matrix.to_sparse_coo()).coalesce()
    values, (n_out, n_in) = coo.values(), matrix.shape
    with unwatched():
        places = coo.indices()
        for size in values.shape[1:]:  # a hybrid tensor stores whole rows, or the whole matrix
            within = torch.arange(size, device=places.device).repeat(places.shape[1])
            places = torch.cat([places.repeat_interleave(size, 1), within[None]])
        rows, columns = places
        # A tensor may only claim to be coalesced.
        order = rows.argsort(stable=True) if (rows.diff() < 0).any() else None
        offsets = torch.cat([rows.new_zeros(1), rows.bincount(minlength=n_out).cumsum(0)])
        columns = columns.contiguous() if order is None else columns[order]
    values = values.flatten() if order is None else values.flatten()[order]
    return Entries(Pattern(offsets, columns, (n_out, n_in), is_checked=columns.is_cuda), values)


def lines_of(a: Any) -> tuple[Lines, int] | None:
    """A CSR tensor's arrays for a kernel, which checks the indices, and the bytes of an index.

    None unless it is an ordinary one on the CPU, and no part of torch needs to see its product.
    """
    if type(a) is not Tensor or a.layout is not torch.sparse_csr or a.requires_grad:
        return None
    if not (a.is_cpu and a.ndim == 2 and a.dtype in (torch.float32, torch.float64)):
        return None
    if is_watched() or torch_private.is_instrumented() or torch_private.is_any_autocast_enabled():
        return None
    arrays = offsets, indices, values = a.crow_indices(), a.col_indices(), a.values()
    (rows, width), count = a.shape, indices.numel()
    if offsets.dtype is not indices.dtype or indices.dtype not in (torch.int32, torch.int64):
        return None
    if not rows or offsets.shape != (rows + 1,) or values.shape != (count,):
        return None
    for each in arrays:
        if not (is_row_major(each) and has_memory(each)):
            return None
    addresses = offsets.data_ptr(), indices.data_ptr(), values.data_ptr()
    return Lines(rows, width, count, *addresses, False), indices.itemsize


def tensor_product(a: Any, b: Any) -> Tensor | None:
    """`a @ b` for a CSR tensor, without the microseconds that a small product would notice.

    None unless they are sound and fit together, and no gradient is wanted.
    """
    if (found := lines_of(a)) is None:
        return gpu_product(a, b)
    lines, index_bytes = found
    if not (is_plain(b) and b.is_cpu and b.dtype is a.dtype and 0 < b.ndim < 3) or b.requires_grad:
        return None
    if not (b.numel() and b.shape[0] == lines.width and is_row_major(b) and has_memory(b)):
        return None
    columns, y = b.numel() // lines.width, outputs.result((lines.rows, *b.shape[1:]), b.dtype)
    try:
        launch = bound(product_recipe(columns), lines, dtype_name(b.dtype), index_bytes, columns)
    except KernelError:  # which the longer way reports
        return None
    return y if launch(lines, b.data_ptr(), 0, y.data_ptr()) else None


def array_product(a: Any, b: np.ndarray) -> np.ndarray | None:
    """`a @ b` for scipy's CSR or CSC, without the microseconds that making tensors would take.

    None unless these are sound, fit together and have one dtype, in which the kernels sum.
    """
    by_column, dtype, shape = a.format == "csc", _SUMMED.get(b.dtype), a.shape
    if not (dtype and (by_column or a.format == "csr") and a.data.dtype == b.dtype):
        return None
    if len(shape) != 2 or not 0 < b.ndim < 3 or len(b) != shape[1] or not (b.size and shape[0]):
        return None
    offsets, indices, values = a.indptr, a.indices, a.data
    rows, width = shape[::-1] if by_column else shape
    if not _is_regular(a) or len(offsets) != rows + 1:
        return None
    b, columns = np.ascontiguousarray(b), b.size // len(b)
    y = np.empty((shape[0], *b.shape[1:]), b.dtype)
    addresses = offsets.ctypes.data, indices.ctypes.data, values.ctypes.data
    lines = Lines(rows, width, len(indices), *addresses, False)
    recipe = by_columns if by_column else product_recipe(columns)
    try:
        launch = bound(recipe, lines, dtype, indices.itemsize, columns)
    except KernelError as error:
        warn_of_failure(error)
        return None
    return y if launch(lines, b.ctypes.data, 0, y.ctypes.data) else None


def to_scipy(entries: Entries) -> Any:
    """A scipy array on the same memory. scipy has no 16-bit floats, so those become float32."""
    pattern, values = entries.pattern, entries.values
    values = values.float() if values.itemsize == 2 else values
    arrays = (each.numpy(force=True) for each in (values, pattern.indices, pattern.offsets))
    kind = scipy.sparse.csc_array if pattern.by_column else scipy.sparse.csr_array
    return kind(tuple(arrays), pattern.shape)
