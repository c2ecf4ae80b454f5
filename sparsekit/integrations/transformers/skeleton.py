"""Find the class that a config names, and build its model with no weights."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

from ...errors import InvalidValueError, UnsupportedError
from ...files.archive import first_line


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise UnsupportedError(
            "this needs transformers; install sparsekit's `transformers` extra"
        ) from None


def named_class(config: Mapping[str, Any], trusts_remote_code: bool = False) -> Any:
    """The class that a config.json names, or the Auto class by which its own code is found."""
    library, kind, names = transformers(), config.get("model_type"), config.get("architectures")
    if not config:
        raise InvalidValueError("it has no config.json; for any other model, use sparsekit.load")
    for auto, target in (config.get("auto_map") or {}).items() if trusts_remote_code else ():
        if str(target).rpartition(".")[2] in (names or ()) and hasattr(library, auto):
            return getattr(library, auto)
    if not (trusts_remote_code or (isinstance(kind, str) and kind in library.CONFIG_MAPPING)):
        raise InvalidValueError(
            f"its config.json has the model_type {kind!r}, which transformers "
            f"{library.__version__} does not know, and no code of a model's own is run unasked"
        )
    for cls in (getattr(library, str(name), None) for name in names or ()):
        if isinstance(cls, type) and issubclass(cls, library.PreTrainedModel):
            return cls
    if names:
        raise InvalidValueError(f"transformers has no class {names[0]!r}; pass the class as `cls`")
    return library.AutoModel


def build(cls: Any, config: Any) -> Any:
    """A model of a class or an Auto class, on the meta device."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            if hasattr(cls, "_from_config"):
                return cls._from_config(config)
            return cls.from_config(config, trust_remote_code=False)
    except Exception as error:  # a constructor may raise anything
        raise InvalidValueError(
            f"transformers cannot build the model of its config ({first_line(error)})"
        ) from error
