"""Call a planned weight from torch. All but fused and joined products come through `apply`.

Operands like earlier ones go straight to their kernel, and other plain tensors are checked first.
Both are recorded for autograd if need be. What no kernel can take goes to torch.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ..backends.contract import Operation, Run
from ..errors import OperandError
from ..host import torch_private
from ..host.modes import is_recorded, needs_torchs_rules
from ..host.torch_private import shortcuts
from ..options import AS_USUAL, Use
from ..weights.memory import is_plain
from . import routes
from .operands import Bias, autocast_dtype, autocast_operands, with_memory
from .planned import PlannedWeight


class Op(ABC):
    """One of torch's products, done with a planned weight. Equal ops share their routes.

    Wherever it is given, `weight` is the tensor that gets the weight's gradient.
    """

    operation: Operation | None = None  # what backends do for it, if not the weight's own

    @abstractmethod
    def bind(self, x: Tensor, planned: PlannedWeight, bias: Bias) -> Run | None:
        """Check plain tensors, and return the product for any like them; None if torch must."""

    @abstractmethod
    def rows(self, x: Tensor, planned: PlannedWeight) -> int:
        """The row count that picks the backend."""

    @abstractmethod
    def by_torch(
        self, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any, use: Use
    ) -> Tensor:
        """The product in torch's own operations."""

    @abstractmethod
    def save(self, ctx: Any, x: Tensor, planned: Any, bias: Bias, weight: Any, use: Use) -> None:
        """Save what `backward` needs. In a compiled graph, `planned` is None."""

    @abstractmethod
    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of x, the weight and the bias."""

    def record(
        self, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any, use: Use, run: Run | None
    ) -> Tensor:
        """The product, for autograd. `run` is given if it is known to take these operands."""
        return recorded(x, weight, bias, self, planned, use, run)

    def for_autocast(
        self, x: Tensor, planned: PlannedWeight, dtype: torch.dtype, is_recorded: bool
    ) -> "Op | None":
        """The op for operands in the weight's dtype, whose result is then rounded to `dtype`.

        None leaves the product to torch.
        """
        return self


def apply(
    op: Op, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any = None, use: Use = AS_USUAL
) -> Tensor:
    """The product, as torch's own would be seen by autograd, autocast and any transform."""
    planned.was_read = False
    records = is_recorded(x, bias, weight)
    if (route := routes.find(op, x, planned, bias)) is not None:
        if records:
            return op.record(x, planned, bias, weight, use, route.run)
        return route.run(x, bias)
    if not takes(x, weight, bias):
        if weight is not None and torch_private.is_jit_tracing():
            raise untraceable()
        return op.by_torch(x, planned, bias, weight, use)
    if torch_private.is_any_autocast_enabled() and (dtype := autocast_dtype(planned)):
        if (cast := op.for_autocast(x, planned, dtype, records)) is None:
            return op.by_torch(x, planned, bias, weight, use)
        with torch.autocast(planned.device.type, enabled=False):
            x, bias = autocast_operands(x, bias, planned)
            return apply(cast, x, planned, bias, weight, use).to(dtype)
    if not records:
        return multiply(op, x, planned, bias, weight, use)
    if not torch_private.count_dispatch_modes() and _bind(op, x, planned, bias) is None:
        return op.by_torch(x, planned, bias, weight, use)
    return op.record(x, planned, bias, weight, use, None)


def multiply(
    op: Op, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any = None, use: Use = AS_USUAL
) -> Tensor:
    """The product of plain tensors, without autograd or autocast."""
    if (route := routes.find(op, x, planned, bias)) is not None:
        return route.run(x, bias)
    x = with_memory(x)
    bias = None if bias is None else with_memory(bias)
    if (run := _bind(op, x, planned, bias)) is None:
        return op.by_torch(x, planned, bias, weight, use)
    if not torch_private.is_profiling():
        return run(x, bias)
    backend = planned.plan(op.rows(x, planned), op.operation).backend
    with torch.profiler.record_function(f"sparsekit::{backend}"):
        return run(x, bias)


def _bind(op: Op, x: Tensor, planned: PlannedWeight, bias: Bias) -> Run | None:
    if (run := op.bind(x, planned, bias)) is not None:
        routes.add(op, x, planned, bias, run)
    return run


def takes(x: Any, weight: Any, bias: Any) -> bool:
    """Whether `apply` does this product itself, and does not hand it to torch.

    While autograd records, the answer must not depend on a dispatch mode or a forward-AD level.
    Checkpointing runs the forward pass again, perhaps outside them, and needs the same tensors
    to be saved both times.
    """
    if not (is_plain(x) and (bias is None or is_plain(bias))):
        return False
    if needs_torchs_rules(x, weight, bias) or not torch_private.has_storage(x):
        return False
    if torch_private.count_dispatch_modes() == 0:
        return True
    return is_recorded(x, bias, weight)


def untraceable() -> OperandError:
    return OperandError(
        "torch.jit.trace would keep a packed weight, which it cannot save; call "
        "sparsekit.restore(model) first, or trace the layer's to_linear()"
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Any,
        bias: Bias,
        op: Op,
        planned: PlannedWeight,
        use: Use,
        run: Run | None,
    ) -> Tensor:
        ctx.op = op
        op.save(ctx, x, planned, bias, weight, use)
        if run is not None:
            y = run(x, bias)
        elif torch_private.count_dispatch_modes():  # which must see the product, and may trace it
            return op.by_torch(x, planned, bias, weight, use).clone()
        else:
            y = multiply(op, x, planned, bias, weight, use)
        # Autograd forbids in-place operations on a view that is made in here, so y must not be one.
        return y.detach() if torch_private.may_be_view(y) else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.op.backward(ctx, grad), None, None, None, None


recorded = shortcuts.direct_apply(_Product)
