"""The tensor of one integer that stands for a packed weight in a compiled graph.

The integer finds the weight's storage when the graph runs, so no write changes anything that was
compiled. To autograd, a handle is the weight itself. They share a version counter, so a write
before the backward pass is caught, and the handle's memory keeps the storage alive until then.
"""

import secrets
import weakref

import numpy as np
import torch
from torch import Tensor

from ...errors import OperandError
from ...host import torch_private
from ...host.modes import unwatched
from ..tensor.storage import WeightStorage

_storages: "weakref.WeakValueDictionary[int, WeightStorage]" = weakref.WeakValueDictionary()


class _Key(np.ndarray):
    storage: WeightStorage


def new_handle(weight: Tensor) -> Tensor:
    """A plain tensor that shares the weight's version counter, for `point` to fill."""
    with (
        unwatched(),
        torch_private.without_subclass_functions(),
        torch_private.without_subclass_dispatch(),
    ):
        return Tensor.detach(weight)


def alias_of(handle: Tensor) -> Tensor:
    """Another handle with the same version counter, which `point` on the first does not move."""
    with unwatched():
        return handle.detach()


def point(handle: Tensor, storage: WeightStorage) -> None:
    """Make a handle lead to a storage. Like `weight.data = ...`, this counts as no write."""
    number = secrets.randbits(63)  # so that a handle from another process finds nothing
    key = np.array([number], np.int64).view(_Key)
    key.storage = _storages[number] = storage
    with unwatched():
        handle.data = torch.from_numpy(key)


def storage_behind(handle: Tensor) -> WeightStorage:
    storage = _storages.get(int(handle))
    if storage is None:
        raise OperandError(
            "this graph was traced from a packed weight that no longer exists; trace the model "
            "again, after sparsekit.restore(model) if the graph is for another process"
        )
    return storage


def over(handle: Tensor, values: Tensor) -> Tensor:
    """A plain tensor with these values' memory, and the version counter of the handle's weight."""
    if not torch.is_inference_mode_enabled() and not values.is_inference():
        alias = handle.detach()
        alias.data = values
        return alias
    return values  # in inference mode, nothing is saved for a backward pass
