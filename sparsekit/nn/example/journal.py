"""Undo what a forward pass writes to a model's tensors, as a moving average does.

Copying every weight beforehand would double the model's memory. So a pass is watched, and each
one is copied just before the first write to it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...host import nested
from ...host.modes import unwatched
from ...weights.memory import is_plain
from ..layers import shards
from ..tensor.storage import WeightStorage
from ..tensor.weight import SparseWeight

_WRITERS = {"__setitem__", "numpy", "__array__", "__dlpack__"}  # the last three hand out the memory
_WRITERS |= {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}


class Journal(TorchFunctionMode):
    """While it is entered, it saves the values of each followed tensor that is written to."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[Tensor, Tensor | WeightStorage] = {}  # what each one's `.data` was
        self._by_memory: dict[torch.UntypedStorage, set[Tensor]] = {}
        self._packed: set[SparseWeight] = set()
        self._saved: dict[Tensor, Tensor] = {}

    def follow(self, tensors: Iterable[Tensor]) -> "Journal":
        for tensor in map(shards.local, tensors):
            if isinstance(tensor, SparseWeight) and not tensor.backing.options.frozen:
                self._held.setdefault(tensor, tensor.backing)
                self._packed.add(tensor)
            elif is_plain(tensor) and not tensor.is_meta:
                self._held.setdefault(tensor, tensor.data)
                self._by_memory.setdefault(tensor.untyped_storage(), set()).add(tensor)
        return self

    def save(self, tensor: Tensor) -> None:
        """Copy the values of a followed tensor, unless that has been done."""
        if tensor not in self._saved:
            self._saved[tensor] = _values_of(self._held[tensor]).clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in map(shards.local, _written(func, args, kwargs or {})):
            for tensor in self._reached_through(target):
                self.save(tensor)
        return func(*args, **kwargs or {})

    def _reached_through(self, target: Any) -> set[Tensor]:
        if isinstance(target, SparseWeight):
            return {each for each in self._packed if self._held[each] is target.backing}
        if not is_plain(target) or torch.func.debug_unwrap(target) is not target:
            return set()
        lenders: set[Tensor] = {each for each in self._packed if each.backing.has_lent(target)}
        return lenders | self._by_memory.get(target.untyped_storage(), set())

    def undo(self) -> None:
        for tensor, held in self._held.items():
            with unwatched(), torch.inference_mode(tensor.is_inference()):
                if tensor in self._saved and not _values_of(held).equal(self._saved[tensor]):
                    (held if isinstance(held, Tensor) else held.lend()).copy_(self._saved[tensor])
                if isinstance(held, Tensor):
                    tensor.data = held
                elif isinstance(tensor, SparseWeight) and tensor.backing is not held:
                    tensor.assign(SparseWeight.over(held, tensor))


def _values_of(held: Tensor | WeightStorage) -> Tensor:
    return held if isinstance(held, Tensor) else held.read()


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a function of torch's writes to, by its conventions."""
    name = getattr(func, "__name__", "").partition(".")[0]  # an operator's has its overload too
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_in_place or name in _WRITERS or kwargs.get("inplace"):
        return nested.leaves([*args, *kwargs.values()][:1])
    if name.startswith("embedding") and kwargs.get("max_norm") is not None:
        return list(args[:2])
    if name in ("batch_norm", "instance_norm"):
        return [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return nested.leaves(kwargs.get("out", []))
