"""The names that released pickles and profiles hold, and what each is called now."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# A pickle finds a class or function by the name of its module.
_MODULES = {
    "calling": "options",
    "cost": "planning",
    "cost.model": "planning.cost_model",
    "cost.profile": "planning.profiles",
    "nn.layer": "nn.layers.classes",
    "nn.layers": "nn.layers.classes",
    "nn.weight": "nn.tensor.weight",
    "packed": "api.prepare",
    "planner": "planning.planner",
    "report.comparison": "report.compare.comparison",
    "report.explanation": "report.explain.explanation",
    "report.overview": "report.explain.overview",
    "report.weight": "report.explain.weight",
    "structure": "weights.structure",
}
# The names that pickles ask those modules for.
_PICKLED = {"Model", "Plan", "Profile", "Report", "Section", "SparseLinear", "Structure", "Use"}
_PICKLED |= {"_blank", "_unpickle", "_unpickle_revalued", "describe", "rebuilt"}


def finder(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has moved. It imports nothing until it is asked."""

    def find(name: str) -> Any:
        if name not in _PICKLED:
            raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[module]}", __package__), name)

    return find


def add_stand_ins() -> None:
    for module in _MODULES.keys() - {"nn.layers"}:  # which is a package now, and calls `finder`
        stand_in = sys.modules[f"{__package__}.{module}"] = ModuleType(f"{__package__}.{module}")
        vars(stand_in)["__getattr__"] = finder(module)
