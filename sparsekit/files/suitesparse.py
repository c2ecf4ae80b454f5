"""The SuiteSparse Matrix Collection's other two formats, MATLAB and Rutherford-Boeing, by scipy."""

import io
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch

from ..errors import InvalidValueError
from ..weights.matrix import as_tensor
from .archive import Archive, Item, check_sides, checked_sparse, first_line
from .arrays import parsing

_LOAD = """
import pickle, sys, scipy.io
pickle.dump(scipy.io.loadmat(sys.stdin.buffer, spmatrix=False), sys.stdout.buffer)
"""


def read_matlab(path: Path) -> Archive:
    """The matrix `Problem.A`, if there is one; or else every matrix among the variables."""
    variables = _load_apart(path)
    with parsing("MATLAB"):
        problem = variables.get("Problem")
        if isinstance(problem, np.ndarray) and "A" in (problem.dtype.names or ()):
            return Archive.of_one(path.stem, _tensor(problem["A"].item()))
        numbers = {
            name: value
            for name, value in variables.items()
            if not name.startswith("__") and getattr(value, "dtype", np.dtype("O")).kind in "biufc"
        }
        if len(numbers) == 1:
            return Archive.of_one(path.stem, _tensor(*numbers.values()))
        if not numbers:
            raise InvalidValueError("none of its variables is a matrix of numbers")
        return Archive({name: Item.of(_tensor(value)) for name, value in numbers.items()})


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
        return Archive.of_one(name, _tensor(matrix))
