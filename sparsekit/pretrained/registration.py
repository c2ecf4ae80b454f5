"""Register the quantizer with transformers as soon as that is imported, without importing it."""

import contextlib
import importlib.machinery
import sys
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    with contextlib.suppress(ImportError):  # an old transformers, which must go on working
        importlib.import_module(".quantizer", __package__)


class _Finder:
    """Finds the registry as Python would, and has `_register` follow its import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _REGISTRY and importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register
        return spec or None


def register_when_imported() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())
