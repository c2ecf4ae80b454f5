"""Make a dense matrix row-major. torch's own copy of a transpose is several times slower."""

import contextlib

import torch
from torch import Tensor

from ..errors import KernelError
from ..kernels.cpu.dense.transpose import Transposition, transpose
from ..kernels.cpu.jit.target import PRECISIONS
from ..weights.matrix import FLOATS, dtype_name
from ..weights.memory import fresh, maker
from .source import runtime

TRANSPOSING = "transposing"  # its name in a profile
SMALLEST = 1 << 12  # elements: below this, torch's copy is done before a kernel has started


def row_major(tensor: Tensor) -> Tensor:
    """A plain tensor whose memory has been checked, or else a contiguous copy of it."""
    if tensor.is_contiguous() or not _is_for_the_kernel(tensor):
        return tensor.resolve_neg().contiguous()
    with contextlib.suppress(KernelError):
        result = fresh(tensor.shape, tensor.dtype)
        transpose_matrices(tensor, (1, *tensor.shape[::-1]), result.data_ptr())
        return result
    return tensor.contiguous()


def in_format(images: Tensor, order: torch.memory_format) -> Tensor:
    """`contiguous`, for a plain tensor on the CPU whose memory has been checked."""
    is_last = order is torch.channels_last
    other = torch.contiguous_format if is_last else torch.channels_last
    is_whole = images.ndim == 4 and images.is_contiguous(memory_format=other)
    if is_whole and not images.is_contiguous(memory_format=order) and images.dtype in FLOATS:
        sides = images.shape[1], images.shape[2] * images.shape[3]
        with contextlib.suppress(KernelError):
            result = maker(images.shape, images.dtype, is_last)()
            shape = len(images), *(sides if is_last else sides[::-1])
            transpose_matrices(images, shape, result.data_ptr())
            return result
    return images.contiguous(memory_format=order)


def transpose_matrices(source: Tensor, shape: tuple[int, ...], target: int, pitch: int = 0) -> None:
    """Transpose the row-major matrices that lie in `source`'s memory, to the address `target`.

    `shape` is their number, rows and columns. `pitch` is from one row of a result to the next, if
    they are not to lie end to end.
    """
    matrices, rows, columns = shape
    job = Transposition(matrices, rows, columns, pitch or rows, source.data_ptr(), target)
    runtime().run(transpose, [PRECISIONS[dtype_name(source.dtype)]], job, size=4 * source.nbytes)


def _is_for_the_kernel(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.stride() == (1, len(tensor))
        and tensor.numel() >= SMALLEST
        and not tensor.is_neg()
    )
