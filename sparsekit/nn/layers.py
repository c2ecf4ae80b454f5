"""The drop-in `nn.Linear`."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import dispatch
from ..errors import InvalidTypeError, UnsupportedError
from ..host.modes import unwatched
from ..options import AS_USUAL, LayerArguments, Options, Use, checked, takes_options
from ..planned import PlannedWeight, pack, unanalysed
from ..planning.planner import Plan
from ..weights.matrix import DenseMatrix, as_matrix, format_of
from . import graphs, optimizers, plain
from .pattern import PatternWatch
from .stock import (
    current_parameter,
    has_masked_weight,
    has_own_forward,
    is_transposed,
    warn_of_hooks,
)
from .weight import SparseWeight, attributes, can_wrap, is_meant_to_train, let_train, parameter


class SparseLayer(nn.Module):
    """What is mixed into a stock linear layer's class to make it run on a packed weight."""

    weight: Tensor
    bias: Any
    _stock: type[nn.Module]  # that class
    _options: Options
    _use: Use

    def forward(self, input: Tensor) -> Tensor:
        parameters = self._parameters  # `self.weight` takes a microsecond
        weight = parameters.get("weight")
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        try:
            use = self._use
        except AttributeError:  # another thread has restored it since this call began
            if isinstance(self, SparseLayer):
                raise
            return self.forward(input)
        if type(weight) is not SparseWeight:
            return plain.linear(self, input, self.weight, bias, use)
        if is_compiling():
            return graphs.linear(input, weight, bias, use)
        if weight.use != use:  # it was assigned from a layer that uses it otherwise
            return dispatch.stock(input, weight, bias, use)
        packed = weight.backing.packed
        if packed is None:
            return weight.linear(input, bias)
        return dispatch.apply(input, packed, bias, weight, use)  # the same, with one call fewer

    def plan(self, rows: int) -> Plan:
        """How a call with this many rows would run now."""
        packed, refusal = running(self)
        plan = packed.plan(rows)
        return plan if refusal is None else dataclasses.replace(plan, reason=refusal)

    @property
    def nbytes(self) -> int:
        """All the weight storage that it holds now."""
        # Pruning hooks and parametrisations keep further tensors from which it is made.
        named = [*self.named_parameters(), *self.named_buffers()]
        held = {self.weight, *(tensor for name, tensor in named if "weight" in name)}
        return sum(t.backing.nbytes if isinstance(t, SparseWeight) else t.nbytes for t in held)

    def to_linear(self) -> nn.Linear:
        """A stock layer with a copy of the parameters."""
        weight, bias = (current_parameter(self, name) for name in ("weight", "bias"))
        linear = nn.Linear(1, 1, device="meta")
        linear.weight, linear.bias = _copy(weight, self._use), _copy(bias)
        linear.out_features, linear.in_features = linear.weight.shape
        return linear.train(self.training)

    def extra_repr(self) -> str:
        quantize = self._options.quantize
        return super().extra_repr() + (f", quantize={quantize!r}" if quantize else "")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Release 0.1.0 kept `keep_pattern` in `_use` alone.
        self._set_options(dataclasses.replace(self._options, keep_pattern=self._use.keep_pattern))

    def _set_options(self, options: Options) -> None:
        self._options, self._use = options, Use(options.keep_pattern, is_transposed(self))
        optimizers.set_keep_pattern(self, options.keep_pattern)

    def _adopt(self, old: Tensor) -> None:
        """Take over a parameter's very memory, to be packed at the first call."""
        weight = parameter(old, self._options, self._use.transposed)
        vars(weight).update(attributes(old))
        weight.grad = old.grad
        let_train(weight, is_meant_to_train(old))
        self.weight = weight

    def _apply_to_others(self, fn: Callable[[Tensor], Tensor], recurse: bool, packed: Any) -> None:
        """Let torch apply `fn` to all but the `packed` parameters.

        It works on a shallow copy that lacks them, so that a call on another thread finds them.
        """
        before, others = dict(vars(self)), object.__new__(type(self))
        vars(others).update(before, _parameters=self._parameters | dict.fromkeys(packed))
        super(SparseLayer, others)._apply(fn, recurse)
        applied = vars(others).pop("_parameters")
        self._parameters.update(
            {name: each for name, each in applied.items() if name not in packed}
        )
        vars(self).update({k: v for k, v in vars(others).items() if v is not before.get(k, self)})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseLayer":
        """Do `.to()` and its kin, keeping a packed weight the same object.

        torch would swap it with a new one, which fails while a graph refers to it, and would make
        it a plain parameter when the device changes.
        """
        before = dict(self._parameters)
        packed: dict[str, Any] = {
            name: each for name, each in before.items() if isinstance(each, SparseWeight)
        }
        self._apply_to_others(fn, recurse, packed)
        moved = []
        for name, weight in packed.items():
            with torch.no_grad():
                values, grad = fn(weight), weight.grad if weight.grad is None else fn(weight.grad)
            if values is weight:
                if grad is not None:
                    weight.grad = grad
                continue
            if can_wrap(values):
                if values.device != weight.device and weight.backing.packed is not None:
                    moved.append(weight)
                weight.grad, weight.data = None, values
            else:
                self._parameters[name] = nn.Parameter(values, is_meant_to_train(weight))
            getattr(self, name).grad = grad
            del values
        for weight in moved:  # now, so that the dense model need not fit, nor a call wait
            with contextlib.suppress(UnsupportedError):  # for its options: the next call says so
                weight.backing.pack(owned=True)
        after = self._parameters.get("weight")
        if after is not None and after is not before.get("weight") and can_wrap(after):
            self._adopt(after)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._parameters.items():
            if isinstance(weight, SparseWeight) and not keep_vars:
                destination[prefix + name] = weight.lent_view()


