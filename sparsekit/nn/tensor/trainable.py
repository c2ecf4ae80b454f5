"""An int8 or frozen weight cannot be trained. It remembers whether it was to be, for `restore`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...errors import OperandError
from ...options import Options
from ..frozen import read_only
from ..layers import shards
from .storage import WeightStorage

SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
# An attribute that is copied and pickled: a flag on a packed weight, and names on a module.
_THAWS = "_trains_once_restored"
_STOCK = Options()


def _options(tensor: Tensor) -> Options:
    storage = getattr(shards.local(tensor), "backing", None)
    return storage.options if isinstance(storage, WeightStorage) else _STOCK


def is_quantized(tensor: Tensor) -> bool:
    return _options(tensor).quantize is not None


def is_frozen(tensor: Tensor) -> bool:
    return _options(tensor).frozen


def can_train(tensor: Tensor) -> bool:
    return not (is_quantized(tensor) or is_frozen(tensor))


def is_meant_to_train(tensor: Tensor) -> bool:
    """Whether it requires a gradient, or would if it were neither quantised nor frozen."""
    return tensor.requires_grad or vars(tensor).get(_THAWS, False)


def let_train(tensor: Tensor, is_wanted: bool) -> None:
    """Set `requires_grad`. A weight that cannot be trained keeps the wish for later."""
    vars(tensor).pop(_THAWS, None)
    tensor.requires_grad_(is_wanted and can_train(tensor))
    if not can_train(tensor):
        tensor.grad, vars(tensor)[_THAWS] = None, is_wanted


def before_setting_requires_grad(weight: Tensor, requires_grad: bool = True) -> None:
    if is_frozen(weight) and requires_grad:
        raise read_only.refusal()
    if is_quantized(weight) and requires_grad:
        raise OperandError(
            "an int8 weight is frozen, since rounding would undo each small step. LoRA can train "
            "over it. To train a layer itself, such as a classifier, name it in convert's "
            "`exclude`, or call sparsekit.restore(model) to have float layers again."
        )
    vars(weight).pop(_THAWS, None)


def stop_training(model: nn.Module, is_spared: Callable[[str], bool]) -> None:
    """Turn off all gradients but those of the spared modules, until `resume_training`."""
    modules = list(model.named_modules(remove_duplicate=False))
    spared = {each for name, module in modules if is_spared(name) for each in module.parameters()}
    for module in model.modules():
        for name, each in module.named_parameters(recurse=False):
            if each.requires_grad and each not in spared and not nn.parameter.is_lazy(each):
                vars(module)[_THAWS] = (*vars(module).get(_THAWS, ()), name)
                each.requires_grad_(False).grad = None


def is_training_called_off(model: nn.Module) -> bool:
    """Whether `requires_grad` was set to False throughout since it was frozen, as peft does.

    Only the frozen weights can tell.
    """
    weights = list(filter(is_frozen, model.parameters()))
    return bool(weights) and not any(_THAWS in vars(each) for each in weights)


def resume_training(model: nn.Module, is_wanted: bool) -> None:
    for module in model.modules():
        for name in vars(module).pop(_THAWS, ()):
            if is_wanted and (parameter := module._parameters.get(name)) is not None:
                with torch.inference_mode(parameter.is_inference()):  # or torch would refuse
                    parameter.requires_grad_(True)
