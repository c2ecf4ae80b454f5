"""The names that released pickles and profiles hold, and what each is called now."""

import importlib
import sys
from collections.abc import Callable, Mapping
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
    "packed": "api.packed",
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

_BACKENDS = {
    "numba_expand": "numba_bitmask_gemv",
    "numba_walk": "numba_bitmask_gemm",
    "numba_pick": "numba_2_4_gemv",
    "numba_march": "numba_2_4_gemm",
    "numba_tile_pairs": "numba_2_4_tiled",
    "numba_tile_64": "numba_lists_tiled_64",
    "numba_block_128": "numba_lists_block_128",
    **{f"numba_lookup_{depth}": f"numba_lists_gemv_{depth}" for depth in (64, 128, "deep")},
    **{f"numba_interleave_{depth}": f"numba_lists_gemm_{depth}" for depth in (64, 128, "deep")},
}
_SUCCESSORS = _BACKENDS | {"numba_spread": "numba_bitmask_gemv"}  # which has prices of its own


def successor(backend: Any) -> str | None:
    """The backend that does what one that is gone did."""
    return _SUCCESSORS.get(backend) if isinstance(backend, str) else None


def renamed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The stored fields of options, of a plan or of a profile's section, with today's backends."""
    current = dict(fields)
    if new := successor(fields.get("backend")):
        current["backend"] = new
    if "models" in fields:
        current["models"] = {_BACKENDS.get(k, k): v for k, v in fields["models"].items()}
    return current


class Renamed:
    """A base for a class whose pickles name backends."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(renamed(state))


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
