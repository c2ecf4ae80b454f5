"""The tensor that a converted layer shows as its `weight`."""

import copy
import dataclasses
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import OperandError
from ...host import nested, torch_private
from ...host.concurrency import complete
from ...host.modes import is_recorded, uncompiled, unwatched
from ...migrations import renamed
from ...ops import dispatch
from ...ops.dispatch import Op
from ...ops.operands import Described
from ...ops.planned import PlannedWeight
from ...options import AS_USUAL, Options, Use
from ...weights import pickling
from ...weights.filters import is_channels_last
from ...weights.formats.quantized import QuantizedMatrix
from ...weights.matrix import FLOATS
from ...weights.memory import is_plain, strides_for
from ..compile import handles
from ..compile import operators as graphs
from ..frozen import read_only
from ..frozen.read_only import ReadOnly
from . import aliases, functions, operators, registrations, trainable
from .pattern import PatternWatch
from .storage import WeightStorage

_OWN = {"backing", "handle", "use", "_alias"}  # attributes; any others were set by someone else
# Libraries that ask for an address only to tell tensors apart.
_COMPARING_ADDRESSES = ("accelerate.",)


class SparseWeight(Tensor):
    """Behaves as a dense tensor. Its metadata is free, reads unpack it, and views borrow it.

    While torch.compile traces it, it has a `handle` and no `backing`.
    """

    backing: WeightStorage
    handle: Tensor
    use: Use

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Return a plain Parameter, for libraries that replace one by calling its class."""
        return torch.nn.Parameter(data.clone() if isinstance(data, cls) else data, requires_grad)

    @classmethod
    def blank(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_last: bool = False
    ) -> Any:
        """An instance with metadata and no values. `is_last` makes it channels-last."""
        torch_private.check_layers()
        registrations.guard_data_assignment(cls)
        strides = strides_for(shape, is_channels_last=True) if is_last else None
        with torch.inference_mode(False):
            weight = torch_private.make_wrapper(cls, shape, strides, dtype=dtype, device=device)
        torch_private.forbid_data_pointer(weight)  # there is none: raise rather than crash
        return weight

    @classmethod
    def over(cls, storage: WeightStorage, like: Described) -> "SparseWeight":
        """An instance with `like`'s dtype and device, whose values are the storage's."""
        weight = cls.blank(storage.shape, like.dtype, like.device, storage.is_channels_last)
        return weight.attach(storage)

    def attach(self, storage: WeightStorage) -> "SparseWeight":
        """Take values and options from this storage from now on."""
        own = vars(self)
        handle = own["handle"] if "handle" in own else handles.new_handle(self)
        if own.get("backing") is not storage:
            handles.point(handle, storage)
        own.update(backing=storage, handle=handle, use=storage.use, _alias=None)
        return self

    @property
    def is_traced(self) -> bool:
        return "backing" not in vars(self)

    @property
    def planned_now(self) -> PlannedWeight | None:
        """Its values as (out, in), unless they are lent or it is being traced."""
        return None if self.is_traced else self.backing.planned

    @property
    def lent_values(self) -> Tensor | None:
        """Its values, to be read, unless they are packed or it is being traced."""
        return None if self.is_traced or self.backing.planned else self.backing.read()

    def shelved(self, planned: PlannedWeight) -> Tensor | None:
        return self.backing.shelved(planned)

    @property
    def for_backward(self) -> Tensor:
        """The tensor to save for a backward pass, so that autograd sees what it would with stock.

        `nn.Linear` saves a view, which keeps the old values if `.data` is assigned afterwards. So
        this is an alias too. A convolution, or a layer that stores (in, out), saves the weight
        itself. A dispatch mode may need the address of what is saved, so under one the alias is a
        lent buffer.
        """
        own = vars(self)
        if self.is_traced:
            return self
        if torch_private.count_dispatch_modes():
            with unwatched():
                return self.lent_view()
        if self.use.transposed or self.use.stride:
            return self
        if (alias := own["_alias"]) is None:
            with unwatched():
                alias = own["_alias"] = self.detach()
        return alias

    def lent_view(self) -> Tensor:
        """A plain alias. Unlike with `.data`, autograd learns of writes through it."""
        return self.detach()[...].detach()

    def product(self, op: Op, x: Tensor, bias: Tensor | None, may_pack: bool = True) -> Tensor:
        """The layer's product with x. Values that were written are packed first, if they may be."""
        storage, use = self.backing, self.backing.use
        if may_pack and is_recorded(self):
            may_pack = storage.repays_packing(x)
        return storage.run(lambda each: dispatch.apply(op, x, each, bias, self, use), may_pack)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if func in operators.LINEAR:
            result = functions.linear(cls, *args, **kwargs)
        elif func in functions.CONVOLUTIONS:
            result = functions.convolution(cls, functions.CONVOLUTIONS[func], *args, **kwargs)
        elif not torch.compiler.is_compiling():
            if func in functions.READERS:
                result = functions.reading(cls, func, types, args, kwargs)
            elif func in trainable.SET_REQUIRES_GRAD:
                trainable.before_setting_requires_grad(*args, **kwargs)
        if result is not None:
            return result
        if len(types) > 1 and not torch.compiler.is_compiling():
            result = functions.by_another_class(cls, func, types, args, kwargs)
            if result is not NotImplemented:
                return result
        with torch_private.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    @uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:  # `Parameter(weight)` needs the same class back
            return args[0]._detached()
        if func is graphs.PRODUCT and isinstance(args[1], cls):
            return graphs.on_the_handle(*args)
        is_reshaping = torch.Tag.inplace_view in func.tags
        if is_reshaping and isinstance(args[0], cls) and not args[0].is_traced:
            raise OperandError(
                f"{func.overloadpacket.__name__} cannot change the shape or storage of a packed "
                "weight in place; assign a new tensor to `weight.data` instead"
            )
        leaves = nested.leaves((args, kwargs))
        if any(leaf.is_traced for leaf in leaves if isinstance(leaf, cls)):
            return operators.trace(cls, func, args, kwargs)
        return operators.run(cls, func, args, kwargs)

    def _detached(self) -> "SparseWeight":
        """The result of `detach`, to which torch then gives this one's version counter."""
        twin = SparseWeight.blank(self.shape, self.dtype, self.device, is_channels_last(self))
        vars(twin).update({name: vars(self)[name] for name in _OWN & vars(self).keys()})
        if not self.is_traced:  # it must not follow when this one's `.data` is assigned
            vars(twin).update(handle=handles.alias_of(self.handle), _alias=None)
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # Lowering an exported program makes the inner tensors its parameters for good. It must not
        # depend on this process, so it gets the values.
        if torch_private.is_lowering_export(sys._getframe(1)):
            return ["_dense"], None
        return ["handle"], (self.dtype, self.device, is_channels_last(self), *self.use)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], facts: Any, shape: Sequence[int], _: Any
    ) -> Tensor:
        if "_dense" in inner:
            return inner["_dense"]
        dtype, device, is_last, *use = facts
        weight, handle = SparseWeight.blank(shape, dtype, device, is_last), inner["handle"]
        weight.handle, weight.use = handle, Use(*use)
        if type(handle) is Tensor and not handle.is_meta and not torch_private.is_fake(handle):
            weight.backing = handles.storage_behind(handle)
            weight.attach(weight.backing)
        return weight

    @property
    def _dense(self) -> Tensor:
        return self.backing.read().clone()

    def _stable_hash_for_caching(self) -> str:
        return repr(
            (self.shape, self.stride(), self.dtype, self.device, self.requires_grad, self.use)
        )

    @property
    def data(self) -> Tensor:
        return self.backing.lend().data

    @data.setter
    @uncompiled
    def data(self, tensor: Tensor) -> None:
        if tensor is self:
            return
        if self.backing.options.frozen:
            raise read_only.refusal()
        is_frozen = isinstance(tensor, SparseWeight) and trainable.is_frozen(tensor)
        self.assign(tensor.clone() if is_frozen or isinstance(tensor, ReadOnly) else tensor)

    def assign(self, tensor: Tensor) -> None:
        """`self.data = tensor`, which for a frozen weight only `.to()` may do."""
        if isinstance(tensor, SparseWeight) and tensor.ndim == self.ndim:
            storage = tensor.backing
        elif can_wrap(tensor, self.ndim):
            storage = self.backing.successor(tensor)
        else:
            found = type(tensor).__name__
            if torch.is_tensor(tensor):
                found = f"{tuple(tensor.shape)}, {tensor.dtype}"
            raise OperandError(
                f"a packed weight's data must be a dense floating-point tensor of {self.ndim} "
                f"dimensions, and got {found}; assign a new Parameter to `weight` instead"
            )
        metadata = SparseWeight.over(storage, tensor)

        def assign() -> None:
            with torch_private.without_subclass_functions():
                Tensor.data.__set__(self, metadata)  # type: ignore[attr-defined]
            self.attach(storage)

        complete(assign)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The lent buffer's storage. Under a compiler, or if it is frozen, the empty one."""
        if self.is_traced or self.backing.options.frozen or torch_private.is_building_graph():
            return super().untyped_storage()
        return self.backing.lend().untyped_storage()

    def data_ptr(self) -> int:
        """An error, of the kind that peft expects when it compares tied weights' addresses.

        A library that only compares them too, and expects no error, gets that of the handle.
        """
        if sys._getframe(1).f_globals.get("__name__", "").startswith(_COMPARING_ADDRESSES):
            return self.handle.data_ptr()
        raise NotImplementedError("a packed weight has no address; use that of `weight.data`")

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.data.requires_grad_(self.requires_grad).numpy(force=force)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.numpy(), *args, **kwargs)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.data.requires_grad_(self.requires_grad).__dlpack__(**kwargs)

    def tolist(self) -> Any:
        return self.backing.read().tolist()

    def share_memory_(self) -> "SparseWeight":
        if not self.backing.options.frozen:  # which nobody can write to, and is sent as a copy
            self.backing.lend().share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.backing.is_shared

    def __repr__(self) -> str:  # type: ignore[override]
        if self.is_traced:
            return f"SparseWeight({self._stable_hash_for_caching()})"
        return repr(self.backing.read().requires_grad_(self.requires_grad))

    def __copy__(self) -> "SparseWeight":
        twin = SparseWeight.over(self.backing, self)
        twin.requires_grad_(self.requires_grad)
        vars(twin).update(attributes(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not trainable.can_train(self) and _is_called_by("peft."):
            # peft copies a layer, such as a classifier, to hold an adapter's own weights.
            with unwatched():
                return memo.setdefault(id(self), torch.nn.Parameter(self.backing.read().clone()))
        rebuild, (state, *rest, watch, _) = self.__reduce_ex__(0)
        with unwatched():
            state = state.clone() if isinstance(state, Tensor) else state  # codes never change
            twin = memo[id(self)] = rebuild(state, *rest, copy.deepcopy(watch, memo))
        if self.backing.planned is not None:
            twin.backing.settle()
        if not isinstance(self, torch.nn.Parameter):  # a Parameter's copy has no gradient
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.is_traced:  # Inductor pickles a graph's inputs for its cache's key
            return str, (self._stable_hash_for_caching(),)
        storage = self.backing
        settings = dataclasses.asdict(storage.options), tuple(storage.use)
        others = self.requires_grad, attributes(self), dict(vars(storage.watch))
        state = (None if storage.is_shared else storage.codes()) or storage.read()
        checksum = pickling.checksum(state) if storage.options.frozen else None
        return rebuilt, (state, *settings, *others, checksum)


def _is_called_by(package: str) -> bool:
    """Whether the nearest caller outside `copy`, torch and sparsekit is in this package."""
    names = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    others = (
        name for name in names if name.partition(".")[0] not in ("copy", "torch", "sparsekit")
    )
    return next(others, "").startswith(package)


def attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes that others have set on a parameter."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN}


def parameter(
    held: Tensor | PlannedWeight,
    options: Options,
    use: Use = AS_USUAL,
    watch: PatternWatch | None = None,
) -> Any:
    """A SparseWeight that is a Parameter, over a packed weight or a tensor's very memory."""
    is_foreign = isinstance(held, Tensor) and aliases.is_foreign(held)
    storage = WeightStorage(held, options, use, watch or PatternWatch(), is_foreign)
    weight = SparseWeight.over(storage, held)
    # This is what `nn.Parameter` does for a subclass, without the dispatch that makes torch spend
    # over a second on importing its distributed tensors.
    setattr(weight, torch_private.PARAMETER_FLAG, True)
    return weight


def codes_of(weight: Any) -> QuantizedMatrix | None:
    """A weight's codes and scales, if it is quantised and has not been written to."""
    return weight.backing.codes() if isinstance(weight, SparseWeight) else None


def can_wrap(tensor: Any, dimensions: int = 2) -> bool:
    """Whether a SparseWeight of so many dimensions can stand for this tensor."""
    is_usual = is_plain(tensor) and tensor.dtype in FLOATS and not tensor.is_meta
    return is_usual and tensor.ndim == dimensions


def rebuilt(
    state: pickling.State,
    options: dict[str, Any],
    use: tuple[Any, ...],
    requires_grad: bool,
    others: dict[str, Any],
    watch: dict[str, Any] | None = None,
    checksum: int | None = None,
) -> SparseWeight:
    """Unpickle a weight. Released pickles call this, and 0.1.0's have no `watch`."""
    whole = dataclasses.replace(Options(**renamed(options)), keep_pattern=use[0])
    pickling.check_loaded(state, checksum)
    storage = WeightStorage(state, whole, Use(*use), PatternWatch(**watch or {}))
    weight = SparseWeight.over(storage, state)
    weight.requires_grad_(requires_grad)
    vars(weight).update(others)
    return weight


def _send(weight: SparseWeight) -> tuple[Any, ...]:
    """Pickle a weight for another process, as a copy unless it is lent.

    torch would put the values in shared memory, where they could never be packed again, and which
    lasts only as long as the tensor that was unpacked for this.
    """
    rebuild, (state, *rest) = weight.__reduce_ex__(0)
    if weight.backing.planned is None and isinstance(state, Tensor):
        return rebuild, (state, *rest)
    return _receive, (pickle.dumps(state), *rest)


def _receive(state: bytes, *rest: Any) -> SparseWeight:
    return rebuilt(pickle.loads(state), *rest)


ForkingPickler.register(SparseWeight, _send)
