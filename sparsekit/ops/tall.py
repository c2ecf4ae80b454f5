"""`F.linear` and its gradients for a small dense weight and very many rows, all read in place."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..backends.contract import Problem
from ..backends.registry import DENSE, DENSE_SIMD
from ..backends.source import runtime, warn_of_failure
from ..errors import KernelError
from ..host import modes
from ..host.modes import needs_torchs_rules
from ..host.torch_private import shortcuts
from ..kernels.cpu.csr.spmm import Planes, add_planes
from ..kernels.cpu.dense.tall import BLOCK, Tall, tall
from ..kernels.cpu.frame.blocks import ceil_div
from ..kernels.cpu.jit import compiler
from ..kernels.cpu.jit.target import PRECISIONS
from ..planning.analysis import estimator_for
from ..weights import outputs
from ..weights.matrix import dtype_name
from ..weights.structure import imagined
from .operands import Bias
from .sparse import compute

FEWEST_ROWS = 512
FEWEST_PRODUCTS = 1 << 23  # with fewer, the call costs more than the kernel saves
LARGEST_WEIGHT = 1 << 20  # a larger one is worth packing, as BLAS does
PRODUCTS_IN_A_BYTE = 2  # for `Runtime.run`, which counts a thread's work in bytes
_USUAL_SHAPE, _USUAL_ROWS = (512, 512), 1024


def is_tall(x: Tensor, weight: Tensor) -> bool:
    """Whether their sizes suit it."""
    rows, size = math.prod(x.shape[:-1]), weight.numel()
    return rows >= FEWEST_ROWS and rows * size >= FEWEST_PRODUCTS and size <= LARGEST_WEIGHT


def is_slight(x: Tensor, weight: Tensor) -> bool:
    """Whether there is so little to read or multiply that no kernel could repay its call."""
    return weight.numel() * max(math.prod(x.shape[:-1]), 32) < FEWEST_PRODUCTS // 4


def linear(x: Tensor, weight: Tensor, bias: Bias) -> Tensor | None:
    """The product of plain tensors that fit together, or None if torch's should be faster."""
    if not _pays(x.dtype, torch.get_num_threads()):
        return None
    rows, is_recorded = x.reshape(-1, x.shape[-1]), modes.is_recorded(x, weight, bias)
    try:
        for is_deep in {False, is_recorded}:
            compiler.load(tall, runtime().target, PRECISIONS[dtype_name(x.dtype)], is_deep)
    except KernelError as error:
        warn_of_failure(error)
        return None
    y = _recorded(rows, weight, bias) if is_recorded else _product(rows, weight.T, bias)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], len(weight))


@functools.cache
def _pays(dtype: torch.dtype, _threads: int) -> bool:
    """The kernel has no prices. It is used where our other dense one beats BLAS at many rows."""
    if dtype not in (torch.float32, torch.float64):
        return False
    estimator = estimator_for(Problem.here(imagined(_USUAL_SHAPE, 0), dtype, torch.device("cpu")))
    ours, stock = (estimator(backend, _USUAL_ROWS).seconds for backend in (DENSE_SIMD, DENSE))
    return ours < stock


def _product(a: Tensor, b: Tensor, bias: Bias, is_deep: bool = False) -> Tensor:
    """`a @ b + bias`, or if it `is_deep`, `a.T @ b`."""
    a, b = compute.operand(a, a.dtype), compute.operand(b, a.dtype)
    (depth, width), height = b.shape, a.shape[is_deep]
    start = a.new_zeros(width) if bias is None else compute.operand(bias, a.dtype)
    y, precision = outputs.result((height, width), a.dtype), PRECISIONS[dtype_name(a.dtype)]
    units = (
        min(torch.get_num_threads(), ceil_div(depth, BLOCK)) if is_deep else ceil_div(height, BLOCK)
    )
    others = a.new_empty((units - 1) * is_deep * y.numel())
    addresses = (each.data_ptr() for each in (a, b, start, y, others))
    size = height * width * depth // PRODUCTS_IN_A_BYTE
    runtime().run(
        tall, (precision, is_deep), Tall(height, width, depth, units, *addresses), size=size
    )
    if len(others):
        planes = Planes(y.numel(), units - 1, y.data_ptr(), others.data_ptr())
        runtime().run(add_planes, [precision.summed], planes, size=others.nbytes)
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return _product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        if _is_for_torch(grad, x, weight):
            of_x = None if weight is None else grad.mm(weight)
            return of_x, None if x is None else grad.T.mm(x), of_bias
        grad = compute.operand(grad, grad.dtype)
        of_x = None if weight is None else _product(grad, weight, None)
        return of_x, None if x is None else _product(grad, x, None, is_deep=True), of_bias


def _is_for_torch(grad: Tensor, x: Tensor | None, weight: Tensor | None) -> bool:
    """`.data` may have been assigned since the forward pass, so shapes are checked again."""
    if torch.is_grad_enabled() or needs_torchs_rules(grad) or torch.compiler.is_compiling():
        return True
    for saved, size in [(x, len(grad)), (weight, grad.shape[1])]:
        if saved is not None and not (
            compute.is_for_kernels(saved)
            and (saved.ndim, len(saved), saved.dtype) == (2, size, grad.dtype)
        ):
            return True
    return not compute.is_for_kernels(grad)


_recorded = shortcuts.direct_apply(_Linear)
