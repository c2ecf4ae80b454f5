"""safetensors files, plain or compact."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import InvalidValueError
from ..archive import Archive, Item, check_room, check_sides
from ..compact.file import DTYPES, Reader, is_compact, open_safetensors, read_tensor


def read_safetensors(path: Path, stack: contextlib.ExitStack) -> Archive:
    file = stack.enter_context(open_safetensors(path))
    mapping = functools.cache(lambda: stack.enter_context(open_safetensors(path, is_mapped=True)))
    if is_compact(file):
        return _compact(Reader(file), mapping)
    stored = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
    odd = {name: dtype for name, dtype in stored.items() if DTYPES.get(dtype) is None}
    if name := next((name for name in odd if name.endswith("weight")), None):
        raise InvalidValueError(f"{name!r} is quantised to {odd[name]}")
    items = {name: _item(file, mapping, name) for name in stored if name not in odd}
    archive = Archive(items, metadata=file.metadata() or {})
    archive.leave_out(odd)
    return archive


def _item(file: Any, mapping: Callable[[], Any], name: str) -> Item:
    part = file.get_slice(name)
    dtype: Any = DTYPES[part.get_dtype()]
    read = functools.partial(read_tensor, file, name)
    return Item(tuple(part.get_shape()), dtype, read, map=lambda: read_tensor(mapping(), name))


def _compact(reader: Reader, mapping: Callable[[], Any]) -> Archive:
    archive = Archive(kind="compact", metadata=reader.metadata)
    first_names: dict[str, str] = {}

    def mapped(name: str) -> Tensor:
        return reader.read(name, mapping())

    for name, entry in sorted(reader.entries.items(), key=lambda pair: pair[1].optional):
        read = functools.partial(_as_saved, reader, name)
        matrix = (
            None if entry.sparse and not entry.scaled else functools.partial(reader.matrix, name)
        )
        item = Item(entry.shape, entry.dtype, read, entry.scaled, matrix=matrix)
        if entry.encoding == "csr" and not entry.sparse:
            item = item._replace(entries=functools.partial(reader.read, name))
        if entry.encoding == "dense" and not (entry.scaled or entry.sparse):
            item = item._replace(map=functools.partial(mapped, name))
        (archive.buffers if entry.optional else archive.items)[name] = item
        if (first := first_names.setdefault(entry.stored_as, name)) != name:
            archive.ties[name] = first
    return archive


def _as_saved(reader: Reader, name: str) -> Tensor:
    tensor = reader.read(name)
    if reader.entries[name].sparse:
        tensor = tensor.to_sparse()
        check_sides(tuple(tensor.shape), tensor._nnz())
        return tensor
    check_room(tensor.numel() * tensor.element_size())
    return tensor.to_dense()
