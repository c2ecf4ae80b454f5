"""Read the parameters that a stock `nn.Linear` would really use."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..errors import InvalidValueError, SparsekitWarning

_FOLDED_IN = (BasePruningMethod, SpectralNorm, WeightNorm)


def current_parameter(linear: nn.Linear, name: str) -> Any:
    """The value for the next call. torch's hooks refresh the attribute only during a call."""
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


def _evaluated(linear: nn.Linear, name: str) -> torch.Tensor:
    """In training mode, a parametrisation may update its own state."""
    modes = {module: module.training for module in linear.modules()}
    try:
        return getattr(linear.eval(), name)
    finally:
        for module, training in modes.items():
            module.training = training


def warn_of_hooks(linear: nn.Linear) -> None:
    hooks = [*linear._forward_pre_hooks.values(), *linear._forward_hooks.values()]
    if any(not isinstance(hook, _FOLDED_IN) for hook in hooks):
        message = "the layer has forward hooks, which are not copied; register them again"
        warnings.warn(message, SparsekitWarning, stacklevel=3)
