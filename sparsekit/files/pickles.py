"""The files of `torch.save`, always read with `weights_only=True`."""

import functools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import machine
from ..errors import InvalidValueError
from .archive import Archive, Item, check_growth, check_sides, checked_sparse, first_line, some
from .arrays import check_zip

DEEPEST = 4  # dicts within dicts
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_NOT_A_MODEL = re.compile("optim|^opt$|schedul|scaler|rng|callbacks|loops", re.IGNORECASE)


def read_pickle(path: Path) -> Archive:
    content = _load(path)
    if isinstance(content, Tensor):
        return Archive.of_one(path, _item(path.stem, content).read())
    archive = Archive()
    first_names: dict[Any, str] = {}
    for name, tensor in _weights(content, archive.notes).items():
        archive.items[name] = _item(name, tensor)
        if tensor.layout is torch.strided and tensor.numel():
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if first_names.setdefault(place, name) != name:
                archive.ties[name] = first_names[place]
    return archive


def _load(path: Path) -> Any:
    try:
        can_map = False
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as file:
                check_zip(file)
                if any(name.endswith("/constants.pkl") for name in file.namelist()):
                    raise InvalidValueError("it is a TorchScript program; save its state_dict()")
                # Mapped, a compressed member would be taken for the tensor's bytes.
                members = file.infolist()
                can_map = all(each.compress_type == zipfile.ZIP_STORED for each in members)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of pickle protocols, and of sparse tensors in beta
            return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except (InvalidValueError, PermissionError):
        raise
    except Exception as error:  # an unpickler can raise anything
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise InvalidValueError(
                f"it holds a pickled {found[1]!r}, as a whole saved model does, and loading that "
                "could run any code; where you trust it, save only the model's state_dict()"
            ) from None
        cause = first_line(error).partition(". ")[0]
        raise InvalidValueError(f"it is cut short, or no torch.save file ({cause})") from None


def _weights(content: Any, notes: list[str]) -> dict[str, Tensor]:
    """A state_dict, or the one in a training script's wrapper. Several keep their keys in front."""
    found = dict(_state_dicts(content, ()))
    if len(found) > 1:  # a loss or a step count is no model
        found = {k: v for k, v in found.items() if any(t.ndim > 1 for t in v.values())} or found
    if not found:
        raise InvalidValueError(f"it holds a {type(content).__name__} with no state_dict in it")
    usual = [keys for keys in found if keys and keys[-1] in _USUAL_KEYS]
    if len(usual) == 1 and () not in found:
        if others := [".".join(keys) for keys in found if keys != usual[0]]:
            notes.append(f"Only {'.'.join(usual[0])!r} was read, and not {some(others)}.")
        return found[usual[0]]
    if len(found) == 1:
        return next(iter(found.values()))
    merged = {".".join([*keys, name]): t for keys, own in found.items() for name, t in own.items()}
    if len(merged) < sum(map(len, found.values())):
        raise InvalidValueError("two of its tensors would have one name; save one state_dict")
    return merged


def _state_dicts(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(content, Mapping):
        return
    if any("_packed_params" in str(key) for key in content):
        raise InvalidValueError("its weights are quantised; save the model from before that")
    if own := {str(key): value for key, value in content.items() if isinstance(value, Tensor)}:
        yield keys, own
    for key, value in content.items():
        if len(keys) < DEEPEST and not _NOT_A_MODEL.search(str(key)):
            yield from _state_dicts(value, (*keys, str(key)))


def _item(name: str, tensor: Tensor) -> Item:
    if tensor.is_quantized:
        raise InvalidValueError(f"{name!r} is quantised; save the model from before that")
    if tensor.is_meta or tensor.is_nested:
        raise InvalidValueError(f"{name!r} is a {'meta' if tensor.is_meta else 'nested'} tensor")
    shape, tensor = tuple(tensor.shape), tensor.detach()
    if tensor.layout is not torch.strided:
        check_sides(shape, tensor._nnz())
        return Item(shape, tensor.dtype, functools.partial(checked_sparse, tensor))
    check_growth(tensor.nbytes, tensor.untyped_storage().nbytes())  # a stride may be zero
    return Item(shape, tensor.dtype, functools.partial(_copied, tensor))


def _copied(tensor: Tensor) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    storage = tensor.untyped_storage()
    if not storage.resizable():
        machine.release_mapped_pages(storage.data_ptr(), storage.nbytes())
    return copy
