"""A whole model's inputs, and its main output."""

import copy
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import InvalidTypeError, InvalidValueError
from ...host import nested
from . import padding

Batch: TypeAlias = Tensor | tuple[Any, ...] | Mapping[str, Any]
"""A tensor, a tuple of arguments, or a mapping of keywords."""

LOGITS, TOKEN_STATES = "logits", "last_hidden_state"
MAIN_OUTPUTS = (LOGITS, "start_logits", "sentence_embedding", TOKEN_STATES)
WITHOUT_LABELS = (
    "Each item of a batch is passed to the model, so leave any labels out: for a DataLoader of "
    "(x, y), pass `(x for x, y in loader)`."
)
_OF_DECODERS = ("decoder_attention_mask", "tgt_key_padding_mask")
_CACHES = ("use_cache", "cache", "past_key_values")


def arguments_of(name: str, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of a batch, as arguments and keywords. A model may write to them, as to a cache."""
    if not isinstance(batch, Tensor | tuple | list | Mapping):
        raise InvalidTypeError(
            f"{name} is a {type(batch).__name__}; give a tensor, a tuple of arguments, or a "
            "mapping of keywords such as a tokenizer returns"
        )
    if isinstance(batch, Tensor):
        batch = (batch,)
    arguments = ((), dict(batch)) if isinstance(batch, Mapping) else (tuple(batch), {})
    with _Copying():
        return copy.deepcopy(arguments)


class _Copying(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that autograd has recorded, which it would refuse."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Call:
    """One batch of some data."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: Sequence[Tensor]  # its masks, which are false where it is padded
    output_masks: Sequence[Tensor]  # the decoder's alone, if the model has one

    def arguments_for(self, model: nn.Module) -> tuple[list[Any], dict[str, Any]]:
        """A copy of the batch, on the model's device.

        A Hugging Face model is told to keep no cache, which would grow with each layer.
        """
        with _Copying():
            args, kwargs = copy.deepcopy((self.args, self.kwargs))
        device = next((each.device for each in model.parameters()), None)
        if device is not None:
            args, kwargs = nested.replaced((args, kwargs), Tensor, lambda each: each.to(device))
        has_cache = getattr(getattr(model, "config", None), "use_cache", False) is True
        if has_cache and not kwargs.keys() & _CACHES and _takes(model, "use_cache"):
            kwargs["use_cache"] = False
        return list(args), kwargs

    def on(self, model: nn.Module) -> Any:
        args, kwargs = self.arguments_for(model)
        try:
            return model(*args, **kwargs)
        except Exception as error:
            if len(args) > 1:
                error.add_note(WITHOUT_LABELS)
            raise


def _takes(model: nn.Module, keyword: str) -> bool:
    try:
        inspect.signature(model.forward).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def calls_of(model: nn.Module, data: Any) -> list[Call]:
    """Check some data, and copy all of it. A loader may fill one buffer again and again."""
    if isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
        raise InvalidTypeError(
            f"data is a {type(data).__name__}; give an iterable of batches, such as [batch]"
        )
    calls = [_call_of(model, batch) for batch in data]
    if not calls:
        raise InvalidValueError("data holds no batch; if it is an iterator, it has been used up")
    return calls


def _call_of(model: nn.Module, batch: Any) -> Call:
    args, kwargs = arguments_of("a batch of data", batch)
    check_arguments(model, args)
    masks = padding.masks_of(model, padding.by_name(model, args, kwargs), has_queries=True)
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    of_decoder = [mask for name, mask in masks.items() if name in _OF_DECODERS]
    last = of_decoder if of_decoder or has_decoder else list(masks.values())
    return Call(args, kwargs, list(masks.values()), last)


def check_arguments(model: nn.Module, args: Sequence[Any]) -> None:
    """Refuse a batch that ends with labels, as a DataLoader's does."""
    try:
        signature = inspect.signature(model.forward)
    except (TypeError, ValueError):
        return
    try:
        named = list(signature.bind_partial(*args).arguments.items())
    except TypeError:
        cause = f"which is more than {type(model).__name__}.forward takes"
    else:
        flat = [
            name for name, each in named[1:] if "mask" in name and getattr(each, "ndim", 0) == 1
        ]
        if not flat or getattr(args[0], "ndim", 0) < 2:
            return
        cause = f"and a vector would be passed as `{flat[0]}`"
    raise InvalidValueError(f"a batch has {len(args)} items, {cause}. {WITHOUT_LABELS}")


def main_output(result: Any) -> tuple[str, Tensor]:
    """The name and the value of the tensor that a model is there to give."""
    named = result if isinstance(result, Mapping) else {}
    for name in MAIN_OUTPUTS:
        if isinstance(named.get(name), Tensor):
            return name, named[name]
    for leaf in nested.leaves(result):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 0:
            return "output", leaf
    raise InvalidValueError(
        f"the model returned a {type(result).__name__} with no tensor of floats in it; wrap it in "
        "a module that returns the tensor to compare"
    )
