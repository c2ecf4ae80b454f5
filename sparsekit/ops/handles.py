"""Tensors of one integer, by which a compiled graph finds a Python object when it runs."""

import secrets
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import OperandError

_objects: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _Key(np.ndarray):
    held: Any


def to(held: Any) -> Tensor:
    """A handle, whose memory keeps the object alive. The object must not hold it in turn."""
    number = secrets.randbits(63)  # so that a handle from another process finds nothing
    key = np.array([number], np.int64).view(_Key)
    key.held = _objects[number] = held
    return torch.from_numpy(key)


def behind(handle: Tensor) -> Any:
    held = _objects.get(int(handle))
    if held is None:
        raise OperandError(
            "this graph was traced from a packed weight that no longer exists; trace the model "
            "again, after sparsekit.restore(model) if the graph is for another process"
        )
    return held
