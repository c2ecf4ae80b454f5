"""NumPy's .npy and .npz files, and scipy's sparse .npz."""

import contextlib
import functools
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ...errors import InvalidTypeError, InvalidValueError, SparsekitError
from ...host.quiet import quietly
from ...weights.matrix import as_tensor
from ..archive import Archive, Item, check_growth, check_sides, checked_sparse, first_line

_FAULTS = (
    ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, SyntaxError, TypeError,
    ValueError, tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
_CANNOT_MAP_SO_MUCH = 8  # ERROR_NOT_ENOUGH_MEMORY, which Windows also says of a file that is short


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into one error."""
    try:
        with quietly():  # of old headers
            yield
    except SparsekitError:
        raise
    except _FAULTS as error:
        cause = first_line(error)
        raise InvalidValueError(f"it is not a whole {kind} file of numbers ({cause})") from None


def read_npy(path: Path) -> Archive:
    with parsing(".npy"):  # mapped first, which checks its size against the file's
        try:
            array = np.array(np.lib.format.open_memmap(path, "r"))
        except OSError as error:
            if getattr(error, "winerror", None) == _CANNOT_MAP_SO_MUCH:
                raise ValueError("it is shorter than its header says") from None
            raise
    return Archive.of_one(path.stem, as_tensor(array))


def read_npz(path: Path, stack: contextlib.ExitStack) -> Archive:
    with parsing(".npz"):
        file = stack.enter_context(
            np.lib.npyio.NpzFile(stack.enter_context(path.open("rb")), allow_pickle=False)
        )
        check_zip(file.zip)
        if {"format", "shape", "data"} <= set(file.files):
            check_sides(tuple(map(int, file["shape"])), file["data"].size)
            matrix = checked_sparse(scipy.sparse.load_npz(path))
            return Archive.of_one(
                path.stem, matrix if matrix.is_floating_point() else matrix.double()
            )
        archive, left_out = Archive(), {}
        for name in file.files:  # each is read twice, so that only one is in memory at a time
            read = functools.partial(_member, file, name)
            try:
                tensor = read()
            except InvalidTypeError:
                left_out[name] = "not numbers"
            else:
                archive.items[name] = Item(tuple(tensor.shape), tensor.dtype, read)
    archive.leave_out(left_out)
    return archive


def _member(file: Any, name: str) -> torch.Tensor:
    with parsing(".npz"):
        try:
            return as_tensor(np.asarray(file[name]))
        except ValueError as error:
            if "allow_pickle" in str(error):
                raise InvalidTypeError(f"{name!r} is an array of objects") from None
            raise


def check_zip(file: Any) -> None:
    members = file.infolist()
    stored = min(sum(each.compress_size for each in members), Path(file.filename).stat().st_size)
    check_growth(sum(each.file_size for each in members), stored)
