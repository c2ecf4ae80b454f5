"""Run any operator of torch's that is given a packed weight."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...host import nested, torch_private
from ...weights.memory import is_plain
from ..compile import operators
from . import aliases
from .storage import WeightStorage

LINEAR = (F.linear, torch.ops.aten.linear.default)
_ONLY_READ = (*LINEAR, torch.matmul, operator.matmul, "matmul", torch.einsum)  # if through views

# The schemas of these namespaces declare their writes. Others' do not: `dist.recv` is one.
_TRUTHFUL = ("aten", "prims")


def run(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` with each weight of class `kind` made dense.

    A weight is lent to the operator unless that is known only to read it.
    """
    lent: list[Any] = [leaf for leaf in nested.leaves((args, kwargs)) if isinstance(leaf, kind)]
    if func.namespace in _TRUTHFUL:
        frozen = [each for each in lent if each.backing.options.frozen]  # whose loans only refuse
        lent = _declared_aliases(kind, func, args, kwargs) + frozen
    opened: dict[WeightStorage, Tensor] = {each.backing: each.backing.lend() for each in lent}

    def unwrap(weight: Any) -> Tensor:
        if weight.backing not in opened:
            opened[weight.backing] = weight.backing.read()
        return opened[weight.backing]

    plain_args, plain_kwargs = nested.replaced((args, kwargs), kind, unwrap)
    result = func(*plain_args, **plain_kwargs)
    outputs = [leaf for leaf in nested.leaves(result) if is_plain(leaf)]
    # Some operations, such as unsafe_split, make views without saying so.
    for storage, buffer in opened.items():
        if any(aliases.share_storage(output, buffer) for output in outputs):
            storage.lend(buffer)
    return result


def trace(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record `func` in a graph, on an unpacked copy of each weight of class `kind`.

    A write to that copy would be lost, so an operator that might write breaks the graph.
    """
    node = torch_private.node_being_traced()  # None while torch describes a view made outside
    is_recorded = node and node.target not in _ONLY_READ and not torch_private.is_exporting()
    if _declared_aliases(kind, func, args, kwargs) and (is_recorded or func._schema.is_mutable):
        raise torch_private.GraphBreak(func)

    def unpack(weight: Any) -> Tensor:
        return operators.UNPACK(weight.handle, weight.shape, weight.dtype, weight.device)

    args, kwargs = nested.replaced((args, kwargs), kind, unpack)
    return func(*args, **kwargs)


def _declared_aliases(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The weights that an operator's schema says it may write to, or return a view of."""
    declared = func._schema.arguments
    given = dict(zip([argument.name for argument in declared], args, strict=False)) | kwargs
    aliased = [given.get(argument.name) for argument in declared if argument.alias_info]
    return [leaf for leaf in nested.leaves(aliased) if isinstance(leaf, kind)]
