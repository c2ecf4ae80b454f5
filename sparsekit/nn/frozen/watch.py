"""Notice any change to a module, or to those inside it, in far less time than a walk would take."""

from typing import Any

from torch import Tensor, nn

from ...host import torch_private
from ...host.torch_private import shortcuts
from ...weights.memory import is_plain

TABLES = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
# What transformers' `generate` notes on a model. No `forward` reads them.
NOTES = "_previous_max_cache_length", "_compiled_call", "_last_compile_config"


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str)


class Watch:
    """It sees attributes, children, hooks and tensors that are set or removed, and moved memory.

    It does not see a write to a tensor, or a change inside any other object, such as a list.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._look()

    def holds(self) -> bool:
        """Whether all is as it was when this was made."""
        if list(map(Tensor.data_ptr, self.tensors)) != self._addresses:
            return False
        if not any(self._empty) and shortcuts.versions(self._filled) == self._versions:
            return True
        before, now = self._entries, _entries(_tables(self._module))
        if len(before) != len(now) or not all(map(_is_same, before, now)):
            return False
        self._look()
        return True

    def _look(self) -> None:
        tensors = *self._module.parameters(), *self._module.buffers()
        self.tensors = [each for each in tensors if is_plain(each)]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        tables = _tables(self._module)
        self._empty, self._filled = [t for t in tables if not t], list(filter(None, tables))
        self._entries, self._versions = _entries(tables), shortcuts.versions(self._filled)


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
