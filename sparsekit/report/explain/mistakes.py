"""The usual reasons why a model that was pruned is no sparser than it was."""

import math
from collections import defaultdict

import numpy as np

from ...files.archive import Archive, some
from ...weights.matrix import DenseMatrix, MaskedMatrix, Matrix
from ...weights.structure import Structure

SAMPLE = 1 << 14  # weights that are looked at for tiny values
TINY = 1e-3  # of the mean size: fewer than 0.1% of trained weights are below this
MANY = 0.05  # of the weights
FEW_GROUPS = 0.02  # random pruning crowds 31% of the groups of four at 50% zeros, and 5% at 75%

_ADVICE = {
    "mask": "A mask was saved but not applied in {}: multiply each weight by its mask.",
    "tiny": "Many values are tiny but not zero in {}. Only exact zeros count: set them to zero.",
    "2:4": (
        "The weight is almost 2:4 in {}, but a few groups of four have more than two non-zeros, "
        "which rules the 2:4 kernels out. Prune those groups."
    ),
}


class Mistakes:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._found: dict[str, list[str]] = defaultdict(list)

    def look_at(self, name: str, matrix: Matrix, structure: Structure) -> None:
        """Note the mistakes of the weight that has this name in the file."""
        if isinstance(matrix, DenseMatrix) and structure.nnz:
            faults = {
                "mask": self._ignores_its_mask(name),
                "tiny": _has_tiny_values(matrix),
                "2:4": _is_almost_2_4(matrix, structure),
            }
            for fault in filter(faults.get, faults):
                self._found[fault].append(name)

    def notes(self) -> list[str]:
        return [_ADVICE[fault].format(some(names, 2)) for fault, names in self._found.items()]

    def _ignores_its_mask(self, name: str) -> bool:
        weight = self._archive.items[name]
        for key in (f"{name}_mask", f"{name}.mask", f"{name.removesuffix('weight')}mask"):
            mask = self._archive.items.get(key)
            if mask and mask.shape == weight.shape:
                pruned = mask.read().to_dense().logical_not()
                return bool(pruned.logical_and_(weight.read().to_dense()).any())
        return False


def _has_tiny_values(matrix: DenseMatrix) -> bool:
    values = matrix.values if isinstance(matrix, MaskedMatrix) else matrix.tensor
    values = values.t() if values.t().is_contiguous() else values  # so that it is not copied
    sizes = values.reshape(-1)[:: values.numel() // SAMPLE | 1].double().abs()
    share = float(((sizes > 0) & (sizes < TINY * sizes.mean())).double().mean())
    return share * values.numel() > MANY * math.prod(matrix.shape)


def _is_almost_2_4(matrix: DenseMatrix, structure: Structure) -> bool:
    if structure.is_2_4 or matrix.shape[1] % 4 or not 0.4 < structure.sparsity < 0.7:
        return False
    crowded = sum(np.count_nonzero(np.bitwise_count(matrix.mask & half) > 2) for half in (15, 240))
    return bool(crowded < FEW_GROUPS * math.prod(matrix.shape) / 4)
