"""`save_pretrained`: a Hugging Face folder whose weights are in the compact format."""

import contextlib
import copy
import os
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...errors import InvalidTypeError, InvalidValueError
from ...files import conventions, folders
from ...files.archive import Archive, Item, first_line, some
from ...files.reading import checked_path
from ...host import disk
from ...nn.convert import split_experts
from ...nn.convert.checkpoint import save
from . import skeleton

_GENERATION = "generation_config.json"


def save_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a transformers model to a folder, for `from_pretrained`. It need not be converted.

    The folder gets the model's config, any generation config, and its weights without their zeros.
    transformers opens it once sparsekit has been imported. An earlier save there is replaced.
    """
    if not isinstance(model, skeleton.transformers().PreTrainedModel):
        raise InvalidTypeError(
            f"save_pretrained got a {type(model).__name__}; pass a transformers model, or use "
            "sparsekit.save"
        )
    from .quantizer import METHOD, with_parts

    place = checked_path(folder)
    check_folder(place)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)
    settings = getattr(model, "generation_config", None) if model.can_generate() else None
    _check_that_it_would_load(model, config, settings)
    for each in with_parts(config):
        each.quantization_config = {"quant_method": METHOD}
    try:
        place.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:  # no file is replaced until all have been written
            config.to_json_file(stack.enter_context(disk.replacing(place / "config.json")))
            if settings:
                settings.to_json_file(stack.enter_context(disk.replacing(place / _GENERATION)))
            save(model, place / folders.COMPACT)
        if not settings:
            (place / _GENERATION).unlink(missing_ok=True)
    except OSError as error:
        raise InvalidValueError(f"cannot write {place}: {error.strerror}") from None


def _check_that_it_would_load(model: Any, config: Any, settings: Any) -> None:
    """Refuse a model that has other tensors than the one which its config describes."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            config.to_json_file(path := Path(folder, "config.json"))
            if settings:
                copy.deepcopy(settings).validate()
            config = type(config).from_json_file(path)
    except Exception as error:  # a constructor may raise anything
        raise InvalidValueError(
            f"its config could not be read again ({first_line(error)})"
        ) from None
    try:
        expected = _shapes(skeleton.build(type(model), config))
    except InvalidValueError:
        if type(model).__module__.startswith("transformers."):
            raise
        return  # a user's own class may need other arguments
    found = _shapes(model)
    if odd := sorted({name for name, _ in expected.items() ^ found.items()}):
        raise InvalidValueError(
            f"the folder could not be loaded, since the model's {some(odd, 2)} are not as its "
            "config describes them. Merge or delete any adapter, or bring the config up to date; "
            "or use sparsekit.save"
        )


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of its state, with each pruning mask folded in, as reading the file does."""
    with split_experts.split(model):
        state = model.state_dict(keep_vars=True)
    items = {
        name: Item(tuple(t.shape), t.dtype, t.detach)
        for name, t in state.items()
        if isinstance(t, Tensor)
    }
    conventions.fold_masks(archive := Archive(items))
    return {name: item.shape for name, item in archive.items.items()}


def check_folder(place: Path) -> None:
    """Refuse a folder with other weights, which transformers would go on loading in silence."""
    if place.exists() and not place.is_dir():
        raise InvalidValueError(f"cannot write {place}: it is a file; name a folder")
    if others := folders.stock_weights(place) + [
        each.name for each in place.glob("adapter_config.json")
    ]:
        raise InvalidValueError(
            f"{place} has other weights ({some(others, 2)}), which would be loaded in place of "
            "these or over them; name another folder, or remove them"
        )
