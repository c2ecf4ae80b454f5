"""Read one weight from a file."""

from pathlib import Path

import safetensors
import torch

from ..errors import InvalidValueError
from ..matrix import FLOATS, Weight
from ..synthetic import nonzero_values
from .smtx import read_smtx


def read_matrix(path: Path, tensor: str | None = None) -> tuple[str, Weight]:
    """A name and a weight. A file of patterns is filled with random values.

    From several tensors, it takes the one named, or else the matrix with the most zeros.
    """
    try:
        if not path.is_file():
            raise InvalidValueError("it is a folder" if path.is_dir() else "there is no such file")
        if path.suffix.lower() == ".safetensors":
            return _from_safetensors(path, tensor)
        if path.suffix.lower() != ".smtx":
            raise InvalidValueError("only .smtx and .safetensors files can be read")
        if tensor is not None:
            raise InvalidValueError("it holds one matrix, which has no name; leave out --tensor")
        pattern = read_smtx(path)
        pattern.data = nonzero_values((pattern.nnz,))
        return path.name, pattern
    except (InvalidValueError, OSError, safetensors.SafetensorError) as error:
        raise InvalidValueError(f"cannot read {path}: {error}") from None


def _from_safetensors(path: Path, wanted: str | None) -> tuple[str, torch.Tensor]:
    with safetensors.safe_open(path, framework="pt") as file:
        names = list(file.keys())
        matrices = [name for name in names if len(file.get_slice(name).get_shape()) == 2]
        if wanted is not None and wanted not in matrices:
            some = ", ".join(map(repr, matrices[:8])) + (", ..." if len(matrices) > 8 else "")
            raise InvalidValueError(f"it has no matrix {wanted!r}; it has {some or 'none at all'}")
        ranks = {}
        for name in matrices if wanted is None else [wanted]:
            weight = file.get_tensor(name)
            if weight.dtype in FLOATS:
                ranks[name] = weight.numel() - int(weight.count_nonzero()), weight.numel()
        if not ranks:
            what = "it has no" if wanted is None else f"{wanted!r} is not a"
            raise InvalidValueError(f"{what} matrix of float32, bfloat16, float16 or float64")
        name = max(ranks, key=ranks.__getitem__)
        return name, file.get_tensor(name)
