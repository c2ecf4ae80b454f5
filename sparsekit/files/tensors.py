"""safetensors files, plain or compact."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ..errors import InvalidValueError
from .archive import Archive, Item, check_room, check_sides
from .compact import Reader, is_compact, open_safetensors, read_tensor


def read_safetensors(path: Path, stack: contextlib.ExitStack) -> Archive:
    file = stack.enter_context(open_safetensors(path))
    if is_compact(file):
        return _compact(Reader(file))
    return Archive({name: _item(file, name) for name in file.offset_keys()})


def _item(file: Any, name: str) -> Item:
    part = file.get_slice(name)
    dtype = safetensors.torch._TYPES.get(part.get_dtype())
    if dtype is None:
        raise InvalidValueError(f"{name!r} is quantised to {part.get_dtype()}")
    return Item(tuple(part.get_shape()), dtype, functools.partial(read_tensor, file, name))


def _compact(reader: Reader) -> Archive:
    archive = Archive(kind="compact")
    for name, entry in reader.entries.items():
        if not entry.optional:
            item = Item(entry.shape, entry.dtype, functools.partial(_as_saved, reader, name))
            archive.items[name] = item
            if entry.stored_as != name and entry.stored_as in archive.items:
                archive.ties[name] = entry.stored_as
    return archive


def _as_saved(reader: Reader, name: str) -> Tensor:
    tensor = reader.read(name)
    if reader.entries[name].sparse:
        tensor = tensor.to_sparse()
        check_sides(tuple(tensor.shape), tensor._nnz())
        return tensor
    check_room(tensor.numel() * tensor.element_size())
    return tensor.to_dense()
