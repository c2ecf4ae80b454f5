"""What every reader gives: a file's tensors by name, each read only when it is asked for."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidValueError, SparsekitError, naming_lack_of_memory
from ..host import machine
from ..host.quiet import quietly
from ..weights.matrix import Matrix, SparseMatrix, as_matrix
from ..weights.sparse_input import compressed_arrays
from .compact.scaled import Scaling

LARGEST_SIDE = 2**31 - 1
# A row costs memory even when it is empty. Beyond FREE_SIDE, the entries must vouch for a side.
FREE_SIDE, SIDE_FOR_EACH_ENTRY = 1 << 24, 64
FREE_BYTES, MOST_GROWTH = 256 << 20, 200  # likewise, for a file's size once it is decompressed


class Item(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # a new tensor each time, dense or COO
    scaled: Scaling | None = None  # if a compact file holds it as codes and scales
    map: Callable[[], Tensor] | None = None  # the file's own memory, where it lies there as it is
    matrix: Callable[[], Matrix | None] | None = None  # a compact file's `Reader.matrix`
    entries: Callable[[], Tensor] | None = None  # `read`, but COO where the file has only indices
    parts: tuple["Item", ...] = ()  # of fused experts, where the file has each by itself
    crc32: int | None = None  # in a compact file, by which `load` tells equal tensors

    @classmethod
    def of(cls, tensor: Tensor) -> "Item":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.clone)

    def smallest(self) -> Tensor:
        """The tensor, sparse if it is stored by its indices, whatever its layout was."""
        return (self.entries or self.read)()

    @property
    def nbytes(self) -> int:
        """The bytes that the tensor takes when it is dense."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Archive:
    items: dict[str, Item] = field(default_factory=dict)
    buffers: dict[str, Item] = field(default_factory=dict)  # those outside the state_dict
    metadata: dict[str, str] = field(default_factory=dict)  # a safetensors file's own
    ties: dict[str, str] = field(default_factory=dict)  # to an earlier name for the same tensor
    notes: list[str] = field(default_factory=list)  # what a reader of a report should know
    skipped: list[str] = field(default_factory=list)  # likewise, of weights that are not read
    config: dict[str, Any] = field(default_factory=dict)  # a Hugging Face model's
    folder: Path | None = None  # where the config is
    kind: str = "checkpoint"  # or "compact", "masks", "matrix", or "pattern": one with no values

    @classmethod
    def of_one(cls, name: str, tensor: Tensor, kind: str = "matrix") -> "Archive":
        return cls({name: Item.of(tensor)}, kind=kind)

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """Note the tensors that are not read, and why; or refuse the file if it has no others."""
        by_reason = defaultdict(list)
        for name, reason in reasons.items():
            by_reason[reason].append(name)
        notes = [f"{some(names)} ({reason})" for reason, names in by_reason.items()]
        if notes and not self.items:
            raise InvalidValueError(f"it has nothing to read but {'; '.join(notes)}")
        self.skipped += [f"Left out: {note}." for note in notes]


class FileError(InvalidValueError):
    """An error whose message already names the file."""


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    try:
        with naming_lack_of_memory():
            yield
    except FileError:
        raise
    except (SparsekitError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read {path}: {cause}") from None


def check_sides(shape: tuple[int, ...], entries: int) -> None:
    """Refuse a matrix whose shape is out of all proportion to the `entries` that the file holds."""
    limit = min(LARGEST_SIDE, max(FREE_SIDE, SIDE_FOR_EACH_ENTRY * entries))
    if len(shape) == 2 and not 0 <= min(shape) <= max(shape) <= limit:
        raise InvalidValueError(
            f"it declares a {shape[0]:,} x {shape[1]:,} matrix, and with {entries:,} entries a "
            f"side may be at most {limit:,}"
        )


def most_bytes(stored: int) -> int:
    """The most that so many bytes of a file may grow to."""
    return max(FREE_BYTES, MOST_GROWTH * stored)


def check_growth(size: int, stored: int) -> None:
    if size > most_bytes(stored):
        raise InvalidValueError(
            f"{stored:,} bytes of it would grow past the limit of {most_bytes(stored):,}; if you "
            "trust it, store it uncompressed"
        )


def check_room(size: int) -> None:
    if size > (machine.memory_bytes() or size):
        raise InvalidValueError(f"made dense it takes {size:,} bytes, more than this machine has")


def checked_sparse(weight: Any) -> Tensor:
    """A scipy or torch sparse array, whose indices are not trusted, as a coalesced COO tensor."""
    if torch.is_tensor(weight) and (weight.ndim != 2 or weight.dense_dim() or weight.is_complex()):
        return _checked_by_torch(weight)
    matrix = as_matrix(weight)
    assert isinstance(matrix, SparseMatrix)
    indices = torch.stack([torch.from_numpy(matrix.rows), torch.from_numpy(matrix.columns).long()])
    return torch.sparse_coo_tensor(
        indices,
        matrix.values,
        matrix.shape,
        device="cpu",
        check_invariants=False,
        is_coalesced=True,
    )


def _checked_by_torch(tensor: Any) -> Tensor:
    settings: dict[str, Any] = {"size": tensor.shape, "device": "cpu", "check_invariants": True}
    try:
        if tensor.is_sparse:
            made = torch.sparse_coo_tensor(tensor._indices(), tensor._values(), **settings)
            return made.coalesce()
        _, arrays = compressed_arrays(tensor)
        with quietly():  # that these layouts are in beta
            made = torch.sparse_compressed_tensor(*arrays, layout=tensor.layout, **settings)
        return made.to_sparse_coo().coalesce()
    except RuntimeError as error:
        raise InvalidValueError(f"a sparse tensor is damaged ({first_line(error)})") from None


def some(names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
