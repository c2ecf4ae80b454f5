"""Refuse `load_state_dict` over frozen weights at once, before it has overwritten the others."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..tensor.trainable import is_frozen
from .read_only import refusal


def forbid(model: nn.Module) -> None:
    allow(model)
    for module in model.modules():
        if any(map(is_frozen, module.parameters())):
            module.register_load_state_dict_pre_hook(refuse_frozen_weights)


def allow(model: nn.Module) -> None:
    for hooks in (module._load_state_dict_pre_hooks for module in model.modules()):
        for key, each in list(hooks.items()):
            if getattr(each, "hook", None) is refuse_frozen_weights:
                del hooks[key]


def refuse_frozen_weights(
    module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any
) -> None:
    """Pickles of frozen models name this function."""
    named = module.named_parameters(remove_duplicate=False)
    if any(is_frozen(each) and prefix + name in state for name, each in named):
        raise refusal()
