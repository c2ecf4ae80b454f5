"""Tell which of Dynamo's guards on a model can be dropped, since a `Watch` stands in for them.

Checking them all would take a fifth of a small model's time.
"""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from .watch import TABLES, is_constant

# In a guard's source: the path to a module, and then an attribute and any subscripts.
_MODULE = re.compile(r"L\['frozen_model'\](?:\._modules\['[^']*'\])*")
_ATTRIBUTE = re.compile(r"(?:\.__dict__)?(?:\.(\w+)|\['(\w+)'\])?((?:\[[^\]]*\])*)")
_BY_PLACE = re.compile(r"(?:dict\.__getitem__\(.*, )?list\(dict\.keys\((.*)\)\)(\[\d+\])\)?")
_OF_IDENTITY = "TYPE_MATCH", "ID_MATCH", "DUPLICATE_INPUT", "EMPTY_NN_MODULE_HOOKS_DICT"


def to_keep(guards: Sequence[Any]) -> list[bool]:
    """Those that a `Watch` does not cover. Of any that differ only by the layer, one is enough.

    A frame after a graph break may serve any module. It has no `frozen_model`, and so keeps all.
    """
    first_paths: dict[tuple[str, int], str] = {}

    def is_needed(guard: Any) -> bool:
        source = guard.orig_guard.name
        if entry := _BY_PLACE.fullmatch(source):  # a key or a value of a dict
            source = entry[1] + entry[2]
        if (path := _MODULE.search(source)) is None:
            return True
        before, after = source[: path.start()], source[path.end() :]
        if ".forward._current[" in after and not before:  # a folded block's program
            return False
        if before.endswith("type(") or after.startswith(".__class__"):
            return first_paths.setdefault((before + after, id(guard.value)), source) == source
        after = after.replace(".config.config", ".config")  # a `ConfigView` never changes
        return bool(before) or not _is_watched(after, guard)

    return list(map(is_needed, guards))


def _is_watched(access: str, guard: Any) -> bool:
    """Whether a `Watch` sees any change that would fail a guard on this part of a module."""
    if (found := _ATTRIBUTE.fullmatch(access)) is None:
        return False
    name, value = found[1] or found[2], guard.value
    if name in ("_forward_hooks", "_forward_pre_hooks"):
        return not found[3]
    if name is None or name in (*TABLES, "_flat_facts"):
        return True
    is_fixed = isinstance(value, nn.Module | nn.Parameter) or is_constant(value)
    return not found[3] and (is_fixed or guard.guard_type in _OF_IDENTITY)
