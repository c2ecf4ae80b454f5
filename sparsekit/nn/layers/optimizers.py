"""Hooks around every optimiser's step. They are registered when they are first needed.

One keeps the zeros of layers that have `keep_pattern`. A masked gradient is not enough for that:
momentum outlives further pruning, and some optimisers mix a matrix's gradients together. The other
warns of an optimiser that holds parameters which a model no longer uses.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import warn
from ...host.concurrency import Lock
from ...host.modes import uncompiled
from ...ops.planned import PlannedWeight
from ..tensor.weight import SparseWeight
from . import masks, stock

_HOOK_KEY = -1  # in an optimiser's tables of hooks, where torch's own keys count up from zero


class _Zeros(NamedTuple):
    """A weight's pattern before a step."""

    weight: Tensor
    mask: Tensor  # true where it was not zero
    planned: PlannedWeight | None  # if the weight still holds this afterwards, nothing wrote to it


class _StepArguments(dict[str, Any]):
    """A step's keyword arguments, which carry the zeros from the hook before it to the one after.

    So a step that calls its parent class's has its own, and one that fails leaves nothing behind.
    """

    zeros: list[_Zeros]


_lock = Lock()
_keeping: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_replaced = WeakIdKeyDictionary()
_shelves = WeakIdKeyDictionary()  # by optimiser
_register_once = functools.cache(register_optimizer_step_pre_hook)


def set_keep_pattern(layer: nn.Module, keep_pattern: bool) -> None:
    """Start or stop keeping a layer's zeros through optimisers' steps."""
    with _lock.current:
        if keep_pattern:
            _register_once(_surround_step)
            _keeping[id(layer)] = layer
        else:
            _keeping.pop(id(layer), None)


def note_replaced(parameter: Tensor) -> None:
    """From now on, warn when an optimiser that holds this parameter takes a step."""
    with _lock.current:
        _register_once(_warn_of_replaced)
        _replaced[parameter] = True


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _kept_weights(optimizer: Optimizer) -> list[Tensor]:
    with _lock.current:
        kept = {id(stock.source(layer, "weight")) for layer in _keeping.values()}
    return [
        weight
        for weight in _parameters(optimizer)
        if id(weight) in kept or (isinstance(weight, SparseWeight) and weight.use.keep_pattern)
    ]


@uncompiled
def _surround_step(optimizer: Optimizer, *_: Any) -> None:
    """Put our two hooks closest to the step, so that the user's own may prune or regrow weights."""
    if _kept_weights(optimizer):
        before: Any = optimizer._optimizer_step_pre_hooks
        after: Any = optimizer._optimizer_step_post_hooks
        before[_HOOK_KEY], after[_HOOK_KEY] = _note_zeros, _restore_zeros
        before.move_to_end(_HOOK_KEY)
        after.move_to_end(_HOOK_KEY, last=False)


@uncompiled
def _note_zeros(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    carrying = _StepArguments(kwargs)
    carrying.zeros = []
    for weight in _kept_weights(optimizer):
        if weight.requires_grad or weight.grad is not None:
            # With a gradient, the step is about to borrow it anyway, so it is unpacked just once.
            values = weight if weight.grad is None else weight.data
            carrying.zeros.append(_Zeros(weight, masks.nonzeros(values), _packed(weight)))
    return args, carrying


@uncompiled
def _restore_zeros(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    shelves = _shelves[optimizer] = []
    for weight, mask, planned in getattr(kwargs, "zeros", []):
        if planned is None or planned is not _packed(weight):
            with torch.no_grad():
                masks.keep_only(weight.data, mask)
            if isinstance(weight, SparseWeight):
                shelves.append(weight.backing.new_shelf())


def _packed(weight: Tensor) -> PlannedWeight | None:
    return weight.backing.planned if isinstance(weight, SparseWeight) else None


@uncompiled
def _warn_of_replaced(optimizer: Optimizer, *_: Any) -> None:
    if _replaced and any(
        each.grad is None and each in _replaced for each in _parameters(optimizer)
    ):
        warn(
            "this optimiser holds weights that sparsekit has since replaced, and will not train "
            "them; make it again from model.parameters()"
        )
