"""Slower ways, through torch's public names alone, to do what some of its private names do."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_DEVICES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")))


def are_transforms_active() -> bool:
    """Whether a new tensor comes wrapped. Under `vmap` it does not, but x then has no storage."""
    blank = torch.empty(0, device="cpu")
    return torch.func.debug_unwrap(blank) is not blank


def is_any_autocast_enabled() -> bool:
    return any(map(torch.is_autocast_enabled, _DEVICES))


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    is_last = tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
    return torch.channels_last if is_last else torch.contiguous_format


def has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether its storage has a size and no address. One that was freed has neither."""
    if tensor.is_meta or not has_storage(tensor):
        return False
    return tensor.data_ptr() == 0 and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0
