"""The product with a list of edges as it is, for a graph too small to be worth sorting."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.source import runtime, warn_of_failure
from ...errors import KernelError
from ...host.modes import is_recorded, needs_torchs_rules
from ...host.torch_private import shortcuts
from ...kernels.cpu.csr import edges as kernel
from ...weights.memory import check_memory
from . import compute

DTYPES = torch.float32, torch.float64


class Direction(NamedTuple):
    shape: tuple[int, int]  # how many targets and sources there are
    targets: int  # the row of the list that has them

    def reversed(self) -> "Direction":
        return Direction((self.shape[1], self.shape[0]), 1 - self.targets)


def product(
    edges: Tensor, direction: Direction, weights: Tensor | None, b: Tensor, is_mean: bool
) -> Tensor | None:
    """Each target's sum or mean of its sources' rows of b; None if an index is out of range.

    The operands are plain tensors on the CPU. Weights need no gradient, and a mean takes none.
    """
    if is_mean:
        weights = b.new_empty(edges.shape[1])
    try:
        y = _multiply(edges, direction, weights, b.detach(), is_mean)
    except KernelError as error:
        warn_of_failure(error)
        return None
    if y is None or not is_recorded(b):
        return y
    return _recorded(b, edges, direction, weights, [y])


def _multiply(
    edges: Tensor, direction: Direction, weights: Tensor | None, b: Tensor, is_mean: bool
) -> Tensor | None:
    check_memory("the list of edges", edges)
    b, (apart, stride), size = compute.operand(b, b.dtype), edges.stride(), edges.itemsize
    weights = None if weights is None else compute.operand(weights, b.dtype)
    kind = kernel.MEAN if is_mean else kernel.UNWEIGHTED if weights is None else kernel.WEIGHTED
    y, rows = b.new_empty((direction.shape[0], b.shape[1])), (0, apart * size)
    first = edges.data_ptr()
    ends = first + rows[direction.targets], first + rows[1 - direction.targets]
    scales = 0 if weights is None else weights.data_ptr()
    dense = *direction.shape, b.shape[1], b.data_ptr(), y.data_ptr()
    job = kernel.Edges(edges.shape[1], stride, *ends, kind, scales, *dense)
    return y if kernel.bind(runtime(), b.itemsize, size)(job) else None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, edges: Tensor, direction: Direction, weights: Any, result: list[Tensor]
    ) -> Tensor:
        ctx.save_for_backward(edges, weights)
        ctx.back = direction.reversed()
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (edges, weights), back, y = ctx.saved_tensors, ctx.back, None
        if compute.is_for_kernels(grad) and not needs_torchs_rules(grad):
            y = product(edges, back, weights, grad, is_mean=False)
        if y is None:  # a mode or a transform must see it, or the edges have been overwritten
            rows = grad.index_select(0, edges[1 - back.targets])
            rows = rows if weights is None else rows * weights[:, None]
            y = grad.new_zeros(back.shape[0], grad.shape[1]).index_add(0, edges[back.targets], rows)
        return y, None, None, None, None


_recorded = shortcuts.direct_apply(_Product)
