"""The SuiteSparse Matrix Collection's other two formats, MATLAB and Rutherford-Boeing, by scipy."""

import io
import math
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from scipy.io.matlab import MatlabFunction, MatlabOpaque

from ...errors import InvalidValueError
from ...weights.matrix import as_tensor
from ..archive import Archive, Item, check_sides, checked_sparse, first_line
from .arrays import parsing

_LOAD = """
import pickle, sys, scipy.io
pickle.dump(scipy.io.loadmat(sys.stdin.buffer, spmatrix=False), sys.stdout.buffer)
"""


def read_matlab(path: Path) -> Archive:
    """The matrix `Problem.A`, if there is one; or else every matrix, in structs and cells too."""
    variables = _load_apart(path)
    with parsing("MATLAB"):
        named = [(name, value) for name, value in variables.items() if not name.startswith("__")]
        found = dict(each for variable in named for each in _members(*variable))
        matrices = {name: value for name, value in found.items() if _is_matrix(value)}
        if "Problem.A" in matrices:
            return Archive.of_one(path.stem, _tensor(found["Problem.A"]))
        objects = [name for name, value in found.items() if isinstance(value, MatlabOpaque)]
        advice = "MATLAB objects, such as a graph or a table; save their matrices as variables"
        if not matrices:
            cause = f", and it has {advice}" if objects else ""
            raise InvalidValueError(f"none of its variables is a matrix of numbers{cause}")
        if len(matrices) == 1:
            archive = Archive.of_one(path.stem, _tensor(*matrices.values()))
        else:
            archive = Archive({name: Item.of(_tensor(value)) for name, value in matrices.items()})
        archive.skipped += [f"Left out: its {advice}."] if objects else []
        return archive


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A variable, or all that is inside it, named as `G.A` for a field and `runs.0` for a cell."""
    is_container = isinstance(value, np.ndarray) and value.dtype.kind in "OV"
    if not is_container or isinstance(value, MatlabOpaque | MatlabFunction):
        yield name, value
        return
    for i, element in enumerate(value.flatten(order="F")):
        own = name if value.size == 1 else f"{name}.{i}"
        if value.dtype.names is None:
            yield from _members(own, element)
        for field in value.dtype.names or ():
            yield from _members(f"{own}.{field}", element[field])


def _is_matrix(value: Any) -> bool:
    """MATLAB stores a lone number as a matrix too."""
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return (is_numbers or scipy.sparse.issparse(value)) and math.prod(value.shape) > 1


def _load_apart(path: Path) -> dict[str, Any]:
    """scipy's `loadmat`, in a process of its own, since a damaged file can crash it."""
    with path.open("rb") as file:
        child = subprocess.run([sys.executable, "-Pc", _LOAD], stdin=file, capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        if "MemoryError" in cause:
            raise MemoryError
        raise InvalidValueError(f"it is not a whole MATLAB file ({cause or 'scipy crashed on it'})")
    return pickle.loads(child.stdout)


def _tensor(matrix: Any) -> torch.Tensor:
    if not scipy.sparse.issparse(matrix):
        return as_tensor(np.ascontiguousarray(matrix))
    check_sides(matrix.shape, matrix.nnz)
    tensor = checked_sparse(matrix)
    return tensor if tensor.is_floating_point() else tensor.double()


def read_boeing(text: str, name: str) -> Archive:
    with parsing("Rutherford-Boeing"):
        try:
            matrix = scipy.io.hb_read(io.StringIO(text), spmatrix=False)
        except (NotImplementedError, ValueError) as error:
            raise InvalidValueError(
                f"scipy cannot read it ({first_line(error)}). Of Rutherford-Boeing files it reads "
                "only whole, real, unsymmetric ones; take the Matrix Market download"
            ) from None
        if matrix.nnz and _is_cut(text):
            raise InvalidValueError("its last value is narrower than the others; it is cut short")
        return Archive.of_one(name, _tensor(matrix))


def _is_cut(text: str) -> bool:
    """Whether the file stops inside its last value. Values have one width, and are set right."""
    if text[-1].isspace():
        return False
    lines = text.split("\n")
    value_lines = lines[-int(lines[1].split()[3]) :]
    first, last = (re.findall(r" *\S+", value_lines[i]) for i in (0, -1))
    if len(value_lines) == len(first) == 1:  # scipy writes values one narrower than it declares
        return len(last[-1]) < int(re.findall(r"[a-zA-Z]([0-9]+)", lines[3])[2]) - 1
    return len(last[-1]) < len(first[0])
