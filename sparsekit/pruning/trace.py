"""What one forward pass shows: which modules call which, in what order, and with what masks."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..host import nested
from ..nn.example import padding
from ..nn.example.batches import Call
from ..nn.layers import kinds
from ..nn.layers.experts import ExpertLayers
from . import passes

Run = Callable[[Call], object]
"""Calls the model on one batch."""

Scopes = tuple[list[Tensor], ...]
"""The padding masks of each call around a layer's, from the innermost outwards."""


class Blank:
    """A tensor without its values."""

    __slots__ = ("facts",)

    def __init__(self, tensor: Tensor) -> None:
        is_usual = tensor.layout is torch.strided and not tensor.is_nested
        sizes = (tensor.shape, tensor.stride()) if is_usual else ((), ())
        self.facts: tuple[Any, ...] = (*sizes, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        shape, strides, dtype, device = self.facts
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()


@dataclass(eq=False)
class Visit:
    """One call of a module."""

    module: nn.Module
    scopes: Scopes
    children: list["Visit"] = field(default_factory=list)
    # The depth of each layer inside it: the most layers in a chain that leads to that one's x.
    depths: dict[nn.Module, int] = field(default_factory=dict)
    operations: int = 0  # a hash of its own, on what layers have given
    has_returned: bool = False
    result: Any = None  # with a `Blank` for each tensor

    def walk(self) -> Iterator["Visit"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Trace:
    """The calls that the model makes for one batch."""

    def __init__(self, model: nn.Module, call: Call, run: Run) -> None:
        self.call, self.root = call, Visit(model, (list(call.masks),))
        self.has_threads = False  # whose calls have no order, and whose operations are not seen
        self._open, self._thread = [self.root], threading.get_ident()
        self._depths = passes.Flow[int](self._join)
        self._memories: dict[Tensor, Tensor] = {}  # an encoder's states, and their mask
        with passes.intercepting(model.modules(), self._visit), self._depths:
            run(call)
        self._memories.clear()
        visits = list(self.root.walk())[1:]
        self.visits = {visit.module: visit for visit in visits}  # the last of each
        self.counts = Counter(visit.module for visit in visits)
        self.scopes = {each.module: each.scopes for each in visits if kinds.is_layer(each.module)}
        if self.has_threads:
            self.root.depths = {layer: i for i, layer in enumerate(self.scopes)}

    def _join(self, function: Any, depths: list[int]) -> int:
        visit = self._open[-1]
        visit.operations = hash((visit.operations, getattr(function, "__name__", ""), len(depths)))
        return max(depths)

    def _visit(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self._open[-1]
        visit = Visit(module, self._scopes_of(module, padding.by_name(module, args, kwargs)))
        outer.children.append(visit)
        if threading.get_ident() != self._thread:
            self.has_threads = True
            return passes.really(module, args, kwargs)
        self._open.append(visit)
        try:
            depth = max(self._depths.labels_of((args, kwargs)), default=0)
            result = passes.really(module, args, kwargs)
            if kinds.is_layer(module):
                self._depths.label(result, depth + 1)
                visit.depths[module] = depth
            visit.result, visit.has_returned = nested.replaced(result, Tensor, Blank), True
            return result
        finally:
            outer.depths.update(self._open.pop().depths)

    def _scopes_of(self, module: nn.Module, arguments: dict[Any, Any]) -> Scopes:
        if isinstance(module, ExpertLayers):  # which gets no padding
            return ()
        x, outer = next(iter(arguments.values()), None), self._open[-1].scopes
        if kinds.is_layer(module) and isinstance(x, Tensor) and x in self._memories:
            return ([self._memories[x]],)
        # A mask that is an outer one's opposite is left out: the model has turned it over.
        known = [mask for scope in outer for mask in scope]
        masks = {
            name: mask
            for name, mask in padding.masks_of(module, arguments).items()
            if not any(torch.equal(~mask, each.to(mask.device)) for each in known)
        }
        for name, states in padding.MEMORIES.items():
            if name in masks and isinstance(arguments.get(states), Tensor):
                # In a decoder, the encoder's mask is for its states alone.
                self._memories[arguments[states]], outer = masks.pop(name), ()
        return (list(masks.values()), *outer) if masks else outer
