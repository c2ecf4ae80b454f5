"""The tensor that a SparseLinear shows as its `weight`."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from .. import calling
from ..errors import OperandError
from ..matrix import FLOATS
from ..options import Options
from . import aliases
from .vault import Vault


class SparseWeight(Tensor):
    """Behaves as a dense tensor. Its metadata is free, reads unpack it, and views borrow it."""

    vault: Vault

    @staticmethod
    def __new__(cls, vault: Vault, like: Tensor) -> "SparseWeight":
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(
                cls, like.shape, dtype=like.dtype, device=like.device
            )
        torch._C._set_throw_on_mutable_data_ptr(weight)  # there is none: raise rather than crash
        weight.vault = vault
        return weight

    def __init__(self, vault: Vault, like: Tensor) -> None:
        pass

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        vault = self.vault
        packed = vault.packed
        if packed is None:
            with vault.lock:
                packed = vault.settle()
                if packed is not vault.packed:
                    return calling.apply(x, packed, bias, self, vault.keep_pattern)
        return calling.apply(x, packed, bias, self, vault.keep_pattern)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and not torch.compiler.is_compiling():
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            x, weight, bias = named["input"], named["weight"], named.get("bias")
            if isinstance(weight, cls) and calling.is_direct(x, bias):
                return weight.linear(x, bias)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:  # `Parameter(weight)` needs the same class back
            return cls(args[0].vault, args[0])
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            raise OperandError(
                f"{func.overloadpacket.__name__} cannot change the shape or storage of a packed "
                "weight in place; assign a new tensor to `weight.data` instead"
            )
        lent = [leaf.vault for leaf in _aliased(func, args, kwargs) if isinstance(leaf, cls)]
        opened = {vault: vault.lend() for vault in lent}

        def unwrap(weight: SparseWeight) -> Tensor:
            if weight.vault not in opened:
                opened[weight.vault] = weight.vault.read()
            return opened[weight.vault]

        plain_args, plain_kwargs = pytree.tree_map_only(cls, unwrap, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        outputs = [leaf for leaf in pytree.tree_leaves(result) if calling.is_plain(leaf)]
        # Some operations, such as unsafe_split, make views without saying so.
        for vault, buffer in opened.items():
            if any(aliases.share_memory(output, buffer) for output in outputs):
                vault.lend(buffer)
        return result

    @property
    def data(self) -> Tensor:
        return self.vault.lend().data

    @data.setter
    def data(self, tensor: Tensor) -> None:
        if tensor is self:
            return
        if isinstance(tensor, SparseWeight):
            vault = tensor.vault
        elif can_wrap(tensor):
            vault = self.vault.successor(tensor)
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
            Tensor.data.__set__(self, SparseWeight(vault, tensor))  # type: ignore[attr-defined]
        self.vault = vault

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.data.requires_grad_(self.requires_grad).numpy(force=force)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.numpy(), *args, **kwargs)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.data.requires_grad_(self.requires_grad).__dlpack__(**kwargs)

    def tolist(self) -> Any:
        return self.vault.read().tolist()

    def share_memory_(self) -> "SparseWeight":
        self.vault.lend().share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.vault.packed is None and self.vault.read().is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.vault.read().requires_grad_(self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseWeight":
        rebuild, (values, *rest) = self.__reduce_ex__(0)
        with calling.unwatched():
            twin = memo[id(self)] = rebuild(values.clone(), *rest)
        if self.vault.packed is not None:
            twin.vault.settle()
        if not isinstance(self, torch.nn.Parameter):  # a Parameter's copy has no gradient
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        vault = self.vault
        settings = dataclasses.asdict(vault.options), vault.keep_pattern
        attributes = {name: value for name, value in vars(self).items() if name != "vault"}
        return _rebuild, (vault.read(), *settings, self.requires_grad, attributes)


def _aliased(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation declares that it may write to, or return a view of."""
    declared = func._schema.arguments
    given = dict(zip([argument.name for argument in declared], args, strict=False)) | kwargs
    return pytree.tree_leaves(
        [given.get(argument.name) for argument in declared if argument.alias_info]
    )


def can_wrap(tensor: Any) -> bool:
    return (
        calling.is_plain(tensor)
        and tensor.ndim == 2
        and tensor.dtype in FLOATS
        and not tensor.is_meta
    )


def _rebuild(
    values: Tensor,
    options: dict[str, Any],
    keep_pattern: bool,
    requires_grad: bool,
    attributes: dict[str, Any],
) -> SparseWeight:
    weight = SparseWeight(Vault(values, Options(**options), keep_pattern), values)
    vars(weight).update(attributes)
    weight.requires_grad_(requires_grad)
    return weight
