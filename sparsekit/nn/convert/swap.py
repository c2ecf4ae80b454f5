"""Change a model's layers and parameters, losing nothing that hung on them.

A layer changes its class and stays the same object, since a model may also refer to it from a list,
a closure or a hook, and would otherwise go on running the old one.

All that can fail is done first. The changes are then ordered so that the layer works after each,
for another thread or a forked child, and they can be repeated, so that `complete` can finish them
after Ctrl-C.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...host import pages, torch_private
from ...host.concurrency import complete
from ...host.modes import unwatched
from ...options import AS_USUAL, Options
from ...weights.memory import is_plain
from ..layers import optimizers, plain, shards, stock
from ..layers.classes import sparse_class
from ..layers.mixins import SparseLayer
from ..tensor import aliases
from ..tensor.trainable import is_frozen, is_meant_to_train, is_quantized, let_train
from ..tensor.weight import SparseWeight, attributes
from .decide import Decision, Unplanned
from .discovery import Site


def apply(model: Any, site: Site, decision: Decision, warned: list[bool]) -> Any:
    """Carry out a decision, and return the model, which is new if it is the layer.

    A packed weight that is borrowed stays lent, since it may yet be written to.
    """
    old = site.packed_weight
    is_borrowed = old is not None and old.backing.is_borrowed
    if isinstance(decision, Unplanned):
        if decision.refusal is None and old is not None and not is_borrowed:
            old.backing.pack(owned=False)
    elif decision.refusal is None and decision.stays_in_place:
        make_sparse_in_place(site, decision.options)
    elif decision.refusal is None:
        weight = decision.pack(site, warned)
        if old is not None and weight.backing.planned is not None:
            old.backing.watch.compare(weight.backing.planned)
        return install(model, site, weight, with_values=not is_borrowed)
    return model


def install(model: Any, site: Site, weight: SparseWeight, with_values: bool = True) -> Any:
    """Give a site's layers a packed weight, and return the model, which is new if it is the layer.

    A weight that is a SparseWeight already stays the same object, so that an optimiser that holds
    it goes on working. It takes the new one's options, and its values too if `with_values`.
    So does a DTensor, whose shard is replaced. An embedding that was tied to the layers keeps the
    old weight. A frozen weight is always a new object.
    """
    old, outer = stock.held_weight(site.layer), stock.source(site.layer, "weight")
    is_replaced = stock.is_masked(site.layer) or site.tied_to is not None or is_frozen(weight)
    is_kept = isinstance(old, SparseWeight) and not is_replaced
    final = old if is_kept else inherit(weight, old)
    is_trained, is_newly_rounded = (
        is_meant_to_train(outer),
        is_quantized(weight) and not is_quantized(old),
    )
    changes = []
    for layer in site.modules:
        if layer is model and not isinstance(layer, SparseLayer):
            model = layer = successor(layer)
        changes.append(Change(layer, final, None if outer is old else outer))

    def commit() -> None:
        if is_kept:
            _refill(old, weight, with_values, is_newly_rounded)
        if outer is not old:
            shards.set_local(outer, final)
        if is_kept or outer is not old:
            let_train(outer, is_trained)
        for change in changes:
            change.make()
        if not is_kept and site.tied_to is None:
            retire(old)
        for change in changes:
            change.finish()

    complete(commit)
    if weight.backing.planned is not None and site.tied_to is None:
        _release_pages(old)
    return model


def _release_pages(old: Tensor) -> None:
    """If a weight that has been packed lies in a mapped file, let its pages leave memory."""
    if is_plain(old) and old.is_cpu and old.is_contiguous() and aliases.is_foreign(old):
        pages.release_mapped_pages(old.data_ptr(), old.nbytes)


def _refill(
    weight: SparseWeight, other: SparseWeight, with_values: bool, is_newly_rounded: bool
) -> None:
    storage = weight.backing
    if with_values and (other.dtype, other.stride()) != (weight.dtype, weight.stride()):
        weight.grad, weight.data = None, other
    elif storage is not other.backing:
        storage.take_options(other.backing)
        if with_values or is_newly_rounded:
            storage.take_values(other.backing, is_newly_rounded)
        weight.attach(storage)


class Change:
    """All that making one layer sparse involves, worked out before any of it is done."""

    def __init__(self, layer: Any, weight: SparseWeight, sharded: Tensor | None = None) -> None:
        """`sharded` is the DTensor that holds the weight, if one does."""
        self.layer, self.weight = layer, weight
        self.parameter = weight if sharded is None else sharded
        self.kind = _sparse_kind(layer)
        self.hooks = {key: hook._tensor_name for key, hook in stock.pruning_hooks(layer).items()}
        self.bias, self.old_bias = (
            stock.current_parameter(layer, "bias"),
            stock.source(layer, "bias"),
        )
        if self.bias is not self.old_bias:
            with unwatched():
                self.bias = inherit(nn.Parameter(self.bias.detach().clone()), self.old_bias)

    def make(self) -> None:
        """Change the layer, and nothing outside it."""
        layer, values = self.layer, {"weight": self.parameter, "bias": self.bias}
        own, options = vars(layer), self.weight.backing.options
        own.update(_options=options, _use=self.weight.use)
        for key, name in self.hooks.items():
            own[name] = values[name]  # the hook's attribute, which is read until it is removed
            layer._forward_pre_hooks.pop(key, None)
        folded = {*values, *(f"{name}_orig" for name in self.hooks.values())}
        layer._parameters = values | {n: p for n, p in layer._parameters.items() if n not in folded}
        layer.__class__ = self.kind
        layer._modules.pop("parametrizations", None)
        for name in self.hooks.values():
            own.pop(name, None)
            layer._buffers.pop(f"{name}_mask", None)
        layer._follow_weight()

    def finish(self) -> None:
        """Tell all else that must know."""
        shards.follow_class(self.layer)
        optimizers.set_keep_pattern(self.layer, self.weight.use.keep_pattern)
        if self.bias is not self.old_bias:
            retire(self.old_bias)


def _sparse_kind(layer: nn.Module) -> Any:
    kind: Any = parametrize.type_before_parametrizations(layer)
    return kind if isinstance(layer, SparseLayer) else sparse_class(kind)


def take_sparse_class(site: Site, options: Options) -> None:
    """Change a site's layers into sparse ones that keep their parameters, and nothing else."""
    for layer in site.modules:
        vars(layer).update(_options=options, _use=AS_USUAL)
        layer.__class__ = _sparse_kind(layer)


