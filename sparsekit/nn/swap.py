"""Change a model's layers and parameters, losing nothing that hung on them.

A layer changes its class and stays the same object, since a model may also refer to it from a list,
a closure or a hook, and would otherwise go on running the old one.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import SparsekitWarning
from . import stock
from .layers import SparseLayer
from .weight import attributes

_replaced = WeakIdKeyDictionary()  # parameters that a model no longer uses
_watch: list[RemovableHandle] = []


def successor(layer: nn.Module) -> Any:
    """A stand-in for a bare layer, which is left as it was. It takes the very tables of hooks, so
    that the handles which remove them still work, and `layer` goes on with copies."""
    new = object.__new__(type(layer))
    vars(new).update(vars(layer))
    for name, table in vars(new).items():
        if name.startswith("_") and isinstance(table, dict | set):
            vars(layer)[name] = copy.copy(table)
    for key, hook in new._load_state_dict_pre_hooks.items():
        if isinstance(hook, _WrappedHook) and hook.with_module:
            new._load_state_dict_pre_hooks[key] = _WrappedHook(hook.hook, new)
    return new


def fold_masks(layer: nn.Module, values: Mapping[str, Any]) -> None:
    """Make `values` the layer's weight and bias, in place of whatever they were made from."""
    for key, hook in stock.pruning_hooks(layer).items():
        name = hook._tensor_name
        del layer._forward_pre_hooks[key], layer._buffers[f"{name}_mask"], vars(layer)[name]
        del layer._parameters[f"{name}_orig"]
    layer._modules.pop("parametrizations", None)
    others = {name: each for name, each in layer._parameters.items() if name not in values}
    layer._parameters = {**values, **others}


def inherit(new: Any, old: Tensor) -> Any:
    """`new` takes over what was set on the parameter `old`, which an optimiser may still hold."""
    vars(new).update({k: v for k, v in attributes(old).items() if k != "_is_param"})
    new.requires_grad_(old.requires_grad)
    if old.requires_grad:
        if old.grad is not None and (old.grad.dtype, old.grad.device) == (new.dtype, new.device):
            new.grad, old.grad = old.grad, None
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
    _replaced[old] = True
    return new


def finish(model: nn.Module) -> None:
    """After the last layer has been replaced."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            _set_nesting(module)
    if _replaced and not _watch:
        _watch.append(register_optimizer_step_pre_hook(_warn_of_replaced))
    elif _watch and not _replaced:
        _watch.pop().remove()


def _set_nesting(encoder: Any) -> None:
    """A stock first layer would hand on nested tensors, which attention takes only on the fused
    path that a packed weight turns off."""
    if any(isinstance(module, SparseLayer) for module in encoder.modules()):
        vars(encoder).setdefault("_nested_before_sparsekit", encoder.use_nested_tensor)
        encoder.use_nested_tensor = False
    elif "_nested_before_sparsekit" in vars(encoder):
        encoder.use_nested_tensor = vars(encoder).pop("_nested_before_sparsekit")


def _warn_of_replaced(optimizer: Any, *_: Any) -> None:
    held = (each for group in optimizer.param_groups for each in group["params"])
    if _replaced and any(each.grad is None and each in _replaced for each in held):
        warnings.warn(
            "this optimiser holds weights that sparsekit has since replaced, and will not train "
            "them; make it again from model.parameters()",
            SparsekitWarning,
            stacklevel=2,
        )
