"""Split a mixture's fused experts into layers, and join those that have stayed stock again."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...host.concurrency import complete
from ...weights.memory import is_plain
from ..layers import experts, shards
from ..layers.experts import ExpertLayers, TransposedExpert
from ..layers.mixins import SparseLayer
from . import swap

_CHOSEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_k",
    "top_k",
)
_STOCK, _INITIALIZED = "_config_before_sparsekit", "_is_hf_initialized"

_fused: dict[ExpertLayers, nn.Parameter] = {}  # inside `split`: what the layers are views of


@contextlib.contextmanager
def split(model: nn.Module) -> Iterator[None]:
    """Give each expert a layer, which views its weight. Only converted mixtures keep theirs."""
    own: list[ExpertLayers] = []
    try:
        for module in _mixtures(model):
            _split(module, own)
        yield
    finally:
        complete(lambda: join(model))
        for layers in own:
            _fused.pop(layers, None)


def let_go(layers: ExpertLayers | None) -> None:
    """Note that one of these has been converted, so that the fused weight can be freed."""
    if layers in _fused:
        swap.retire(_fused.pop(layers))


def is_split(module: nn.Module) -> bool:
    return _STOCK in vars(module)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _mixtures(model: nn.Module) -> list[nn.Module]:
    """The modules that take an experts implementation, and whose weights nothing else holds."""
    modules = list(model.modules())
    holders = Counter(id(each) for module in modules for each in module._parameters.values())
    wrapped = {getattr(module, "base_layer", None) for module in modules}  # by peft

    def can_split(module: Any) -> bool:
        if not (hasattr(module, "has_gate") and hasattr(type(module).forward, "__wrapped__")):
            return False
        is_usual = "forward" not in vars(module) and module not in wrapped
        return is_usual and all(
            is_plain(weight := module._parameters.get(name))
            and weight.ndim == 3
            and weight.device.type in ("cpu", "meta")  # a GPU would wait to learn the routing
            and holders[id(weight)] == 1
            and not shards.is_under_fsdp(module, weight)
            for name in _names(module)
        )

    return list(filter(can_split, modules))


def _split(module: Any, made: list[ExpertLayers]) -> None:
    counts = (getattr(module.config, name, None) for name in _CHOSEN)
    chosen, children = next((each for each in counts if isinstance(each, int)), 2), {}
    for name in _names(module):
        fused = module._parameters[name]
        layers = [_layer(each, fused, module.is_transposed) for each in fused.detach()]
        for layer in layers:  # or else transformers' `post_init` would draw their weights again
            vars(layer)[_INITIALIZED] = getattr(module, _INITIALIZED, False)
        width, share = fused.shape[2 if module.is_transposed else 1], min(chosen / len(fused), 1)
        children[name] = ExpertLayers(layers, width, share).train(module.training)
        made.append(children[name])
        _fused[children[name]] = fused
    config = copy.copy(module.config)  # which the whole model shares, and perhaps others
    config._experts_implementation_internal = experts.IMPLEMENTATION
    changes = {
        _STOCK: (module.config, list(module._parameters)),
        "config": config,
        "_parameters": {k: v for k, v in module._parameters.items() if k not in children},
        "_modules": children | module._modules,
    }
    vars(module).update(changes)  # at one stroke, for a call on another thread
    module.register_load_state_dict_pre_hook(experts.unstack_state)


def _layer(weight: Tensor, fused: nn.Parameter, is_transposed: bool) -> nn.Module:
    layer: Any = object.__new__(TransposedExpert if is_transposed else nn.Linear)
    nn.Module.__init__(layer)  # and not Linear's, which would draw a weight
    layer.out_features, layer.in_features = weight.T.shape if is_transposed else weight.shape
    layer.weight = nn.Parameter(weight, fused.requires_grad)
    layer.register_parameter("bias", None)
    return layer


def join(model: nn.Module) -> None:
    """Put the stock parameters back, in each mixture that has no converted expert."""
    for module in list(filter(is_split, model.modules())):
        children: Any = {name: module._modules[name] for name in _names(module)}
        if any(isinstance(each, SparseLayer) for each in module.modules()):
            for layers in children.values():
                _part_from_the_fused(layers)
            continue
        config, order = vars(module)[_STOCK]
        found = module._parameters | {name: _joined(each) for name, each in children.items()}
        hooks = module._load_state_dict_pre_hooks
        for key, each in list(hooks.items()):
            if getattr(each, "hook", None) is experts.unstack_state:
                del hooks[key]
        vars(module).update(
            config=config,
            _parameters={name: found[name] for name in (*order, *found) if name in found},
            _modules={name: each for name, each in module._modules.items() if name not in children},
        )
        del vars(module)[_STOCK]


def _part_from_the_fused(layers: Any) -> None:
    """A stock expert's view would keep all the others' dense weights alive."""
    has_converted = any(isinstance(each, SparseLayer) for each in layers)
    for weight in (layer.weight for layer in layers):
        if has_converted and is_plain(weight) and weight.untyped_storage().nbytes() > weight.nbytes:
            weight.data = weight.data.clone()
    let_go(layers)


def _joined(layers: Any) -> nn.Parameter:
    """The very parameter, if the layers are still its views."""
    fused, weights = _fused.get(layers), [layer.weight for layer in layers]
    if fused is not None and all(map(_is_view, weights, fused.detach())):
        return fused
    let_go(layers)
    with torch.inference_mode(False):
        return nn.Parameter(layers.stacked(), any(each.requires_grad for each in weights))


def _is_view(weight: Tensor, part: Tensor) -> bool:
    is_alike = is_plain(weight) and (weight.dtype, weight.device) == (part.dtype, part.device)
    return is_alike and weight.data_ptr() == part.data_ptr()
