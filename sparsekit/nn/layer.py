"""The drop-in `nn.Linear`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import calling
from ..errors import InvalidTypeError
from ..matrix import DenseMatrix, as_matrix
from ..options import Options, checked_flag, checked_options
from ..packed import PackedWeight, check_dtype, unanalysed
from ..planner import Plan
from . import aliases
from .stock import current_parameter, warn_of_hooks
from .vault import Vault
from .weight import SparseWeight, can_wrap


class SparseLinear(nn.Linear):
    """An `nn.Linear` that runs on whichever backend is fastest for its weight and row count.

    Its weight reads and writes as a dense one does, and the next call uses the new values. The
    options are those of `prepare`, and `keep_pattern=True` masks the weight's gradient, so that
    pruned weights stay zero in training.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        rows: int | Iterable[int] | None = None,
        backend: str | None = None,
        memory_budget: float = 1.0,
        working_set: int | None = None,
        measure: bool = False,
        keep_pattern: bool = False,
    ) -> None:
        options = checked_options(rows, backend, memory_budget, working_set, measure)
        check_dtype(dtype or torch.get_default_dtype())
        super().__init__(in_features, out_features, bias, device, dtype)
        self._options, self._keep_pattern = options, checked_flag("keep_pattern", keep_pattern)
        # A fresh weight is about to be overwritten, so it is packed only if it must be checked.
        if can_wrap(self.weight):
            self._wrap(self.weight, pack_now=backend is not None or measure)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        rows: int | Iterable[int] | None = None,
        backend: str | None = None,
        memory_budget: float = 1.0,
        working_set: int | None = None,
        measure: bool = False,
        keep_pattern: bool = False,
    ) -> "SparseLinear":
        """A layer with a copy of `linear`'s parameters. `linear` is left untouched.

        Pruning masks and parametrisations are folded in. Given no options, a copy of a
        SparseLinear keeps that layer's own.
        """
        if not isinstance(linear, nn.Linear):
            raise InvalidTypeError(f"from_linear got a {type(linear).__name__}; pass an nn.Linear")
        if type(linear).forward not in (nn.Linear.forward, SparseLinear.forward):
            raise InvalidTypeError(
                f"{type(linear).__name__} has a forward of its own, which a SparseLinear would "
                "not run; pass a plain nn.Linear that holds its parameters"
            )
        warn_of_hooks(linear)
        weight, bias = (current_parameter(linear, name) for name in ("weight", "bias"))
        layer = cls(
            1,
            1,
            device="meta",
            dtype=weight.dtype,
            rows=rows,
            backend=backend,
            memory_budget=memory_budget,
            working_set=working_set,
            measure=measure,
            keep_pattern=keep_pattern,
        )
        if isinstance(linear, SparseLinear) and layer._options == Options() and not keep_pattern:
            layer._options, layer._keep_pattern = linear._options, linear._keep_pattern
        layer.out_features, layer.in_features = weight.shape
        layer.bias = _copy(bias)
        if weight.is_meta:
            layer.weight = _copy(weight)
        else:
            matrix = as_matrix(weight)
            values = matrix.tensor if isinstance(matrix, DenseMatrix) else matrix.to_dense()
            layer._wrap(values, pack_now=True)
            layer.weight.requires_grad_(weight.requires_grad)
        return layer.train(linear.training)

    def to_linear(self) -> nn.Linear:
        """A stock layer with a copy of the parameters."""
        linear = nn.Linear(1, 1, device="meta")
        linear.in_features, linear.out_features = self.in_features, self.out_features
        linear.weight, linear.bias = (
            _copy(current_parameter(self, name)) for name in ("weight", "bias")
        )
        return linear.train(self.training)

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _uncompiled_forward(self, input)
        parameters = self._parameters  # `self.weight` takes a microsecond
        weight = parameters.get("weight")
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if type(weight) is SparseWeight:
            return weight.linear(input, bias)
        return calling.stock(input, self.weight, bias, self._keep_pattern)

    def plan(self, rows: int) -> Plan:
        """How a call with this many rows would run now."""
        packed, obstacle = self._running()
        plan = packed.plan(rows)
        return plan if obstacle is None else dataclasses.replace(plan, reason=obstacle)

    @property
    def nbytes(self) -> int:
        """All the weight storage that it holds now."""
        # Pruning hooks and parametrisations keep further tensors from which it is made.
        named = [*self.named_parameters(), *self.named_buffers()]
        held = {self.weight, *(tensor for name, tensor in named if "weight" in name)}
        return sum(t.vault.nbytes if isinstance(t, SparseWeight) else t.nbytes for t in held)

    def _running(self) -> tuple[PackedWeight, str | None]:
        """What a call would run on, and what keeps it from the planned layouts, if anything."""
        weight = current_parameter(self, "weight")
        if not isinstance(weight, SparseWeight):
            obstacle = (
                "the weight is a plain tensor, which SparseLinear.from_linear(layer) would pack"
            )
            return unanalysed(weight.detach(), self._options), obstacle
        packed = weight.vault.settle()
        obstacle = "the weight's memory is also held elsewhere, where it could be written to"
        return packed, None if packed is weight.vault.packed else obstacle

    def _wrap(self, values: Tensor, pack_now: bool) -> None:
        """Packed now, the weight is a copy of `values`; otherwise it is their very memory."""
        vault = Vault(
            values, self._options, self._keep_pattern, not pack_now and aliases.is_foreign(values)
        )
        if pack_now:
            vault.pack(self._options, owned=False)
        # What `nn.Parameter` does for a subclass, without the dispatch that makes torch spend over
        # a second on importing its distributed tensors.
        weight: Any = SparseWeight(vault, values).requires_grad_(values.requires_grad)
        weight._is_param = True
        self.weight = weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseLinear":
        """`.to()` and `to_empty()` make a plain parameter when the device changes."""
        before = self._parameters.get("weight")
        super()._apply(fn, recurse)
        after = self._parameters.get("weight")
        if after is not None and after is not before and can_wrap(after):
            self._wrap(after, pack_now=False)
            self.weight.grad = after.grad
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if isinstance(parameter, SparseWeight) and not keep_vars:
                # A view, and not `.data`: autograd must learn of writes through it.
                destination[prefix + name] = parameter.detach().view(parameter.shape).detach()


_uncompiled_forward = torch._disable_dynamo(SparseLinear.forward)


def _copy(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    with torch.inference_mode(False):
        return nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
