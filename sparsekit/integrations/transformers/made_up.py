"""Refuse a model whose output depends on a weight that its checkpoint lacks."""

import contextlib
from typing import Any

import torch
from torch import nn

from ...errors import InvalidValueError
from ...files.archive import some
from ...nn.example.batches import calls_of, main_output
from ...nn.example.sandbox import sandbox


def check(model: Any, info: dict[str, Any], example: Any) -> None:
    """transformers has warned of each. Other buffers than a norm's statistics are worked out."""
    derived = {
        name for name, _ in model.named_buffers(remove_duplicate=False) if "running_" not in name
    }
    names = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])} - derived)
    if names and not _is_unused(model, names, example):
        raise InvalidValueError(
            f"it lacks {some(names)}, so transformers would make up weights on which the output "
            "may depend. To add a new head, use transformers' from_pretrained and then "
            "sparsekit.convert. If your inputs never reach them, pass one as `example`"
        )


def _is_unused(model: Any, names: list[str], example: Any) -> bool:
    """Whether the main output is finite when they are NaN.

    A module that our own input does not reach may be for another kind, as a vision tower is.
    """
    unreached = set()
    with sandbox(model), contextlib.suppress(Exception):  # the model may refuse our input
        for name in names:
            owner, _, own = name.rpartition(".")
            unreached.add(module := model.get_submodule(owner))
            nan = torch.full_like(getattr(module, own), torch.nan)
            vars(module)[own], module._parameters[own] = nan, nn.Parameter(nan)
            module.register_forward_pre_hook(lambda module, _: unreached.discard(module))
        (call,) = calls_of(model, [_input_for(model) if example is None else example])
        is_clean = not main_output(call.on(model))[1].isnan().any()
        return is_clean and not (unreached and example is None)
    return False


def _input_for(model: Any) -> dict[str, Any]:
    name, config = model.main_input_name, model.config
    if name == "input_ids":
        batch = dict(model.dummy_inputs)
    elif name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else [side] * 2
        batch = {name: torch.rand(1, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)}
    else:
        batch = {name: torch.rand(1, 8000, dtype=model.dtype)}
    if config.is_encoder_decoder:
        start = batch.get("input_ids", torch.ones(1, 1, dtype=torch.long))
        batch.setdefault("decoder_input_ids", start)
    return batch
