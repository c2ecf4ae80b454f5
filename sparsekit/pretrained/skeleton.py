"""Build a model from its config.json alone, with no weights and no code but transformers' own."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import InvalidValueError, UnsupportedError
from ..files.archive import first_line

# Settings that would make transformers fetch code, or quantise: a checkpoint's tensors tell that.
_IGNORED = ("attn_implementation", "experts_implementation", "quantization_config", "auto_map")


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise UnsupportedError(
            "this needs transformers; install sparsekit's `transformers` extra"
        ) from None


def build(config: Mapping[str, Any], cls: Any = None) -> Any:
    """The model on the meta device. It is of the class that the config names, unless one is given.

    `cls` may also be one of the Auto classes.
    """
    library, kind = transformers(), config_class(config, cls)
    settings = {k: v for k, v in config.items() if not any(word in k for word in _IGNORED)}
    try:
        parsed = kind.from_dict(settings)
        cls = cls or _named_class(parsed) or library.AutoModel
        with torch.device("meta"), torch.random.fork_rng([]):
            if hasattr(cls, "_from_config"):
                return cls._from_config(parsed)
            return cls.from_config(parsed, trust_remote_code=False)
    except Exception as error:  # a constructor may raise anything
        raise InvalidValueError(
            f"transformers cannot build the model of its config.json ({first_line(error)})"
        ) from error


def config_class(config: Mapping[str, Any], cls: Any = None) -> Any:
    """The class that takes this config; or an error, if transformers has none."""
    library, kind = transformers(), config.get("model_type")
    own = getattr(cls, "config_class", None)
    if own is None and not (isinstance(kind, str) and kind in library.CONFIG_MAPPING):
        raise InvalidValueError(
            f"its config.json has the model_type {kind!r}, which transformers "
            f"{library.__version__} does not know, and no code of a model's own is run"
        )
    return own or library.CONFIG_MAPPING[kind]


def _named_class(config: Any) -> Any:
    library = transformers()
    classes = (getattr(library, str(name), None) for name in config.architectures or ())
    models = (c for c in classes if isinstance(c, type) and issubclass(c, library.PreTrainedModel))
    return next(models, None)
