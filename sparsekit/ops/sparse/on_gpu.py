"""The two products with a pattern on a GPU, on the pattern's own arrays.

A private pattern's float32 product with several columns is our kernel's. cuSPARSE does the rest.
"""

import torch
from torch import Tensor

from ...backends.cuda import csr, launching, pieces
from ...backends.torch_csr import csr_tensor, silence_notices, times
from ...host import devices, torch_private
from ...weights.memory import check_memory, is_plain
from ...weights.numerics import summed
from .pattern import Pattern


def takes(pattern: Pattern, *tensors: Tensor) -> bool:
    """Whether cuSPARSE can read these, and no mode would miss its work."""
    if not (pattern.indices.is_cuda and pattern.is_sound) or torch_private.count_dispatch_modes():
        return False
    return pattern.indices.numel() > 0 and all(
        is_plain(each) and torch_private.has_storage(each) and each.numel() for each in tensors
    )


def product(pattern: Pattern, values: Tensor, b: Tensor) -> Tensor:
    dtype, is_kept = values.dtype, pattern.is_private  # a raw one would be cut up at every call
    (pattern, values), b = pattern.in_csr(_operand(values)), _operand(b)
    is_ours = is_kept and b.dtype is torch.float32 and b.shape[1] > 1
    if is_ours and (run := _own_product(pattern, b.shape[1])):
        y = run(values, b)
    else:
        with torch_private.without_autocast():
            y = times(_matrix(pattern, values.detach()), b.detach()).contiguous()
    return y if y.dtype is dtype else y.to(dtype)


def _own_product(pattern: Pattern, columns: int) -> csr.Product | None:
    known, device = pattern.bound, pattern.indices.device
    if columns not in known and not devices.is_capturing(device):
        gpu, height = devices.gpu(device), pattern.shape[0]
        is_fit = gpu is not None and not launching.unsupported(gpu)
        run = None
        if (
            is_fit
            and height + len(pattern.indices) <= csr.MOST_ITEMS
            and csr.is_sound(columns, device)
        ):
            tables = pattern.derived("pieces", lambda: pieces.cut(pattern.offsets))
            run = csr.bound(pattern.indices, tables, height, columns)
        known[columns] = run
    return known.get(columns)


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    dtype = left.dtype
    left, right = _operand(left).detach(), _operand(right).detach()
    if pattern.by_column:
        pattern, left, right = pattern.T, right, left
    matrix = _matrix(pattern, left.new_zeros(len(pattern.indices)))
    with torch_private.without_autocast():
        return torch.sparse.sampled_addmm(matrix, left, right.T).values().to(dtype, copy=True)


def _matrix(pattern: Pattern, values: Tensor) -> Tensor:
    silence_notices()
    return csr_tensor(pattern.offsets, pattern.indices, values, pattern.shape)


def _operand(tensor: Tensor) -> Tensor:
    """It is widened to the dtype of the sums, in which every card has both products."""
    check_memory("an operand", tensor)
    if tensor.itemsize > 2 and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_neg().to(summed(tensor.dtype)).contiguous()
