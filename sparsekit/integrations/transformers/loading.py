"""`from_pretrained`: transformers' own, with our plug-in and the options of `convert`."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from ...errors import InvalidTypeError, InvalidValueError, SparsekitError
from ...files import conventions, folders, hub
from ...files.archive import blaming
from ...files.reading import checked_path
from ...host.quiet import quietly
from ...nn.convert.discovery import Globs
from ...nn.convert.request import Request
from ...nn.convert.run import convert
from ...nn.example.batches import Batch
from ...options import LayerArguments, takes_options
from . import made_up, skeleton

_OF_THE_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


@takes_options
def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    cls: Any = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    example: Batch | None = None,
    **arguments: Any,
) -> Any:
    """Load a transformers model, converted and in eval mode. Only one weight is dense at a time.

    It takes what `save_pretrained` wrote, an ordinary checkpoint, or a sparse one from
    compressed-tensors. No code in the folder is run, unless `trust_remote_code=True` is given.

    Args:
        cls: The model's class, or an Auto class. By default the one that config.json names.
        arguments: The options of `convert`, and any argument of transformers' `from_pretrained`.
    """
    options = {k: arguments.pop(k) for k in list(arguments) if k in LayerArguments.__annotations__}
    wants_info = arguments.pop("output_loading_info", False)
    request = Request.checked(options, include, exclude)
    model, info, summary = _load(folder_or_hub_id, cls, request, example, arguments)
    if example is None:
        summary.warn()
    else:
        convert(model, include=include, exclude=exclude, example=example, **options)
    return (model, info) if wants_info else model


def dense_model(folder_or_hub_id: str, dtype: torch.dtype | None) -> Any:
    """The model with no layer converted."""
    return _load(folder_or_hub_id, None, Request(include=()), None, {"dtype": dtype})[0]


def _load(given: Any, cls: Any, request: Request, example: Any, arguments: dict[str, Any]) -> Any:
    """The model, transformers' account of the loading, and the summary of the layers."""
    skeleton.transformers()
    from . import quantizer

    if not (cls is None or hasattr(cls, "from_pretrained")):
        raise InvalidTypeError(f"cls is {cls!r}; give a class of transformers' models")
    if arguments.get("quantization_config") is not None:
        raise InvalidValueError(
            "quantization_config is for other libraries' formats; leave it out, and pass "
            "quantize='int8' for ours"
        )
    place, asked = checked_path(given), quantizer.Asked(request)
    arguments |= {"quantization_config": quantizer.SparsekitConfig(), "output_loading_info": True}
    arguments["trust_remote_code"] = bool(arguments.get("trust_remote_code"))  # None would ask
    token = quantizer.asked.set(asked)
    with blaming(given), quietly("You passed `quantization_config`"):
        try:
            if not (place.is_dir() or hub.could_be_an_id(given, needs_owner=False)):
                raise InvalidValueError(
                    "it is no folder" if place.exists() else "there is no such file"
                )
            model, info = _by_transformers(os.path.expanduser(given), cls, asked, arguments)
        except (SparsekitError, Warning):
            raise
        except Exception as error:  # a model's constructor and the hub's client may raise anything
            raise asked.error or InvalidValueError(hub.said(error)) from error
        finally:
            quantizer.asked.reset(token)
        made_up.check(model, info, example)
    return model, info, asked.summary


def _by_transformers(source: str, cls: Any, asked: Any, arguments: dict[str, Any]) -> Any:
    library, trusts = skeleton.transformers(), arguments["trust_remote_code"]
    where = {name: arguments[name] for name in _OF_THE_HUB if name in arguments}
    config = library.PreTrainedConfig.get_config_dict(source, **where)[0]
    if not config and (adapter := library.utils.find_adapter_config_file(source, **where)):
        base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
        config = library.PreTrainedConfig.get_config_dict(base, token=where.get("token"))[0]
    conventions.refuse_quantised_model(config)
    cls = cls or skeleton.named_class(config, trusts)
    if (config.get("quantization_config") or {}).get("quant_method") == "compressed-tensors":
        own = library.AutoConfig.from_pretrained(source, trust_remote_code=trusts, **where)
        vars(arguments.setdefault("config", own)).pop("quantization_config", None)
    asked.folder = folder = Path(source, where.get("subfolder") or "")
    try:
        return cls.from_pretrained(source, **arguments)
    except OSError as error:
        # Release 0.2.0 and `sparsekit compress` write weights that no config tells of.
        if folders.stock_weights(folder):
            raise
        asked.weights = (
            getattr(folders.entry_point(folder), "name", None)
            if folder.is_dir()
            else folders.COMPACT
        )
        try:
            return cls.from_pretrained(source, **arguments)
        except OSError:
            raise error from None
