"""The compact checkpoint: safetensors that leave a matrix's zeros out (see docs/formats.md)."""

import contextlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ...errors import InvalidValueError, UnsupportedError
from ...host import disk
from ...weights.formats import INT8, quantized_names
from ...weights.formats.quantized import quantized
from ...weights.matrix import Matrix, dtype_name
from .. import folders, kinds
from ..archive import some
from . import encodings, scaled
from .scaled import Scaling

KEY = "sparsekit"
FIRST_VERSION, LATEST_VERSION = 1, 2  # a file has the lowest version that can hold its tensors
DTYPES = safetensors.torch._TYPES  # by their names in a file
_STORABLE = {*DTYPES.values(), torch.float8_e8m0fnu} - {torch.float4_e2m1fn_x2}
_DIRECTIONS = ("rows", "columns")  # of the tensor, along which a weight's outputs lie
_NOT_COMPACT = (
    "and not what sparsekit.save writes; load it in the usual way and call sparsekit.convert"
)


class Entry(NamedTuple):
    """What the manifest says of one tensor."""

    stored_as: str  # its own name, or that of the tensor that it is tied to
    encoding: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    crc32: int
    sparse: bool  # it was a sparse tensor, and may be too large to make dense
    optional: bool  # a buffer that is no part of the state_dict
    scaled: Scaling | None = None  # for a weight that is stored as codes and scales

    @property
    def scaling_fields(self) -> dict[str, str]:
        """`scaled`, as the manifest has it. A format that is not named is int8."""
        if self.scaled is None:
            return {}
        fields = {"scaled": _DIRECTIONS[self.scaled.is_transposed]}
        return (
            fields if self.scaled.format == INT8.name else fields | {"format": self.scaled.format}
        )

    @property
    def parts(self) -> tuple[str, ...]:
        return encodings.PARTS[self.encoding] + (("scales",) if self.scaled else ())

    def checksum(self, parts: Mapping[str, Tensor]) -> int:
        facts = [self.encoding, dtype_name(self.dtype), *map(str, self.shape)]
        crc32 = zlib.crc32(" ".join([*facts, *self.scaling_fields.values()]).encode())
        for part in self.parts:
            if parts[part].numel():
                content = np.from_dlpack(parts[part].reshape(-1).view(torch.uint8))
                crc32 = zlib.crc32(content.data, crc32)
        return crc32


def check_storable(name: str, dtype: torch.dtype) -> None:
    """Refuse a dtype that safetensors cannot write, or writes and cannot read back."""
    if dtype not in _STORABLE:
        raise InvalidValueError(
            f"{name!r} is {dtype_name(dtype)}, which a safetensors file cannot hold; convert it, "
            "or use torch.save"
        )


