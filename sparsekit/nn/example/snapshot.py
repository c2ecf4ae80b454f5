"""Note the contents of all that a model's modules hold, to put them back after a forward pass.

Nothing is replaced by a copy, since a hook or a view may refer to the original.
"""

import argparse
import copy
import functools
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LARGEST = 64 << 20  # bytes of an array that is copied
TABLES = frozenset(vars(nn.Module()))  # torch's own attributes of a module

_RECORDS = nn.Module, types.SimpleNamespace, argparse.Namespace
# Their objects, such as loggers, queues and locks, are shared with the rest of the process.
_LIBRARIES = {*sys.stdlib_module_names, "sparsekit", "torch", "numpy"} - {"__main__"}
_SCALARS = int, float, bool, str, type(None)


class Snapshot:
    """Of containers, arrays, generators and other objects. Tensors are only found."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._undoing: list[Callable[[], object]] = []
        modules = list(model.modules())
        seen = set(map(id, modules))
        waiting = [*model.parameters(), *model.buffers()]
        waiting += [v for each in modules for name, v in vars(each).items() if name not in TABLES]
        while waiting:
            if type(value := waiting.pop()) not in _SCALARS and id(value) not in seen:
                seen.add(id(value))
                waiting += self._note(value)

    def put_back(self) -> None:
        for undo in self._undoing:
            undo()

    def _note(self, value: Any) -> list[Any]:
        """Note how to put one object back, and return what it holds."""
        later = self._undoing.append
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, dict):
            later(functools.partial(_refill_dict, value, dict(value)))
            return list(value.values())
        elif isinstance(value, list | deque | set):
            later(functools.partial(_refill, value, list(value)))
            return list(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= LARGEST:
            later(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            later(functools.partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            later(functools.partial(setattr, bits, "state", copy.deepcopy(bits.state)))
        elif type(value) is random.Random:
            later(functools.partial(value.setstate, value.getstate()))
        elif _is_state(value):
            slots = {n: getattr(value, n) for n in _slots_of(type(value)) if hasattr(value, n)}
            self._undoing += [
                functools.partial(object.__setattr__, value, *s) for s in slots.items()
            ]
            return [getattr(value, "__dict__", None), *slots.values()]
        return []


def _is_state(value: Any) -> bool:
    is_foreign = str(type(value).__module__).partition(".")[0] not in _LIBRARIES
    return isinstance(value, _RECORDS) or (is_foreign and not inspect.ismodule(value))


def _slots_of(kind: type) -> list[str]:
    members = [vars(each).items() for each in kind.__mro__ if "__slots__" in vars(each)]
    return [name for own in members for name, v in own if inspect.ismemberdescriptor(v)]


def _is_same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    if not _is_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    if not (_is_same(container, items) and _is_same(container.values(), items.values())):
        container.clear()
        for key, value in items.items():
            container[key] = value
