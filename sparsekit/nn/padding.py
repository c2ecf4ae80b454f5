"""Find the masks among a call's arguments, and the rows of a tensor that they mark as padding."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..host import nested

# Hugging Face's are true at real tokens, and torch's at padding. The others may be either.
_OF_TOKENS = {"attention_mask", "encoder_attention_mask", "decoder_attention_mask"}
_OF_PADDING = {f"{side}key_padding_mask" for side in ("", "src_", "tgt_", "memory_")}
_OF_EITHER = {"mask", "padding_mask", "pad_mask", "input_mask", "src_mask", "source_mask", "x_mask"}
_NAMES = _OF_TOKENS | _OF_PADDING | _OF_EITHER


def masks_of(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], most_dimensions: int = 2
) -> dict[str, Tensor]:
    """By name, the masks in a call of a module, at any depth. Each is true at real tokens.

    Their axes are batch and time, or time and batch if the module says that it is not
    `batch_first`. A mask of more dimensions has a row for each query.
    """
    named: dict[Any, Any] = dict(enumerate(args)) | dict(kwargs)
    if any(isinstance(each, Tensor) and 2 <= each.ndim <= most_dimensions for each in args):
        with contextlib.suppress(TypeError, ValueError):  # the call itself will say what is wrong
            named |= inspect.signature(module.forward).bind_partial(*args).arguments
    given = [(name, mask) for name, mask in _named(named) if 2 <= mask.ndim <= most_dimensions]
    found = {name: real for name, mask in given if (real := _real(name, mask)) is not None}
    if found and any(getattr(each, "batch_first", True) is False for each in module.modules()):
        return {name: mask.T for name, mask in found.items()}
    return found


def _named(tree: Any) -> Iterator[tuple[str, Tensor]]:
    for name, value in nested.branches(tree) or ():
        if not isinstance(value, Tensor):
            yield from _named(value)
        elif name in _NAMES and value.layout is torch.strided and value.numel():
            yield name, value


def _real(name: str, mask: Tensor) -> Tensor | None:
    is_flag = mask.any() and ((mask == 0) | (mask == 1)).all()
    if mask.is_floating_point() and not is_flag:  # it is added to attention's scores
        real = mask > -100
    elif name in _OF_EITHER:
        return _by_its_shape(mask != 0) if mask.ndim == 2 and is_flag else None
    else:
        real = (mask != 0) == (name in _OF_TOKENS)
    if name in _OF_EITHER and len(real) == real.shape[-1]:  # as a causal mask is
        return None
    return real.view(len(real), -1, real.shape[-1]).any(1) if real.ndim > 2 else real


def _by_its_shape(flags: Tensor) -> Tensor | None:
    """Padding lies at one end of each sequence, and the longest has none, or has it last."""
    changes = (flags[:, 1:] != flags[:, :-1]).sum(1)
    if changes.max() != 1 or len(flags) == flags.shape[1]:
        return None
    firsts = flags[changes == 0, 0] if (changes == 0).any() else flags[:, 0]
    return flags == firsts[0] if (firsts == firsts[0]).all() else None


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
