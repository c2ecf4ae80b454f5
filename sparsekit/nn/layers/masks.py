"""Find a tensor's zeros, and put them back. torch's own operations are several times slower."""

import contextlib

import torch
from torch import Tensor

from ...backends.source import runtime
from ...errors import KernelError
from ...host.modes import is_watched
from ...kernels.cpu.dense import zeros
from ...ops.sparse.compute import is_for_kernels
from ...weights.matrix import FLOATS, raw_bits
from ...weights.memory import check_memory, is_row_major


def nonzeros(values: Tensor) -> Tensor:
    if _is_readable(values):
        with contextlib.suppress(KernelError):
            return torch.from_numpy(zeros.find_nonzeros(raw_bits(values), runtime()).view(bool))
    return values != 0


def keep_only(values: Tensor, mask: Tensor) -> None:
    """Clear the values wherever `mask` is false. Autograd is not told."""
    if _is_readable(values) and mask.is_cpu and mask.shape == values.shape and mask.is_contiguous():
        with contextlib.suppress(KernelError):
            zeros.keep_where(raw_bits(values), raw_bits(mask), runtime())
            return
    values.masked_fill_(~mask, 0)


def _is_readable(values: Tensor) -> bool:
    if is_watched() or values.requires_grad or not is_for_kernels(values):
        return False
    check_memory("the weight", values)
    return values.dtype in FLOATS and is_row_major(values)
