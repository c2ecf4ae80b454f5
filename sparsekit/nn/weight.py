"""The tensor that a SparseLinear shows as its `weight`."""

import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedOperatorException, is_fake
from torch.utils import _pytree as pytree

from .. import dispatch
from ..dispatch import Use
from ..errors import OperandError
from ..options import Options
from ..planned import PlannedWeight
from ..weights.matrix import FLOATS
from . import aliases, graphs
from .storage import WeightStorage

aten = torch.ops.aten
_LINEAR = (F.linear, aten.linear.default)
_ONLY_READ = (*_LINEAR, torch.matmul, operator.matmul, "matmul", torch.einsum)  # if through views


class SparseWeight(Tensor):
    """Behaves as a dense tensor. Its metadata is free, reads unpack it, and views borrow it.

    While torch.compile traces it, it has a `handle` and no `backing`.
    """

    backing: WeightStorage
    handle: Tensor
    use: Use

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter's replacement by calling its class. They get a plain one."""
        return torch.nn.Parameter(data.clone() if isinstance(data, cls) else data, requires_grad)

    @classmethod
    def blank(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(weight)  # there is none: raise rather than crash
        return weight

    @classmethod
    def over(cls, storage: WeightStorage, like: Tensor) -> "SparseWeight":
        return cls.blank(like.shape, like.dtype, like.device)._attach(storage)

    def _attach(self, storage: WeightStorage) -> "SparseWeight":
        self.backing, self.handle, self.use = storage, storage.handle, storage.use
        return self

    def refill(self, other: "SparseWeight") -> None:
        """Take another's values and plan, as a write that every alias sees."""
        if other.dtype != self.dtype:
            self.grad, self.data = None, other
            return
        self.backing.refill(other.backing)
        self._attach(self.backing)
        torch.autograd.graph.increment_version(self)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        storage = self.backing
        packed = storage.packed
        if packed is None:
            with storage.lock:
                packed = storage.settle()
                if packed is not storage.packed:
                    return dispatch.apply(x, packed, bias, self, storage.use)
        return dispatch.apply(x, packed, bias, self, storage.use)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LINEAR:
            x, weight, bias = _operands(*args, **kwargs)
            if isinstance(weight, cls) and not weight.use.transposed:
                if not torch.compiler.is_compiling():
                    if dispatch.is_direct(x, bias):
                        return weight.linear(x, bias)
                elif not (x.is_nested or graphs.is_exporting()):
                    return graphs.linear(x, weight, bias, weight.use)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @dispatch.uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.detach.default:  # `Parameter(weight)` needs the same class back
            twin = cls.blank(args[0].shape, args[0].dtype, args[0].device)
            vars(twin).update({name: vars(args[0])[name] for name in _OWN & vars(args[0]).keys()})
            return twin
        if func is graphs.LINEAR and isinstance(args[1], cls):
            x, weight, bias, _, transposed = args
            return graphs.PACKED_LINEAR(x, weight.handle, bias, weight.shape[transposed])
        if (
            torch.Tag.inplace_view in func.tags
            and isinstance(args[0], cls)
            and "backing" in vars(args[0])
        ):
            raise OperandError(
                f"{func.overloadpacket.__name__} cannot change the shape or storage of a packed "
                "weight in place; assign a new tensor to `weight.data` instead"
            )
        weights = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        is_traced = any("backing" not in vars(weight) for weight in weights)
        return (_trace if is_traced else _run)(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # Lowering an exported program makes the inner tensors its parameters for good. It must not
        # depend on this process, so it gets the values. torch gives no other sign of this step.
        if sys._getframe(1).f_globals.get("__name__", "").endswith(".subclass_parametrization"):
            return ["_dense"], None
        return ["handle"], (self.dtype, self.device, *self.use)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], facts: Any, shape: Sequence[int], _: Any
    ) -> Tensor:
        if "_dense" in inner:
            return inner["_dense"]
        dtype, device, *use = facts
        weight, handle = SparseWeight.blank(shape, dtype, device), inner["handle"]
        if type(handle) is Tensor and not handle.is_meta and not is_fake(handle):
            return weight._attach(WeightStorage.behind(handle))
        weight.handle, weight.use = handle, Use(*use)
        return weight

    @property
    def _dense(self) -> Tensor:
        return self.backing.read().clone()

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.dtype, self.device, self.requires_grad, self.use))

    @property
    def data(self) -> Tensor:
        return self.backing.lend().data

    @data.setter
    @dispatch.uncompiled
    def data(self, tensor: Tensor) -> None:
        if tensor is self:
            return
        if isinstance(tensor, SparseWeight):
            storage = tensor.backing
        elif can_wrap(tensor):
            storage = self.backing.successor(tensor)
        else:
            found = (
                f"{tuple(tensor.shape)}, {tensor.dtype}"
                if torch.is_tensor(tensor)
                else type(tensor).__name__
            )
            raise OperandError(
                f"a packed weight's data must be a dense floating-point matrix, and got {found}; "
                "assign a new Parameter to `weight` instead"
            )
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, SparseWeight.over(storage, tensor))  # type: ignore[attr-defined]
        self._attach(storage)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.data.requires_grad_(self.requires_grad).numpy(force=force)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.numpy(), *args, **kwargs)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.data.requires_grad_(self.requires_grad).__dlpack__(**kwargs)

    def tolist(self) -> Any:
        return self.backing.read().tolist()

    def share_memory_(self) -> "SparseWeight":
        self.backing.lend().share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.backing.packed is None and self.backing.read().is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        if "backing" not in vars(self):
            return f"SparseWeight({self._stable_hash_for_caching()})"
        return repr(self.backing.read().requires_grad_(self.requires_grad))

    def __copy__(self) -> "SparseWeight":
        twin = SparseWeight.over(self.backing, self).requires_grad_(self.requires_grad)
        vars(twin).update(attributes(self))
        return cast(SparseWeight, twin)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseWeight":
        rebuild, (values, *rest) = self.__reduce_ex__(0)
        with dispatch.unwatched():
            twin = memo[id(self)] = rebuild(values.clone(), *rest)
        if self.backing.packed is not None:
            twin.backing.settle()
        if not isinstance(self, torch.nn.Parameter):  # a Parameter's copy has no gradient
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if "backing" not in vars(self):  # Inductor pickles a graph's inputs for its cache's key
            return str, (self._stable_hash_for_caching(),)
        storage = self.backing
        settings = dataclasses.asdict(storage.options), tuple(storage.use)
        return rebuilt, (storage.read(), *settings, self.requires_grad, attributes(self))


