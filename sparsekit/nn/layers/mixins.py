"""What is mixed into a stock layer's class to make it run on a packed weight."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.compiler import is_compiling

from ...errors import UnsupportedError
from ...host.modes import is_recorded, uncompiled
from ...ops import dispatch, gradients, sparse_x
from ...ops.linear import LINEAR
from ...ops.packing import unanalysed
from ...ops.planned import PlannedWeight
from ...ops.sparse.raw import is_sparse
from ...options import AS_USUAL, Options, Use
from ...planning.planner import Plan
from ...weights.filters import Filter
from ...weights.memory import is_plain
from ..compile import operators
from ..frozen.flat import Flat
from ..frozen.read_only import LockedParameters
from ..tensor import functions
from ..tensor.trainable import is_frozen, is_meant_to_train, is_quantized, let_train
from ..tensor.weight import SparseWeight, attributes, can_wrap, parameter
from . import kinds, optimizers, plain, shards
from .stock import current_parameter, current_weight


class SparseLayer(nn.Module):
    weight: Tensor
    bias: Any
    _stock: type[nn.Module]  # the class that it is mixed into
    _options: Options
    _use: Use
    # A frozen weight's `Flat`, in two parts. Dynamo checks a compiled graph's inputs at each call,
    # and is quickest for a module that holds only parameters and constants.
    _flat_data: Any = None
    _flat_facts: Any = None

    def plan(self, rows: int) -> Plan:
        """How a call with this many rows would run now."""
        planned, refusal = running(self)
        plan = planned.plan(rows)
        return plan if refusal is None else dataclasses.replace(plan, reason=refusal)

    @property
    def nbytes(self) -> int:
        """All the weight storage that it holds now."""
        # Pruning hooks and parametrisations keep further tensors from which it is made.
        named = [*self.named_parameters(), *self.named_buffers()]
        held = {self.weight, *(tensor for name, tensor in named if "weight" in name)}
        held = set(map(shards.local, held))
        return sum(t.backing.nbytes if isinstance(t, SparseWeight) else t.nbytes for t in held)

    def extra_repr(self) -> str:
        quantize = options_of(self).quantize
        text = super().extra_repr() + (f", quantize={quantize!r}" if quantize else "")
        return text if self._flat_data is None else f"{text}, frozen"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_parameters": dict(self._parameters)}
        # The flat form suits one machine, and the weight has the values.
        return {name: each for name, each in state.items() if not name.startswith("_flat_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Release 0.1.0 kept `keep_pattern` in `_use` alone.
        self._set_options(dataclasses.replace(self._options, keep_pattern=self._use.keep_pattern))
        self._follow_weight()

    def __prepare_scriptable__(self) -> nn.Module:
        """If its weight is not packed, TorchScript gets a stock layer with the same parameters."""
        if not is_plain(self._parameters.get("weight")):
            return self
        twin = object.__new__(self._stock)
        vars(twin).update(vars(self))
        return twin

    def _follow_weight(self) -> None:
        """Lock a frozen weight in its place and note its flat form, or undo both if it is gone."""
        own, weight = vars(self), self._parameters.get("weight")
        if isinstance(weight, SparseWeight) and weight.backing.flat is not None:
            flat, locked = weight.backing.flat, LockedParameters(self._parameters)
            own.update(_flat_data=flat.data, _flat_facts=flat[1:], _parameters=locked)
            weight.backing.followers[self] = weakref.ref(weight)
        elif own.pop("_flat_data", None) is not None:
            del own["_flat_facts"]
            own["_parameters"] = dict(self._parameters)

    def _frozen_product(self, op: operators.LayerOp, x: Tensor) -> Tensor:
        return operators.frozen_product(op, x, Flat(self._flat_data, *self._flat_facts), self.bias)

    def _set_options(self, options: Options) -> None:
        self._options, self._use = options, kinds.use_of(self, options.keep_pattern)
        optimizers.set_keep_pattern(self, options.keep_pattern)

    def _adopt(self, old: Tensor) -> None:
        """Take over a parameter's very memory, to be packed at the first call."""
        weight = parameter(old, self._options, self._use)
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

    def _apply_to_frozen(self, fn: Callable[[Tensor], Tensor], name: str) -> None:
        weight: Any = self._parameters[name]
        layers = {self, *weight.backing.followers}  # others may share the weight
        with torch.no_grad():
            values = fn(weight)
        if values is not weight and can_wrap(values, weight.ndim):
            weight.assign(values)
        elif values is not weight:  # it has no values now, as on the meta device
            self._parameters.update({name: nn.Parameter(values, is_meant_to_train(weight))})
            self._options = self._options.thawed()
        for layer in layers:
            SparseLayer._follow_weight(layer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseLayer":
        """Do `.to()` and its kin, keeping a packed weight the same object.

        torch would swap it with a new one, which fails while a graph refers to it, and would make
        it a plain parameter when the device changes.
        """
        before = dict(self._parameters)
        packed: dict[str, Any] = {
            name: each for name, each in before.items() if isinstance(each, SparseWeight)
        }
        done = [name for name, weight in packed.items() if is_frozen(weight)]
        for name in done:  # first, since packing can fail
            self._apply_to_frozen(fn, name)
        self._apply_to_others(fn, recurse, packed)
        moved = []
        for name, weight in packed.items():
            if name in done:
                continue
            with torch.no_grad():
                values, grad = fn(weight), weight.grad if weight.grad is None else fn(weight.grad)
            if values is weight:
                if grad is not None:
                    weight.grad = grad
                continue
            if can_wrap(values, weight.ndim):
                if values.device != weight.device and weight.backing.planned is not None:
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
        is_new = after is not before.get("weight")
        if after is not None and is_new and can_wrap(after, kinds.kind_of(self).dimensions):
            self._adopt(after)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._parameters.items():
            if isinstance(own := shards.local(weight), SparseWeight) and not keep_vars:
                view = own.data if is_frozen(own) else own.lent_view()
                destination[prefix + name] = view if own is weight else shards.like(weight, view)


class LinearLayer(SparseLayer):
    def forward(self, input: Tensor) -> Tensor:
        if (
            is_compiling()
            and self._flat_data is not None
            and operators.may_be_frozen(input, self.bias)
        ):
            return self._frozen_product(LINEAR, input)
        if (
            getattr(input, "layout", None) is not strided
            and not is_compiling()
            and is_sparse(input)
        ):
            return self._on_a_sparse_x(input)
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
            held: Any = self.weight if weight is None else weight
            return self._on_another_weight(input, held, bias, use)
        if is_compiling():
            return operators.product(LINEAR, input, weight, bias, use)
        if weight.use != use:  # it was assigned from a layer that uses it otherwise
            return LINEAR.stock(input, weight, bias, use)
        planned = weight.backing.planned
        if planned is None:
            return weight.product(LINEAR, input, bias)
        return dispatch.apply(LINEAR, input, planned, bias, weight, use)  # the same, but quicker

    def to_linear(self) -> nn.Linear:
        """A stock layer with a copy of the parameters."""
        weight, bias = (current_parameter(self, name) for name in ("weight", "bias"))
        linear = nn.Linear(1, 1, device="meta")
        linear.weight, linear.bias = copy_of(weight, self._use), copy_of(bias)
        linear.out_features, linear.in_features = linear.weight.shape
        return linear.train(self.training)

    @uncompiled  # Dynamo skips a frame with a sparse tensor, and would trace those that it calls
    def _on_a_sparse_x(self, x: Any) -> Tensor:
        weight, bias, use = self.weight, self.bias, self._use
        if type(weight) is not SparseWeight:
            return plain.on_a_sparse_x(self, x, weight, bias, use)
        if weight.use != use:
            return LINEAR.stock(x, weight, bias, use)
        planned = weight.backing.planned
        records = is_recorded(weight, bias)
        if planned and not records and (y := sparse_x.directly(x, planned, bias)) is not None:
            return y
        # It takes the dense values, so a weight that is written at each step is not packed for it.
        is_trained = is_recorded(weight)
        may_pack = not is_trained or use.keep_pattern or bool(weight.backing.options.quantize)
        return weight.product(LINEAR, x, bias, may_pack)

    def _on_another_weight(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, use: Use
    ) -> Tensor:
        if not is_compiling():
            if type(weight) is nn.Parameter or type(shards.local(weight)) is not SparseWeight:
                shards.warn_if_dense(self, weight)
            elif shards.is_sharded(weight) and shards.takes(x, weight, bias):
                return shards.linear(x, weight, bias)
        return plain.linear(self, x, weight, bias, use)


class LinearLayerOfX(LinearLayer):
    """For the stock classes whose argument is called `x`."""

    def forward(self, x: Tensor) -> Tensor:
        return LinearLayer.forward(self, x)


class ConvolutionLayer(SparseLayer):
    _conv_forward: Callable[[Tensor, Tensor, Tensor | None], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        """A packed weight takes over the function that the stock `_conv_forward` calls."""
        if (
            is_compiling()
            and self._flat_data is not None
            and operators.may_be_frozen(input, self.bias)
        ):
            x, padding = functions.padded_for(self, input)
            shape = Flat(self._flat_data, *self._flat_facts).shape
            y = functions.on_a_batch(
                self._frozen_product, x, shape, self.stride, padding, self.dilation
            )
            if y is not None:
                return y
        weight, bias = self.weight, self.bias
        if type(weight) is not SparseWeight:
            if not is_compiling():
                shards.warn_if_dense(self, weight)
            weight = gradients.masked(weight, getattr(self, "_use", AS_USUAL))
        elif is_compiling():  # torch 2.11 would not ask the weight
            x, padding = functions.padded_for(self, input)
            settings = self.stride, padding, self.dilation
            y = functions.convolution(SparseWeight, weight.ndim, x, weight, bias, *settings)
            if y is not None:
                return y
        return self._conv_forward(input, weight, bias)


def options_of(layer: nn.Module) -> Options:
    """The options that a layer remembers; for a stock one, the defaults."""
    if not isinstance(layer, SparseLayer):
        return Options()
    weight = shards.local(layer._parameters.get("weight"))
    if layer._options.quantize and isinstance(weight, SparseWeight) and not is_quantized(weight):
        return layer._options.in_floats()  # since rounding would have erased something
    return layer._options


def running(layer: SparseLayer) -> tuple[PlannedWeight, str | None]:
    """What a call would run on now, and why that is not the planned layouts, if it is not."""
    weight, use = current_weight(layer), layer._use
    if not isinstance(weight, SparseWeight) or (weight.use != use and not use.stride):
        refusal = (
            "the weight is a plain tensor, which sparsekit.convert packs unless it is tied, or "
            "an unpruned one in a graph network"
        )
        if shards.is_under_fsdp(layer, weight):
            refusal = shards.FSDP
        filter = Filter.of(weight, use.stride) if use.stride else None
        return unanalysed(use.orient(weight.data), layer._options, filter), refusal
    planned = weight.backing.settle()
    if planned is weight.backing.planned:
        return planned, None
    refusal = "the weight's memory is also held elsewhere, where it could be written to"
    if planned.options.quantize:
        refusal += ", so each call reads all of it before running in int8"
    return planned, refusal


def copy_of(tensor: Tensor | None, use: Use = AS_USUAL) -> Any:
    if tensor is None:
        return None
    with torch.inference_mode(False):
        values = use.orient(tensor.detach().clone()).contiguous()
        return nn.Parameter(values, is_meant_to_train(tensor))
