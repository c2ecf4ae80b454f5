"""Read the parameters that a stock layer would really use."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ...errors import InvalidValueError, warn
from ...weights.memory import check_memory, is_plain
from . import shards

_FOLDED_IN = (BasePruningMethod, SpectralNorm, WeightNorm)


def owner(layer: nn.Module, name: str) -> Any:
    """The module that holds the parameter which `source` returns."""
    is_parametrised = parametrize.is_parametrized(layer, name)
    return layer.parametrizations[name] if is_parametrised else layer  # type: ignore[index]


def source(layer: nn.Module, name: str) -> Any:
    """The parameter behind any mask or parametrisation, or else the attribute as it stands."""
    if parametrize.is_parametrized(layer, name):
        steps = owner(layer, name)
        return steps.original if steps.is_tensor else steps.original0
    return getattr(layer, f"{name}_orig" if f"{name}_orig" in layer._parameters else name)


def held_weight(layer: nn.Module) -> Any:
    """The weight's `source`, or this rank's shard of it."""
    return shards.local(source(layer, "weight"))


def current_weight(layer: nn.Module) -> Any:
    """The weight that the next call would use, or this rank's shard of it."""
    return shards.local(current_parameter(layer, "weight"))


def pruning_hooks(layer: nn.Module) -> dict[int, BasePruningMethod]:
    hooks = layer._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if isinstance(hook, BasePruningMethod)}


def is_masked(layer: nn.Module) -> bool:
    """Whether any of its parameters has a pruning hook or a parametrisation."""
    return bool(pruning_hooks(layer)) or parametrize.is_parametrized(layer)


def has_masked_weight(layer: nn.Module) -> bool:
    """Whether a pruning mask, and nothing else, is applied to its weight at every call."""
    is_hooked = any(hook._tensor_name == "weight" for hook in pruning_hooks(layer).values())
    return is_hooked or (parametrize.is_parametrized(layer, "weight") and is_only_masked(layer))


def is_only_masked(layer: nn.Module) -> bool:
    """Whether all that is done to its parameters, if anything, is to zero some of their values."""
    if any(
        isinstance(hook, SpectralNorm | WeightNorm) for hook in layer._forward_pre_hooks.values()
    ):
        return False
    names = [hook._tensor_name for hook in pruning_hooks(layer).values()]
    for name, steps in getattr(layer, "parametrizations", {}).items():
        if not steps.is_tensor or not all(map(_could_be_a_mask, steps)):
            return False
        names.append(name)
    return all(name in ("weight", "bias") for name in names) and all(
        _keeps_or_zeroes(layer, name) for name in names if parametrize.is_parametrized(layer, name)
    )


def _could_be_a_mask(step: nn.Module) -> bool:
    held = [*step.buffers(), *vars(step).values()]
    return any(map(torch.is_tensor, held)) and not list(step.parameters())


def _keeps_or_zeroes(layer: nn.Module, name: str) -> bool:
    before, after = source(layer, name).detach(), current_parameter(layer, name).detach()
    if after.is_meta or after.shape != before.shape:
        return False
    return bool(((after == before) | (after == 0)).all())


def current_parameter(linear: nn.Module, name: str) -> Any:
    """The value that the next call would use. The attribute itself is refreshed only by a call."""
    behind = source(linear, name)
    if is_plain(behind) and not nn.parameter.is_lazy(behind):
        check_memory(f"the layer's {name}", behind)  # before a mask is applied to it
    with torch.enable_grad():  # so that the result tells whether it is trainable
        for hook in linear._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
                return hook.apply_mask(linear)
            if isinstance(hook, WeightNorm) and hook.name == name:
                return hook.compute_weight(linear)
            if isinstance(hook, SpectralNorm) and hook.name == name:
                return hook.compute_weight(linear, do_power_iteration=False)
        if parametrize.is_parametrized(linear, name):
            return _evaluated(linear, name)
    value = getattr(linear, name)
    if nn.parameter.is_lazy(value):
        raise InvalidValueError(f"the layer's {name} is not initialised yet; call the layer once")
    return value


def _evaluated(linear: nn.Module, name: str) -> torch.Tensor:
    """A parametrised value, read in eval mode, where a parametrisation keeps its state still."""
    modes = {module: module.training for module in linear.modules()}
    try:
        return getattr(linear.eval(), name)
    finally:
        for module, training in modes.items():
            module.training = training


def warn_of_hooks(linear: nn.Module) -> None:
    hooks = [*linear._forward_pre_hooks.values(), *linear._forward_hooks.values()]
    if any(not isinstance(hook, _FOLDED_IN) for hook in hooks):
        message = "the layer has forward hooks, which are not copied; register them again"
        warn(message)
