"""Find the masks among a call's arguments, and the rows of a tensor that they mark as padding."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...host import nested
from ...weights.memory import is_plain

# Hugging Face's are true at real tokens, and torch's at padding. The others may be either.
_OF_TOKENS = {"attention_mask", "encoder_attention_mask", "decoder_attention_mask"}
_OF_PADDING = {f"{side}key_padding_mask" for side in ("", "src_", "tgt_", "memory_")}
_OF_EITHER = {
    "mask",
    *(f"{x}_mask" for x in ["padding", "pad", "input", "src", "source", "x", "attn"]),
}
_NAMES = _OF_TOKENS | _OF_PADDING | _OF_EITHER

# A decoder's arguments for the encoder's states, by the names of their masks.
MEMORIES = {"encoder_attention_mask": "encoder_hidden_states", "memory_key_padding_mask": "memory"}


def by_name(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    """A call's arguments. A lone tensor is no mask, and so is not named."""
    named: dict[Any, Any] = dict(enumerate(args))
    if len(args) > 1:
        with contextlib.suppress(TypeError, ValueError):  # the call itself will say what is wrong
            named = dict(inspect.signature(module.forward).bind_partial(*args).arguments)
    return named | dict(kwargs)


def masks_of(
    module: nn.Module, arguments: Mapping[Any, Any], has_queries: bool = False
) -> dict[str, Tensor]:
    """By name, the masks among a module's arguments, at any depth. Each is true at real tokens.

    Their axes are batch and time, or time and batch if the module says that it is not
    `batch_first`. If `has_queries`, a mask with a row for each query counts too.
    """
    found = {}
    for name, mask in _named(arguments):
        if mask.ndim == 3 and 1 in mask.shape[1:] and name in _OF_EITHER:
            mask = mask.flatten(1)
        is_taken = mask.ndim == 2 or (has_queries and mask.ndim > 2 and name in _OF_TOKENS)
        if is_taken and (real := _real(name, mask, arguments)) is not None:
            found[name] = real
    if found and any(getattr(each, "batch_first", True) is False for each in module.modules()):
        return {name: mask.T for name, mask in found.items()}
    return found


def _named(tree: Any) -> Iterator[tuple[str, Tensor]]:
    for name, value in nested.branches(tree) or ():
        if not isinstance(value, Tensor):
            yield from _named(value)
        elif name in _NAMES and is_plain(value) and value.numel():
            yield name, value


def _real(name: str, mask: Tensor, arguments: Any) -> Tensor | None:
    is_flag = mask.any() and ((mask == 0) | (mask == 1)).all()
    is_added = mask.is_floating_point() and not is_flag  # to attention's scores
    flags = mask > -100 if is_added else mask != 0
    if name in _OF_EITHER:
        others = [t for t in nested.leaves(arguments) if is_plain(t) and t is not mask]
        return _by_its_looks(flags, others) if is_flag or is_added else None
    real = flags if is_added or name in _OF_TOKENS else ~flags
    return real.reshape(len(real), -1, real.shape[-1]).any(1)


def _by_its_looks(flags: Tensor, others: Sequence[Tensor]) -> Tensor | None:
    """Which side is real, if each sequence has one side and then the other.

    Padding is the side on which another argument is the same throughout. Failing that, it must
    come last, and the longest sequence must have none.
    """
    changes = (flags[:, 1:] != flags[:, :-1]).sum(1)
    if changes.max() != 1:
        return None
    for values in (each for each in others if each.shape[:2] == flags.shape):
        is_even = [bool((values[side] == values[side][0]).all()) for side in (flags, ~flags)]
        if is_even[0] != is_even[1]:
            return ~flags if is_even[0] else flags
    is_usual = (changes == 0).any() and (flags[:, 0] == flags[0, 0]).all()
    return flags == flags[0, 0] if is_usual and len(flags) != flags.shape[1] else None


def real_rows(shape: Sequence[int], masks: Sequence[Tensor]) -> Tensor | None:
    """Which places of this shape are not padding, by all the masks that fit it; None if none do."""
    fitted = [each for mask in masks if (each := _fitted(tuple(shape), mask)) is not None]
    return torch.stack(fitted).all(0) if fitted else None


def _fitted(shape: tuple[int, ...], mask: Tensor) -> Tensor | None:
    """A mask fits any two axes of its sizes, in either order, or one that holds them flat."""
    pairs = list(itertools.combinations(range(len(shape)), 2))
    for own, axes in itertools.product((mask, mask.T), pairs):
        if own.shape == tuple(shape[axis] for axis in axes):
            sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
            return own.reshape(sizes).expand(shape)
    return mask.flatten() if shape == (mask.numel(),) else None
