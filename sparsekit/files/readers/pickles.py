"""The files of `torch.save`, always read with `weights_only=True`."""

import functools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidValueError
from ...host import pages
from ..archive import Archive, Item, check_growth, check_room, check_sides, checked_sparse, some
from . import placeholders
from .arrays import check_zip, parsing

DEEPEST = 4  # dicts within dicts
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_NOT_A_MODEL = re.compile(
    r"(\w*_)?(scheduler|scaler|rng|callbacks|loops)(_states?\w*)?", re.IGNORECASE
)


def read_pickle(path: Path) -> Archive:
    with parsing("torch.save"):
        is_zip = zipfile.is_zipfile(path)
        records = _checked_records(path) if is_zip else None
    loaded, archive = placeholders.load(path, is_zip, records is not None), Archive()
    content = loaded.content
    weights = {path.stem: content} if isinstance(content, Tensor) else _weights(loaded, archive)
    left_out = {name: odd for name, tensor in weights.items() if (odd := _oddity(name, tensor))}
    weights = {name: tensor for name, tensor in weights.items() if name not in left_out}
    first_names: dict[Any, str] = {}
    for name, tensor in weights.items():
        archive.items[name] = _item(tensor)
        if tensor.layout is torch.strided and tensor.numel():
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if first_names.setdefault(place, name) != name:
                archive.ties[name] = first_names[place]
    if records is not None:  # mapped, a record that is too short would run on into the next
        storages = [t.untyped_storage() for t in weights.values() if t.layout is torch.strided]
        sizes = {each.data_ptr(): each.nbytes() for each in storages if each.nbytes()}
        if Counter(sizes.values()) - records:
            raise InvalidValueError("it is damaged: a tensor's data is of the wrong length")
    archive.leave_out(left_out)
    archive.kind = "matrix" if isinstance(content, Tensor) else archive.kind
    return archive


def _checked_records(path: Path) -> Counter[int] | None:
    """The sizes of the file's records, if it can be mapped."""
    with zipfile.ZipFile(path) as file:
        check_zip(file)
        members = file.infolist()
        if any(each.filename.endswith("/constants.pkl") for each in members):
            raise InvalidValueError("it is a TorchScript program; save its state_dict()")
        if any(each.CRC for each in members) and (damaged := file.testzip()):  # torch never checks
            raise InvalidValueError(f"it is damaged: the checksum of {damaged!r} does not match")
    # Mapped, a compressed member would be taken for the tensor's bytes.
    can_map = all(each.compress_type == zipfile.ZIP_STORED for each in members)
    return Counter(each.file_size for each in members) if can_map else None


def _weights(loaded: placeholders.Loaded, archive: Archive) -> dict[str, Tensor]:
    """A state_dict, or the one in a training script's wrapper. Several keep their keys in front."""
    content, unread = loaded.content, loaded.layers or loaded.passed_over
    found = dict(_state_dicts(content, (), set()))
    has_weights = any(t.ndim > 1 for own in found.values() for t in own.values())
    if not any(t.numel() != 1 for own in found.values() for t in own.values()):
        found = {}  # a loss or a step count is no model
    if unread and not (has_weights if loaded.layers else found):
        raise InvalidValueError(placeholders.remedy(unread[0]))
    if loaded.layers:
        archive.skipped.append(
            f"It also holds whole pickled layers ({some(loaded.layers)}), which are not read."
        )
    if len(found) > 1:
        found = {k: v for k, v in found.items() if any(t.ndim > 1 for t in v.values())} or found
    if not found:
        raise InvalidValueError(f"it holds a {type(content).__name__} with no state_dict in it")
    usual = [keys for keys in found if keys and keys[-1] in _USUAL_KEYS]
    if len(usual) == 1 and () not in found:
        if others := [".".join(keys) for keys in found if keys != usual[0]]:
            archive.skipped.append(f"Only {'.'.join(usual[0])!r} is read, and not {some(others)}.")
        return found[usual[0]]
    if len(found) == 1:
        return next(iter(found.values()))
    merged = {".".join([*keys, name]): t for keys, own in found.items() for name, t in own.items()}
    if len(merged) < sum(map(len, found.values())):
        raise InvalidValueError("two of its tensors would have one name; save one state_dict")
    return merged


def _state_dicts(content: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[Any, Any]]:
    if isinstance(content, list | tuple):
        members = {str(i): each for i, each in enumerate(content) if isinstance(each, Mapping)}
    elif isinstance(content, Mapping) and "param_groups" not in content:  # as an optimiser has
        members = {str(key): value for key, value in content.items()}
    else:
        return
    if any("_packed_params" in key for key in members):
        raise InvalidValueError("its weights are quantised; save the model from before that")
    if own := {key: value for key, value in members.items() if isinstance(value, Tensor)}:
        yield keys, own
    for key, value in members.items():
        if len(keys) < DEEPEST and id(value) not in seen and not _NOT_A_MODEL.fullmatch(key):
            seen.add(id(value))
            yield from _state_dicts(value, (*keys, key), seen)


def _oddity(name: str, tensor: Tensor) -> str | None:
    """Why a tensor cannot be read."""
    if tensor.is_quantized and name.endswith("weight"):
        raise InvalidValueError(f"{name!r} is quantised; save the model from before that")
    kinds = {"quantised": tensor.is_quantized, "meta": tensor.is_meta, "nested": tensor.is_nested}
    return next((kind for kind, is_so in kinds.items() if is_so), None)


def _item(tensor: Tensor) -> Item:
    shape, tensor = tuple(tensor.shape), tensor.detach()
    if tensor.layout is not torch.strided:
        check_sides(shape, tensor._nnz())
        if len(shape) != 2:  # only a matrix is kept sparse by those who read it
            check_room(tensor.numel() * tensor.element_size())
        return Item(shape, tensor.dtype, functools.partial(checked_sparse, tensor))
    check_growth(tensor.nbytes, tensor.untyped_storage().nbytes())  # a stride may be zero
    return Item(shape, tensor.dtype, functools.partial(_copied, tensor))


def _copied(tensor: Tensor) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    storage = tensor.untyped_storage()
    if not storage.resizable():
        pages.release_mapped_pages(storage.data_ptr(), storage.nbytes())
    return copy