def make_sparse_in_place(site: Site, options: Options) -> None:
    def commit() -> None:
        take_sparse_class(site, options)
        for layer in site.modules:
            optimizers.set_keep_pattern(layer, False)
            plain.forget(layer)

    for layer in site.modules:
        _sparse_kind(layer)  # making a class can fail
    complete(commit)


def replace_tensors(model: nn.Module, successors: Mapping[Any, Any]) -> None:
    """Put each of the model's parameters and buffers that has a successor out of its place."""
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            if changes := {name: successors[t] for name, t in table.items() if t in successors}:
                table.update(changes)


def successor(layer: nn.Module) -> Any:
    """A copy of a bare layer to change in its place, so that the layer is left as it was.

    The copy takes the very tables of hooks, so that the handles which remove hooks still work.
    """
    new = object.__new__(type(layer))
    vars(new).update(vars(layer))
    for name, table in vars(new).items():
        if name.startswith("_") and isinstance(table, dict | set):
            vars(layer)[name] = copy.copy(table)
    for key, hook in new._load_state_dict_pre_hooks.items():
        if isinstance(hook, torch_private.WrappedHook) and hook.with_module:
            new._load_state_dict_pre_hooks[key] = torch_private.WrappedHook(hook.hook, new)
    return new


def inherit(new: Any, old: Tensor) -> Any:
    """Give `new` the attributes, gradient and hooks of the parameter `old`, and return it."""
    others = {k: v for k, v in attributes(old).items() if k != torch_private.PARAMETER_FLAG}
    vars(new).update(others)
    let_train(new, is_meant_to_train(old))
    if new.requires_grad:
        if old.grad is not None and (old.grad.dtype, old.grad.device) == (new.dtype, new.device):
            new.grad = old.grad
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
    return new


def retire(old: Tensor) -> None:
    """Note that the model no longer uses a parameter, which an optimiser may still hold."""
    old.grad = None
    optimizers.note_replaced(old)
