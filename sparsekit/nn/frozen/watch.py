"""Notice any change to a module, or to those inside it, in far less time than a walk would take."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...host import torch_private
from ...host.torch_private import shortcuts
from ...weights.memory import is_plain
from ..layers import reachable

TABLES = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
# What transformers' `generate` notes on a model. No `forward` reads them.
NOTES = "_previous_max_cache_length", "_compiled_call", "_last_compile_config"


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str)


class Watch:
    """It sees attributes, children, hooks, tensors, classes and methods that are replaced, and data
    that is moved or reshaped.

    It does not see a write to a tensor, or a change inside any other object, such as a list.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._look()

    def holds(self) -> bool:
        """Whether all is as it was when this was made."""
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return False
        if not all(map(Tensor.is_set_to, self._tensors, self._aliases)):
            return False
        if list(map(type, self._modules)) != self._classes:
            return False
        if any(getattr(kind, name, None) is not was for kind, name, was in self._members):
            return False
        is_own = list(map(id, map(vars, self._modules))) == self._places  # a sandbox swaps them
        if is_own and not any(self._empty) and shortcuts.versions(self._filled) == self._versions:
            return True
        before, now = self._entries, _entries(_tables(self._module))
        if len(before) != len(now) or not all(map(_is_same, before, now)):
            return False
        self._look()
        return True

    def needs_gradients(self) -> bool:
        """Whether autograd would record a call, for the sake of a tensor of the module's."""
        return torch.is_grad_enabled() and any(each.requires_grad for each in self._tensors)

    def _look(self) -> None:
        self._modules = list(self._module.modules())
        self._places = list(map(id, map(vars, self._modules)))
        self._classes: list[Any] = list(map(type, self._modules))
        self._members = [each for kind in set(self._classes) for each in _members(kind)]
        tensors = *self._module.parameters(), *self._module.buffers()
        self._tensors = [
            each for each in tensors if is_plain(each) and (each.is_cpu or each.is_cuda)
        ]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._aliases = [each.detach() for each in self._tensors]
        tables = _tables(self._module)
        self._empty, self._filled = [t for t in tables if not t], list(filter(None, tables))
        self._entries, self._versions = _entries(tables), shortcuts.versions(self._filled)


def _members(kind: type) -> list[tuple[type, str, Any]]:
    """The functions and constants of a class that a trace may have used, with their places."""
    places = {(kind, "forward")}
    for owner, name, member in reachable.members(kind):
        if inspect.isfunction(member) or is_constant(member):
            places |= {(owner, name), (kind, name)}
    return [(owner, name, getattr(owner, name)) for owner, name in places]


def _tables(root: nn.Module) -> list[dict[Any, Any]]:
    attributes = [vars(module) for module in root.modules()]
    inner = [own[name] for own in attributes for name in TABLES]
    return [*attributes, *inner, *torch_private.global_hooks()]


def _entries(tables: list[dict[Any, Any]]) -> list[Any]:
    skipped = {*TABLES, *NOTES}
    return [
        each
        for number, table in enumerate(tables)
        for key, value in table.items()
        if key not in skipped
        for each in (number, key, value)
    ]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and is_constant(one) and one == other)