_OWN = {"backing", "handle", "use"}


def attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that others have set on a parameter."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN}


def parameter(
    held: Tensor | PlannedWeight, options: Options, use: Use, foreign: bool = False
) -> Any:
    """A SparseWeight that is a Parameter, over a packed weight or a tensor's very memory."""
    shape = held.shape[::-1] if use.transposed and isinstance(held, PlannedWeight) else held.shape
    weight: Any = SparseWeight.blank(shape, held.dtype, held.device)
    # What `nn.Parameter` does for a subclass, without the dispatch that makes torch spend over a
    # second on importing its distributed tensors.
    weight._is_param = True
    return weight._attach(WeightStorage(held, options, use, foreign))


def _operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    lent = [weight.backing for weight in _aliased(func, args, kwargs)]
    opened = {storage: storage.lend() for storage in lent}

    def unwrap(weight: SparseWeight) -> Tensor:
        if weight.backing not in opened:
            opened[weight.backing] = weight.backing.read()
        return opened[weight.backing]

    plain_args, plain_kwargs = pytree.tree_map_only(SparseWeight, unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    outputs = [leaf for leaf in pytree.tree_leaves(result) if dispatch.is_plain(leaf)]
    # Some operations, such as unsafe_split, make views without saying so.
    for storage, buffer in opened.items():
        if any(aliases.share_memory(output, buffer) for output in outputs):
            storage.lend(buffer)
    return result


def _trace(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A graph reads a copy, where a write would be lost. So what might write breaks the graph."""
    from torch._dynamo.utils import get_current_node

    # Otherwise, torch is only describing a view that was made outside the graph.
    node = get_current_node()
    is_recorded = node and node.target not in _ONLY_READ and not graphs.is_exporting()
    if _aliased(func, args, kwargs) and (is_recorded or func._schema.is_mutable):
        raise UnsupportedOperatorException(func)
    args, kwargs = pytree.tree_map_only(
        SparseWeight,
        lambda weight: graphs.UNPACK(weight.handle, weight.shape, weight.dtype, weight.device),
        (args, kwargs),
    )
    return func(*args, **kwargs)


def _aliased(func: Any, args: Any, kwargs: dict[str, Any]) -> list[SparseWeight]:
    """The weights that an operation declares that it may write to, or return a view of."""
    declared = func._schema.arguments
    given = dict(zip([argument.name for argument in declared], args, strict=False)) | kwargs
    aliased = [given.get(argument.name) for argument in declared if argument.alias_info]
    return [leaf for leaf in pytree.tree_leaves(aliased) if isinstance(leaf, SparseWeight)]


def can_wrap(tensor: Any) -> bool:
    return (
        dispatch.is_plain(tensor)
        and tensor.ndim == 2
        and tensor.dtype in FLOATS
        and not tensor.is_meta
    )


def rebuilt(
    values: Tensor,
    options: dict[str, Any],
    use: tuple[bool, ...],
    requires_grad: bool,
    others: dict[str, Any],
) -> SparseWeight:
    weight = SparseWeight.over(WeightStorage(values, Options(**options), Use(*use)), values)
    vars(weight).update(others)
    weight.requires_grad_(requires_grad)
    return weight
