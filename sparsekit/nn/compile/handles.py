"""The tensor of one integer that stands for a packed weight in a compiled graph.

The integer finds the weight's storage when the graph runs, so no write changes anything that was
compiled. To autograd, a handle is the weight itself. They share a version counter, so a write
before the backward pass is caught, and the handle's memory keeps the storage alive until then.
"""

import torch
from torch import Tensor

from ...host import torch_private
from ...host.modes import unwatched
from ...ops import handles
from ..tensor.storage import WeightStorage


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
    with unwatched():
        handle.data = handles.to(storage)


def storage_behind(handle: Tensor) -> WeightStorage:
    return handles.behind(handle)


def over(handle: Tensor, values: Tensor) -> Tensor:
    """A plain tensor with these values' memory, and the version counter of the handle's weight."""
    if not torch.is_inference_mode_enabled() and not values.is_inference():
        alias = handle.detach()
        alias.data = values
        return alias
    return values  # in inference mode, nothing is saved for a backward pass
