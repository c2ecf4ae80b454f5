"""`W @ b` with a planned weight, for a vector or a matrix b that a kernel can read."""

import math
from typing import Any

import torch
from torch import Tensor

from . import companions, dispatch, operands
from .backends.contract import MATMUL
from .backends.transposing import row_major
from .host import torch_private
from .matrices import linear as with_entries
from .planned import PlannedWeight, Route, remember
from .weights.memory import is_row_major


def on_a_known_route(a: PlannedWeight, b: Any) -> Tensor | None:
    """The product, if b is like the last one, which was checked, and is not to be recorded."""
    route = a.last_matmul_route
    if route is None or torch_private.is_instrumented() or not route.accepts(b, None):
        return None
    return None if b.requires_grad and torch.is_grad_enabled() else route.run(b, None)


def takes(a: PlannedWeight, b: Tensor) -> bool:
    """Whether `apply` can do it. `linear` knows every other case."""
    if b.requires_grad and not a.arrived_sparse and torch.is_grad_enabled():
        return False  # its gradient may be best done dense
    return dispatch.takes(b, None, None)


def apply(a: PlannedWeight, b: Tensor) -> Tensor:
    """The product, for a b of the right height."""
    is_recorded = b.requires_grad and torch.is_grad_enabled()
    return _Matmul.apply(b, a) if is_recorded else _multiply(a, b)


def _multiply(a: PlannedWeight, b: Tensor) -> Tensor:
    b, key = operands.checked("b", b, a), (b.shape, MATMUL, torch.get_num_threads())
    run = a.run_for(b.shape[1:], MATMUL)
    if torch_private.is_profiling():
        backend = a.plan(math.prod(b.shape[1:]), MATMUL).backend
        with torch.profiler.record_function(f"sparsekit::{backend}"):
            return run(row_major(b), None)
    if is_row_major(b) and not b.requires_grad:
        route = a.routes.get(key)
        if not (route and route.accepts(b, None)) and (accepts := dispatch.acceptor(b, None)):
            remember(a.routes, key, route := Route(accepts, run))
        a.last_matmul_route = route
    return run(row_major(b), None)


def _through_torch(a: PlannedWeight, b: Tensor) -> Tensor:
    return with_entries.matmul_by(lambda x: dispatch.apply(x, a, None), b)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, b: Tensor, a: PlannedWeight) -> Tensor:
        # Autograd forbids in-place operations on a view that is made in here, so y must not be one.
        ctx.a = a
        if torch_private.count_dispatch_modes():  # which must see the product
            return _through_torch(a, b).clone()
        return _multiply(a, b).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        a = companions.transposed(ctx.a)
        with torch_private.without_autocast():
            return apply(a, grad) if takes(a, grad) else _through_torch(a, grad), None
