"""The data flow of a block of convolutions, found by running its `forward` on a symbol.

The steps must hold for every input, with nothing left out. So a trace is refused if the code asks
anything about a tensor, reads or sets anything that a `Watch` cannot see, or has hooks to run.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...host import torch_private
from ..layers import kinds, reachable
from .watch import TABLES, is_constant
from .wrapping import Forward

# Modules that take one image, in either memory format, and return a new one.
LEAVES = (
    *(nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish),
)
IDLE = nn.Identity, nn.Dropout, nn.Dropout2d  # outside training
# All that a `forward` may name, besides its own module's attributes.
NAMES = {"torch", "nn", "F", "functional", "Tensor", "relu", "relu_", "add", "add_"}
NAMES |= {"super", "isinstance", "len", "range", "enumerate", "zip"}


class Step(NamedTuple):
    """Value 0 is the input, and value n is the result of step n - 1. None of them is written to."""

    call: Any
    inputs: tuple[int, ...]


class Untraceable(Exception):
    pass


def trace(module: nn.Module) -> list[Step] | None:
    """The steps of a module that is not training, whose last gives its result; or None."""
    steps: list[Step] = []
    shadows: list[tuple[nn.Module, dict[str, Any]]] = []
    try:
        if any(torch_private.global_hooks()):
            raise Untraceable
        y = type(module).forward(_shadow(module, steps, shadows, is_root=True), _Symbol(steps, 0))
    except Exception:  # the module's own code may raise anything, when given a symbol
        return None
    is_pure = all(
        vars(each).keys() == before.keys() and all(vars(each)[n] is v for n, v in before.items())
        for each, before in shadows
    )
    return steps if is_pure and type(y) is _Symbol and y.number == len(steps) > 0 else None


class _Opaque:
    """Stands for a value that may change unseen. All that can be asked is whether it is None."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable

    __getattr__ = __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse
    __class__ = property(_refuse)


class _Symbol(_Opaque):
    """A tensor. An operation in place gives the same symbol a new number."""

    def __init__(self, steps: list[Step], number: int) -> None:
        self.steps, self.number = steps, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def then(self, call: Any, *others: Any, in_place: bool = False) -> "_Symbol":
        if any(type(each) is not _Symbol for each in others) or (in_place and self.number == 0):
            raise Untraceable
        self.steps.append(Step(call, tuple(each.number for each in (self, *others))))
        result = self if in_place else _Symbol(self.steps, 0)
        result.number = len(self.steps)
        return result

    def relu(self, inplace: bool = False) -> "_Symbol":
        return self.then(torch.relu, in_place=inplace)

    def relu_(self) -> "_Symbol":
        return self.relu(inplace=True)

    def add(self, other: Any) -> "_Symbol":
        return self.then(operator.add, other)

    def add_(self, other: Any) -> "_Symbol":
        return self.then(operator.add, other, in_place=True)

    __add__, __iadd__ = add, add_

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _FUNCTIONS or type(args[0]) is not cls:
            raise Untraceable
        return _FUNCTIONS[function](*args, **kwargs or {})


_FUNCTIONS: dict[Any, Callable[..., _Symbol]] = {
    F.relu: _Symbol.relu,
    torch.relu: _Symbol.relu,
    torch.relu_: _Symbol.relu_,
    torch.add: _Symbol.add,
}


def _shadow(module: Any, steps: list[Step], shadows: list[Any], is_root: bool = False) -> Any:
    """A stand-in for a module, on which its `forward` can do no harm."""
    own, shadow = vars(module), _copy_of(module)
    is_wrapped = "forward" in own and not _is_ours(own["forward"])
    if not is_root and (module._forward_hooks or module._forward_pre_hooks or is_wrapped):
        raise Untraceable
    usual = vars(nn.Module())
    attributes = {
        name: each if is_constant(each) or _is_known(each) else _Opaque()
        for name, each in own.items()
        if name not in (*usual, "forward", "_compiled_call_impl")
    }
    vars(shadow).clear()
    vars(shadow).update(usual, **attributes, training=False)
    for name in TABLES[1:3]:
        vars(shadow)[name] = {key: None if t is None else _Opaque() for key, t in own[name].items()}
    if (record := _recorder(module)) is not None:
        vars(shadow)["forward"] = record
    else:
        _check_code(module)
        vars(shadow)["_modules"] = {
            name: None if child is None else _shadow(child, steps, shadows)
            for name, child in module._modules.items()
        }
    shadows.append((shadow, dict(vars(shadow))))
    return shadow


def _is_ours(forward: Any) -> bool:
    return forward is None or (isinstance(forward, Forward) and _is_ours(forward.inner))


def _is_known(value: Any) -> bool:
    return any(value is each for each in _FUNCTIONS)


def _copy_of(module: nn.Module) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _recorder(module: Any) -> Callable[[_Symbol], _Symbol] | None:
    """What stands for the `forward` of a module that is one step, or none."""
    if type(module) in IDLE:
        return lambda x: x
    is_convolution = isinstance(module, nn.Conv2d) and not kinds.has_own_forward(module)
    if not (is_convolution or type(module) in LEAVES) or getattr(module, "return_indices", False):
        return None
    call, in_place = module, getattr(module, "inplace", False)
    if type(module) is nn.ReLU:
        call = torch.relu
    elif in_place:
        call = _copy_of(module)
        call.inplace = False
    return lambda x: x.then(call, in_place=in_place)


def _check_code(module: nn.Module) -> None:
    """Refuse a `forward` that names a global, or that calls a method which does."""
    allowed = {*dir(module), *NAMES}
    for _, _, member in reachable.members(type(module)):
        if is_constant(member):
            continue
        if not inspect.isfunction(member):
            raise Untraceable
        code = member.__code__
        if any(map(inspect.iscode, code.co_consts)) or set(code.co_freevars) - {"__class__"}:
            raise Untraceable
        if not allowed.issuperset(code.co_names):
            raise Untraceable
