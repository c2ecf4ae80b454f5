"""The two products with a pattern on a GPU, by cuSPARSE on the pattern's own arrays."""

import torch
from torch import Tensor

from ...backends.torch_csr import csr_tensor, silence_notices, times
from ...host import torch_private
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
    dtype = values.dtype
    values, b = _operand(values), _operand(b)
    if pattern.by_column:
        pattern, order = pattern.reordered()
        values = values.index_select(0, order)
    with torch_private.without_autocast():
        return times(_matrix(pattern, values), b).to(dtype)


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    dtype = left.dtype
    left, right = _operand(left), _operand(right)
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
    return tensor.detach().resolve_neg().to(summed(tensor.dtype)).contiguous()
