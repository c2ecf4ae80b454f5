"""Copy the attributes of a model's modules, so that a forward pass cannot change the originals."""

import argparse
import copy
import random
import sys
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..weights.memory import is_plain

LARGEST = 64 << 20  # bytes. A larger tensor is watched for writes, and a larger array is left.
_OF_PRUNING_HOOKS = ("weight", "weight_mask")  # as large as weights, and never written to
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_RECORDS = types.SimpleNamespace, argparse.Namespace
# Their objects, such as loggers, queues and locks, are shared with the rest of the process.
_LIBRARIES = {*sys.stdlib_module_names, "sparsekit", "torch", "numpy"} - {"__main__"}


class Copies:
    """Copies of lists, dicts and sets. What was shared is shared again.

    Given a model, it also copies tensors, arrays and generators, and goes into the other objects
    that the modules hold. Those keep their identity, and get their attributes back by `put_back`.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        self._is_deep = model is not None
        self._made: dict[int, Any] = {id(each): each for each in model.modules()} if model else {}
        self._entered: list[tuple[Any, dict[str, Any]]] = []
        self.shared: list[Tensor] = []  # the tensors that were not copied

    def of(self, value: Any) -> Any:
        if type(value) in (int, float, bool, str, type(None)):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value  # until its copy is made, in case it holds itself
            self._made[id(value)] = self._copied(value)
        return self._made[id(value)]

    def put_back(self) -> None:
        for holder, attributes in self._entered:
            own = vars(holder)
            own.update(attributes)
            for name in own.keys() - attributes.keys():
                del own[name]

    def _copied(self, value: Any) -> Any:
        if type(value) in (dict, OrderedDict, defaultdict):
            own = self._made[id(value)] = copy.copy(value)
            own.update({key: self._entry(key, each) for key, each in value.items()})
            return own
        if type(value) in (list, deque):
            own = self._made[id(value)] = copy.copy(value)
            own.clear()
            own.extend(map(self.of, value))
            return own
        if isinstance(value, dict | list | set):
            return copy.copy(value)
        return self._insides_copied(value) if self._is_deep else value

    def _entry(self, key: Any, value: Any) -> Any:
        is_mask = isinstance(key, str) and key in _OF_PRUNING_HOOKS and type(value) is Tensor
        return value if is_mask and value.ndim > 1 else self.of(value)

    def _insides_copied(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if type(value) is tuple:
            return tuple(map(self.of, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self.of, value))
        if isinstance(value, np.ndarray):
            return value.copy("K") if value.nbytes <= LARGEST else value
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            return copy.deepcopy(value)
        is_foreign = type(value).__module__.partition(".")[0] not in _LIBRARIES
        is_state = is_foreign or isinstance(value, (nn.Module, *_RECORDS))
        if is_state and type(getattr(value, "__dict__", None)) is dict:
            attributes = dict(vars(value))
            self._entered.append((value, attributes))
            vars(value).update({name: self._entry(name, v) for name, v in attributes.items()})
        return value

    def _tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and is_plain(tensor) and tensor.nbytes <= LARGEST:
            return tensor.detach().clone()
        is_counter = is_plain(tensor) and tensor.ndim < 2 and not tensor.requires_grad
        if is_counter and tensor.nbytes <= LARGEST:
            return nn.Parameter(tensor.detach().clone(), requires_grad=False)
        self.shared.append(tensor)
        return tensor
