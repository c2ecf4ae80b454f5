"""Choose one weight from a file, for a benchmark."""

import math
from pathlib import Path

import torch

from ..errors import InvalidValueError
from ..weights.matrix import FLOATS, as_matrix
from ..weights.synthetic import nonzero_values
from .archive import blaming, some
from .conventions import as_patterns
from .reading import opened
from .roles import sort_out


def read_matrix(path: str | Path, wanted: str | None = None) -> tuple[str, torch.Tensor]:
    """The matrix that is named, or else the linear layer's with the most zeros.

    A pattern is filled with random values, and a lone matrix of integers becomes float32.
    """
    with opened(path) as stored, blaming(path):
        archive = as_patterns(stored)
        items = archive.items
        matrices = [name for name in items if len(items[name].shape) == 2]
        if wanted is not None and wanted not in matrices:
            raise InvalidValueError(
                f"it has no matrix {wanted!r}; it has {some(matrices, 8) or 'none at all'}"
            )
        linears = {each.key: each for each in sort_out(archive)[0] if not each.stride}
        names = [
            name
            for name in ([wanted] if wanted else list(linears) or matrices)
            if items[name].dtype in FLOATS or len(items) == 1
        ]
        if not names:
            what = "it has no" if wanted is None else f"{wanted!r} is not a"
            raise InvalidValueError(f"{what} matrix of float32, bfloat16, float16 or float64")

        def rank(name: str) -> tuple[int, int]:
            size = math.prod(items[name].shape)
            return size - int(as_matrix(items[name].smallest()).row_counts.sum()), size

        name = names[0] if len(names) == 1 else max(names, key=rank)
        weight = items[name].read()
        weight = weight.t() if name in linears and linears[name].transposed else weight
    if archive.kind in ("pattern", "masks"):
        kept = weight.values() if weight.is_sparse else weight
        kept *= torch.from_numpy(nonzero_values(tuple(kept.shape)))
    return name, weight if weight.dtype in FLOATS else weight.float()
