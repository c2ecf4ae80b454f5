"""The old homes of names that released pickles refer to.

A pickle finds a class or function by its module's name. Each module that has moved since a release
keeps a stand-in in `sys.modules`, which imports nothing until one of its names is asked for.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_NEW_HOMES: dict[str, dict[str, str]] = {
    "calling": {"Use": "options"},
    "cost": {},
    "cost.model": {"Model": "planning.cost_model"},
    "cost.profile": {"Profile": "planning.profiles", "Section": "planning.profiles"},
    "nn.layer": {"SparseLinear": "nn.layers", "_blank": "nn.layers"},
    "planner": {"Plan": "planning.planner"},
    "structure": {"Structure": "weights.structure"},
}


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        homes = _NEW_HOMES[self.__name__.removeprefix(f"{__package__}.")]
        if name not in homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{homes[name]}", __package__), name)


def add_stand_ins() -> None:
    for module in _NEW_HOMES:
        sys.modules[f"{__package__}.{module}"] = _StandIn(f"{__package__}.{module}")
