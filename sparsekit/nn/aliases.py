"""Whether anything else can still reach a tensor's memory.

This rests on private torch API, and a miscount would give stale answers in silence. So it is
tried out on first use; where it misbehaves, every buffer counts as shared and runs dense.
"""

import functools
import sys
from collections.abc import Callable

import torch


def is_shared(tensor: torch.Tensor) -> bool:
    """`tensor` itself must be private: only aliases of it are ever handed out."""
    alone = _count_when_alone()
    in_another_process = tensor.is_cpu and tensor.is_shared()
    return alone is None or in_another_process or _count(tensor) != alone


def can_count() -> bool:
    return _count_when_alone() is not None


def share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata


def is_foreign(tensor: torch.Tensor) -> bool:
    """Whether its memory may belong to NumPy or a mapped file, whose users cannot be counted."""
    return not tensor.untyped_storage().resizable()


def _count(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _count_when_alone() -> tuple[int, int] | None:
    holders: list[Callable[[torch.Tensor], object]] = [
        torch.Tensor.detach,
        lambda tensor: tensor.detach()[1:],
        lambda tensor: tensor.detach().numpy(),
        lambda tensor: tensor.detach().untyped_storage(),
    ]
    try:
        tensor = torch.zeros(2, dtype=torch.float32, device="cpu")
        alone = _count(tensor)
        for hold in holders:
            alias = hold(tensor)
            seen = _count(tensor) != alone
            del alias
            if not seen or _count(tensor) != alone:
                return None
    except (AttributeError, RuntimeError, TypeError):
        return None
    return alone