class SparseLinear(SparseLayer, nn.Linear, metaclass=abc.ABCMeta):
    """An `nn.Linear` that runs on whichever backend is fastest for its weight and row count.

    Its weight reads and writes as a dense one does, and the next call uses the new values.
    """

    _stock = nn.Linear

    @takes_options
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerArguments],
    ) -> None:
        """Initialise as `nn.Linear` does."""
        whole = Options().updated(checked(options))
        format_of(dtype or torch.get_default_dtype())  # which refuses any but a float
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_options(whole)
        if can_wrap(self.weight):
            self._adopt(self.weight)
            # A fresh weight is about to be overwritten, so it is packed only to check or round it.
            if whole.backend is not None or whole.measure or whole.quantize:
                self.weight.backing.pack(owned=False)  # type: ignore[attr-defined]

    @classmethod
    @takes_options
    def from_linear(cls, linear: nn.Linear, **options: Unpack[LayerArguments]) -> "SparseLinear":
        """A layer with a copy of `linear`'s parameters. `linear` is left untouched.

        Pruning masks and parametrisations are folded in. A copy of a SparseLinear keeps each of
        that layer's options that is not given.
        """
        if not isinstance(linear, nn.Linear):
            raise InvalidTypeError(f"from_linear got a {type(linear).__name__}; pass an nn.Linear")
        if has_own_forward(linear, also=SparseLayer):
            raise InvalidTypeError(
                f"{type(linear).__name__} has a forward of its own, which a SparseLinear would "
                "not run; pass a plain nn.Linear that holds its parameters"
            )
        warn_of_hooks(linear)
        weight, bias = (current_parameter(linear, name) for name in ("weight", "bias"))
        given = checked(options)
        whole = options_of(linear).updated(given)
        layer = cls(1, 1, device="meta", dtype=weight.dtype, **given)
        layer._set_options(whole)
        layer.out_features, layer.in_features = weight.shape
        layer.bias = _copy(bias)
        if weight.is_meta:
            layer.weight = _copy(weight)
        else:
            with unwatched():
                matrix = as_matrix(weight)
                if not isinstance(matrix, DenseMatrix):
                    matrix = DenseMatrix(matrix.to_dense(), owned=True)
                packed = pack(matrix, whole)
            watch = PatternWatch(had_mask=has_masked_weight(linear))
            layer.weight = parameter(packed, whole, watch=watch)
            let_train(layer.weight, is_meant_to_train(weight))
        return layer.train(linear.training)


def options_of(layer: nn.Module) -> Options:
    """The options that a layer remembers; for a stock one, the defaults."""
    return layer._options if isinstance(layer, SparseLayer) else Options()


def running(layer: SparseLayer) -> tuple[PlannedWeight, str | None]:
    """What a call would run on now, and why that is not the planned layouts, if it is not."""
    weight = current_parameter(layer, "weight")
    if not isinstance(weight, SparseWeight) or weight.use != layer._use:
        refusal = "the weight is a plain tensor, which sparsekit.convert packs unless it is tied"
        return unanalysed(layer._use.orient(weight.data), layer._options), refusal
    packed = weight.backing.settle()
    if packed is weight.backing.packed:
        return packed, None
    refusal = "the weight's memory is also held elsewhere, where it could be written to"
    if packed.options.quantize:
        refusal += ", so each call reads all of it before running in int8"
    return packed, refusal


@functools.cache
def sparse_class(stock: type[nn.Module]) -> type[SparseLayer]:
    """A subclass of `stock`, so that code which tells layers by their class still knows it."""
    if stock is nn.Linear:
        return SparseLinear

    def reduce(layer: SparseLayer, _: Any) -> tuple[Any, ...]:
        return _blank, (stock,), layer.__getstate__()

    members = {"_stock": stock, "__reduce_ex__": reduce, "__module__": __name__}
    if "__repr__" in vars(stock):  # Conv1D's names its class outright
        members["__repr__"] = lambda layer: f"Sparse{stock.__repr__(layer)}"
    return SparseLinear.register(type(f"Sparse{stock.__name__}", (SparseLayer, stock), members))


def _blank(stock: Any) -> SparseLayer:
    """An empty instance, for unpickling. Released pickles call this."""
    return object.__new__(sparse_class(stock))


def _copy(tensor: Tensor | None, use: Use = AS_USUAL) -> Any:
    if tensor is None:
        return None
    with torch.inference_mode(False):
        values = use.orient(tensor.detach().clone()).contiguous()
        return nn.Parameter(values, is_meant_to_train(tensor))
