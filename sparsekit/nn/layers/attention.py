"""Run the attention between a transformers model's converted layers on our CPU kernels.

Only the attention modules are told, by way of a view of their config. The model's own config still
says "sdpa", so its masks are made as before, and any other choice of the user's holds.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...host import torch_private
from ...host.modes import is_recorded, is_watched, may_trace_operators
from ...ops import attention
from ...weights.memory import is_plain
from ..compile import operators
from . import reachable
from .mixins import SparseLayer

NAME = "sparsekit"
UNUSUAL = "softcap", "position_bias", "s_aux", "cache"  # arguments that the kernels lack

_functions: Any = None  # transformers' table of attention functions, once ours is in it
_sdpa: Any = None


class ConfigView:
    """A config in which "sdpa" reads as our attention. Pickles name this class."""

    def __init__(self, config: Any) -> None:
        _register()
        vars(self)["config"] = config

    @property
    def _attn_implementation(self) -> Any:
        chosen = self.config._attn_implementation
        return NAME if chosen == "sdpa" else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self.config,)


def install(model: nn.Module) -> None:
    library = sys.modules.get("transformers.modeling_utils")
    for module in model.modules() if library else ():
        own = vars(module)
        is_new = "config" in own and not isinstance(own["config"], ConfigView)
        if is_new and _uses_the_table(type(module), library) and _has_layers_on_a_cpu(module):
            own["config"] = ConfigView(own["config"])


def remove(model: nn.Module) -> None:
    for own in map(vars, model.modules()):
        if isinstance(own.get("config"), ConfigView):
            own["config"] = own["config"].config


def _has_layers_on_a_cpu(module: nn.Module) -> bool:
    layers = (each for each in module.modules() if isinstance(each, SparseLayer))
    return any(each.is_cpu for layer in layers for each in layer.parameters())


def _uses_the_table(kind: type[nn.Module], library: Any) -> bool:
    """Whether it looks its attention up by name, and never tests that name for "sdpa"."""
    forward = inspect.unwrap(kind.forward)
    if not inspect.isfunction(forward) or issubclass(kind, library.PreTrainedModel):
        return False
    table, code = "ALL_ATTENTION_FUNCTIONS", forward.__code__
    is_usual = table in code.co_names and forward.__globals__.get(table) is getattr(library, table)
    return is_usual and not any(map(_names_sdpa, _helpers(kind, forward)))


def _helpers(kind: type[nn.Module], forward: Any) -> list[Any]:
    """`forward`, the methods that it may call, and the global functions that any of them names."""
    methods = list(filter(inspect.isfunction, [each for *_, each in reachable.members(kind)]))
    methods.append(forward)
    named = [each.__globals__.get(name) for each in methods for name in each.__code__.co_names]
    return [*methods, *filter(inspect.isfunction, named)]


def _names_sdpa(function: Any) -> bool:
    return "'sdpa'" in repr(function.__code__.co_consts)


def _register() -> None:
    global _functions, _sdpa
    from transformers import modeling_utils
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    modeling_utils.AttentionInterface.register(NAME, forward)
    _functions, _sdpa = modeling_utils.ALL_ATTENTION_FUNCTIONS, sdpa_attention_forward


def forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **kwargs: Any,
) -> Any:
    """transformers' "sdpa", which itself does whatever the kernels cannot."""
    stock, mask = _functions["sdpa"], attention_mask
    is_usual = stock is _sdpa and not (kwargs.get("dropout") or kwargs.get("output_attentions"))
    is_usual = is_usual and all(kwargs.get(name) is None for name in UNUSUAL)
    if not (is_usual and _are_plain(query, key, value, mask)):
        return stock(module, query, key, value, mask, **kwargs)
    if not attention.takes(query, key, value, mask):
        return stock(module, query, key, value, mask, **kwargs)
    scale, is_causal = kwargs.get("scaling"), kwargs.get("is_causal")
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if mask is not None or query.shape[2] == 1:
        is_causal = False
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    return operators.attention(query, key, value, mask, float(scale), bool(is_causal)), None


def _are_plain(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> bool:
    """Whether they are ordinary tensors, whose attention no part of torch needs to see."""
    if is_recorded(q, k, v):
        return False
    if torch.is_autocast_enabled("cpu") or torch_private.is_forward_ad_active():
        return False
    operands = (q, k, v) if mask is None else (q, k, v, mask)
    if not torch.compiler.is_compiling():
        return all(map(is_plain, operands)) and not is_watched()
    return may_trace_operators() and all(
        type(each) is Tensor and not each.is_nested for each in operands
    )