class Writer:
    """Takes tensors one at a time, and keeps only their encoded form."""

    def __init__(self) -> None:
        self._manifest: dict[str, dict[str, Any]] = {}
        self._parts: dict[str, Tensor] = {}
        self._storages: set[int] = set()

    def add(
        self,
        name: str,
        tensor: Tensor,
        optional: bool = False,
        scaling: Scaling | None = None,
        codes: Matrix | None = None,
    ) -> None:
        """Take a tensor. With a `scaling` it is stored as its `codes`, or else is rounded first."""
        check_storable(name, tensor.dtype)
        try:
            if scaling is None:
                encoding, parts = encodings.encode(tensor)
            else:
                matrix = quantized(codes or scaling.matrix_of(tensor), scaling.format)
                encoding, parts = scaled.encode(matrix, may_index=tensor.ndim == 2)
        except (InvalidValueError, UnsupportedError) as error:
            raise InvalidValueError(f"cannot store {name!r}: {error}") from None
        is_sparse, shape = tensor.layout is not torch.strided, tuple(tensor.shape)
        entry = Entry(name, encoding, shape, tensor.dtype, 0, is_sparse, optional, scaling)
        fields = entry._asdict() | {
            "dtype": dtype_name(tensor.dtype),
            "crc32": entry.checksum(parts),
        }
        del fields["scaled"]
        self._manifest[name] = fields | entry.scaling_fields
        for part, data in parts.items():
            if data.untyped_storage().data_ptr() in self._storages:
                data = data.clone()  # safetensors refuses tensors that overlap
            self._storages.add(data.untyped_storage().data_ptr())
            self._parts[f"{name}:{part}"] = data

    def tie(self, name: str, to: str, optional: bool = False) -> None:
        self._manifest[name] = self._manifest[to] | {"optional": optional}

    def write(self, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        """Write the file. `metadata` is that of the file that the tensors came from."""
        is_new = any(
            "scaled" in fields or (len(fields["shape"]) > 2 and fields["encoding"] != "dense")
            for fields in self._manifest.values()
        )
        # transformers would take a file of this name for its own, find none of its tensors, and
        # make them up. Under each one's name it now finds an empty tensor, which it refuses.
        has_decoys = folders.is_named_as_stock(path) and not self._manifest.keys() & self._parts
        decoys = {name: torch.empty(0, device="cpu") for name in self._manifest if has_decoys}
        version = LATEST_VERSION if is_new or decoys else FIRST_VERSION
        manifest: dict[str, Any] = {"version": version, "tensors": self._manifest}
        if metadata:
            manifest["metadata"] = dict(metadata)
        text = json.dumps(manifest, separators=(",", ":"))
        write_safetensors(self._parts | decoys, path, {KEY: text})


def write_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    try:
        if "__metadata__" in tensors:
            raise OSError("safetensors keeps the name '__metadata__' for itself")
        with disk.replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial, metadata)
    except (OSError, UnicodeError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidValueError(f"cannot write {path}: {cause}") from None


class Reader:
    """An open compact file. Each tensor is checked as it is read."""

    def __init__(self, file: Any) -> None:
        self._file = file
        if not is_compact(file):
            raise InvalidValueError(f"it holds ordinary tensors, {_NOT_COMPACT}")
        self.entries, self.metadata = _manifest(file.metadata()[KEY])
        self.metadata |= {key: text for key, text in file.metadata().items() if key != KEY}
        expected = {
            f"{entry.stored_as}:{part}" for entry in self.entries.values() for part in entry.parts
        }
        found = set(file.keys()) - (self.entries.keys() - expected)  # less any decoys
        for names, fault in [(expected - found, "lacks"), (found - expected, "has the stray")]:
            if names:
                raise InvalidValueError(f"it is damaged: it {fault} data {some(sorted(names))}")

    def read(self, name: str, file: Any = None) -> Tensor:
        """A new tensor. It is sparse (COO) if it was stored by its indices.

        `file` is another opening of the same file, to read it from.
        """
        entry = self.entries[name]
        with self._parts(name, file or self._file) as parts:
            if entry.scaled:
                codes = scaled.decode(entry.encoding, parts, entry.shape, entry.dtype, entry.scaled)
                return entry.scaled.tensor_of(codes, entry.shape)
            return encodings.decode(entry.encoding, parts, entry.shape, entry.dtype)

    def matrix(self, name: str) -> Matrix | None:
        """A matrix as it is stored, where that is quicker to pack than its tensor; or else None.

        A quantised one always comes, as its codes and scales, and as (out, in).
        """
        entry = self.entries[name]
        is_masked = entry.encoding == "bitmask" and len(entry.shape) == 2 and 0 not in entry.shape
        if not (entry.scaled or is_masked):
            return None
        with self._parts(name, self._file) as parts:
            if entry.scaled:
                return scaled.decode(entry.encoding, parts, entry.shape, entry.dtype, entry.scaled)
            n_out, n_in = entry.shape
            return encodings.decode_matrix(entry.encoding, parts, (n_out, n_in), entry.dtype)

    @contextlib.contextmanager
    def _parts(self, name: str, file: Any) -> Iterator[dict[str, Tensor]]:
        """An entry's parts, checked. A fault that is found in them is put down to damage."""
        entry = self.entries[name]
        parts = {part: read_tensor(file, f"{entry.stored_as}:{part}") for part in entry.parts}
        try:
            if entry.checksum(parts) != entry.crc32:
                raise InvalidValueError("its checksum does not match")
            yield parts
        except InvalidValueError as error:
            raise InvalidValueError(f"the tensor {name!r} is damaged: {error}") from None


@contextlib.contextmanager
def open_compact(path: Path) -> Iterator[Reader]:
    if (kind := kinds.of_file(path)) != kinds.SAFETENSORS:
        raise InvalidValueError(f"it is a {kind} file, {_NOT_COMPACT}")
    with open_safetensors(path) as file:
        yield Reader(file)


def is_compact(file: Any) -> bool:
    return KEY in (file.metadata() or {})


@contextlib.contextmanager
def open_safetensors(path: Path, is_mapped: bool = False) -> Iterator[Any]:
    """Open a file whose tensors are each read into memory of their own, unless it `is_mapped`.

    A mapped file stays resident, and crashes the process if it is cut short.
    """
    try:
        file = safetensors.safe_open(path, framework="pt", backend="mmap" if is_mapped else "pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidValueError(f"it is cut short, or no safetensors file ({error})") from None
    with file:
        yield file


def read_tensor(file: Any, name: str) -> Tensor:
    try:
        return file.get_tensor(name)
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise InvalidValueError(f"{name!r} cannot be read ({error})") from None


def _manifest(manifest: str) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries, and the metadata that came with the tensors."""
    try:
        document = json.loads(manifest)
        version = document["version"]
        if version in (FIRST_VERSION, LATEST_VERSION):
            entries = {name: _entry(**fields) for name, fields in document["tensors"].items()}
            return entries, {key: str(text) for key, text in document.get("metadata", {}).items()}
    except UnsupportedError as error:
        raise InvalidValueError(str(error)) from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InvalidValueError("it is damaged: its list of tensors cannot be read") from None
    raise InvalidValueError(
        f"its format is version {version!r}, and this release reads up to {LATEST_VERSION}; "
        "upgrade sparsekit"
    )


def _entry(
    stored_as: str,
    encoding: str,
    shape: list[int],
    dtype: str,
    crc32: int,
    sparse: bool,
    optional: bool,
    scaled: str | None = None,
    format: str = INT8.name,
) -> Entry:
    kind = vars(torch)[dtype]
    is_shape = all(type(size) is int and size >= 0 for size in shape)
    is_known = isinstance(kind, torch.dtype) and encoding in encodings.PARTS
    scaling = None if scaled is None else Scaling(format, bool(_DIRECTIONS.index(scaled)))
    if format not in quantized_names():
        raise UnsupportedError(f"it has weights in the format {format!r}; upgrade sparsekit")
    if not (is_known and is_shape and math.prod(max(size, 1) for size in shape) < 2**63):
        raise ValueError
    flags = bool(sparse), bool(optional)
    return Entry(str(stored_as), encoding, tuple(shape), kind, crc32, *flags, scaling)
