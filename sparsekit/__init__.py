"""Run pruned layers on whichever of sparse and dense matmul is fastest on this machine."""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from . import migrations
from .errors import SparsekitError, SparsekitWarning, UnsupportedError
from .integrations.transformers import registration

if TYPE_CHECKING:
    from .api.functional import linear, matmul
    from .api.packed import PackedWeight
    from .api.prepare import prepare
    from .backends.registry import backend_names
    from .calibration.run import calibrate
    from .files.reading import read_weights
    from .integrations.transformers.loading import from_pretrained
    from .integrations.transformers.saving import save_pretrained
    from .nn.convert.checkpoint import load, save
    from .nn.convert.restore import restore
    from .nn.convert.run import convert, freeze
    from .nn.convert.warm_up import warm_up
    from .nn.layers.classes import SparseLinear
    from .planning.planner import Plan
    from .planning.profiles import Profile
    from .pruning.run import prune
    from .report.compare.comparison import compare
    from .report.explain.explanation import Report, explain
    from .weights.structure import Structure, analyze

__version__ = "0.3.0"

migrations.add_stand_ins()
registration.register_when_imported()

__all__ = [
    "PackedWeight",
    "Plan",
    "Profile",
    "Report",
    "SparseLinear",
    "SparsekitError",
    "SparsekitWarning",
    "Structure",
    "UnsupportedError",
    "analyze",
    "backend_names",
    "calibrate",
    "compare",
    "convert",
    "explain",
    "freeze",
    "from_pretrained",
    "linear",
    "load",
    "matmul",
    "prepare",
    "prune",
    "read_weights",
    "restore",
    "save",
    "save_pretrained",
    "warm_up",
]

# Imported on first use: torch and numba take seconds, and `sparsekit --help` needs neither.
_MODULES = {
    "backends.registry": ["backend_names"],
    "calibration.run": ["calibrate"],
    "planning.profiles": ["Profile"],
    "nn.convert.checkpoint": ["load", "save"],
    "files.reading": ["read_weights"],
    "api.functional": ["linear", "matmul"],
    "nn.convert.run": ["convert", "freeze"],
    "nn.convert.restore": ["restore"],
    "nn.convert.warm_up": ["warm_up"],
    "nn.layers.classes": ["SparseLinear"],
    "api.packed": ["PackedWeight"],
    "api.prepare": ["prepare"],
    "planning.planner": ["Plan"],
    "integrations.transformers.loading": ["from_pretrained"],
    "integrations.transformers.saving": ["save_pretrained"],
    "pruning.run": ["prune"],
    "report.compare.comparison": ["compare"],
    "report.explain.explanation": ["Report", "explain"],
    "weights.structure": ["Structure", "analyze"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                importlib.import_module("torch")
                with warnings.catch_warnings():  # scipy adds a filter as it is imported
                    imported = importlib.import_module(f".{module}", __name__)
                globals()[name] = getattr(imported, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
