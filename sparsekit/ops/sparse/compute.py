"""The two products with a pattern, by our kernels, by cuSPARSE, or by torch's own operations.

    product   (pattern, values) @ b
    sampled   left @ right.T, at the pattern's entries

Dense operands are matrices with the values' dtype and device. The `portable` forms work on any
device, and under any mode or transform. They take entries in runs, which bounds their memory.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...backends.cpu.csr import bound, product_recipe
from ...backends.source import warn_of_failure
from ...backends.transposing import row_major
from ...errors import InvalidValueError, KernelError
from ...host import torch_private
from ...kernels.cpu.csr.frame import Lines
from ...kernels.cpu.csr.sddmm import sampled as sampled_recipe
from ...kernels.cpu.csr.spmm import by_columns
from ...weights import outputs
from ...weights.matrix import dtype_name
from ...weights.memory import check_memory, is_plain, zeroed
from ...weights.numerics import summed
from . import on_gpu
from .pattern import Pattern

RUN = 1 << 22  # products that a portable form holds at once


def is_for_kernels(*tensors: Tensor) -> bool:
    """Whether a kernel can read these, and no mode would miss its work."""
    if torch.compiler.is_dynamo_compiling():  # as compiled autograd is, in a backward pass
        return False
    return torch_private.count_dispatch_modes() == 0 and all(
        is_plain(each) and each.is_cpu and torch_private.has_storage(each) for each in tensors
    )


def product(pattern: Pattern, values: Tensor, b: Tensor) -> Tensor:
    if on_gpu.takes(pattern, values, b):
        return on_gpu.product(pattern, values, b)
    if is_for_kernels(values, b) and b.numel() and pattern.shape[0]:
        try:
            return _product(pattern, values, b)
        except KernelError as error:
            warn_of_failure(error)
    return portable_product(pattern, values, b)


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    if on_gpu.takes(pattern, left, right):
        return on_gpu.sampled(pattern, left, right)
    if is_for_kernels(left, right) and left.numel() and right.numel():
        try:
            sums = zeroed(pattern.indices.shape, summed(left.dtype))
            add_sampled(pattern, left, right, sums)
            return sums.to(left.dtype)
        except KernelError as error:
            warn_of_failure(error)
    return portable_sampled(pattern, left, right)


def add_sampled(pattern: Pattern, left: Tensor, right: Tensor, sums: Tensor) -> None:
    """Add to `sums`, which has a number for each entry."""
    left, right = (operand(each, sums.dtype) for each in (left, right))
    if pattern.by_column:
        left, right = right, left
    a, index_bytes = lines(pattern, None), pattern.indices.itemsize
    launch = bound(sampled_recipe, a, dtype_name(sums.dtype), index_bytes, left.shape[1])
    if not launch(a, right.data_ptr(), left.data_ptr(), sums.data_ptr()):
        raise _malformed(pattern)


def _product(pattern: Pattern, values: Tensor, b: Tensor) -> Tensor:
    dtype, columns = values.dtype, b.shape[1]
    values, b = operand(values, dtype), operand(b, summed(dtype))
    if pattern.is_private:
        pattern, values = pattern.in_csr(values)
    recipe = by_columns if pattern.by_column else product_recipe(columns)
    a, y = lines(pattern, values), outputs.result((pattern.shape[0], columns), b.dtype)
    launch = bound(recipe, a, dtype_name(dtype), pattern.indices.itemsize, columns)
    if not launch(a, b.data_ptr(), 0, y.data_ptr()):
        raise _malformed(pattern)
    return y if y.dtype is dtype else y.to(dtype)


def operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    check_memory("an operand", tensor)
    return row_major(tensor if tensor.dtype is dtype else tensor.to(dtype))


def lines(pattern: Pattern, values: Tensor | None) -> Lines:
    offsets, indices = pattern.offsets, pattern.indices
    rows, width = pattern.shape[::-1] if pattern.by_column else pattern.shape
    if not pattern.is_private:
        check_memory("a part of the sparse matrix", offsets)
        check_memory("a part of the sparse matrix", indices)
        if offsets.shape != (rows + 1,):
            raise _malformed(pattern)
    addresses = offsets.data_ptr(), indices.data_ptr(), 0 if values is None else values.data_ptr()
    return Lines(rows, width, len(indices), *addresses, pattern.is_private)


def _malformed(pattern: Pattern) -> InvalidValueError:
    pattern.check()
    return InvalidValueError("the sparse matrix changed while it was in use; try again")


def portable_product(pattern: Pattern, values: Tensor, b: Tensor) -> Tensor:
    (rows, columns), wide = pattern.coordinates(), summed(values.dtype)
    y = b.new_zeros(pattern.shape[0], b.shape[1], dtype=wide)
    for run in _runs(len(rows), b.shape[1], y.numel()):
        y = y.index_add(0, rows[run], values[run, None].to(wide) * b.index_select(0, columns[run]))
    return y.to(values.dtype)


def portable_sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    (rows, columns), wide = pattern.coordinates(), summed(left.dtype)
    sums = [
        (left.index_select(0, rows[run]).to(wide) * right.index_select(0, columns[run])).sum(1)
        for run in _runs(len(rows), left.shape[1], 0)
    ]
    unused = len(pattern.indices) - len(rows)  # scipy's arrays may be longer than the offsets say
    return torch.cat([*sums, left.new_zeros(unused, dtype=wide)]).to(left.dtype)


def _runs(entries: int, columns: int, results: int) -> Iterator[slice]:
    """At least one run. Each is worth the copy of the outputs that it costs."""
    length = max(max(RUN, results) // max(columns, 1), 1)
    return (slice(first, min(first + length, entries)) for first in range(0, entries or 1, length))
