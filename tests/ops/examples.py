"""Matrices of small integers, whose products are exact in any order, so one lost term shows."""

import warnings

import numpy as np
import scipy.sparse
import torch

from sparsekit.weights import synthetic


def with_integers(matrix, dtype="float32"):
    matrix = scipy.sparse.csr_array(matrix, dtype=dtype)
    matrix.data[:] = np.random.default_rng(0).choice([-2, -1, 1, 2], matrix.nnz)
    return matrix


def with_row_lengths(lengths, width):
    random = np.random.default_rng(1)
    columns = [np.sort(random.choice(width, length, replace=False)) for length in lengths]
    offsets = np.cumsum([0, *lengths]).astype(np.int32)
    indices = np.concatenate(columns).astype(np.int32)
    shape = len(lengths), width
    return with_integers(scipy.sparse.csr_array((np.ones(len(indices)), indices, offsets), shape))


EXAMPLES = {
    "graph": lambda: with_integers(synthetic.graph(3000, 40_000, 0.8)),
    "band": lambda: with_integers(synthetic.banded(2500, 7)),
    "every length": lambda: with_row_lengths([*range(70), *range(70, -1, -1)], 90),
    "one row has most": lambda: with_row_lengths([2] * 500 + [50_000] + [0, 3] * 300, 60_000),
    "long rows at both ends": lambda: with_row_lengths([30_000, 0, 0, 1100, 30_000], 30_000),
    "one entry": lambda: with_row_lengths([1], 1),
    "no entries": lambda: with_row_lengths([0] * 40, 7),
}


def integers(*shape, dtype="float32"):
    return np.random.default_rng(2).integers(-3, 4, shape).astype(dtype)


def as_torch(matrix, layout=torch.sparse_csr):
    coo = matrix.tocoo()
    indices, values = torch.from_numpy(np.stack(coo.coords)), torch.from_numpy(coo.data)
    with warnings.catch_warnings(action="ignore"):  # that CSR is in beta
        tensor = torch.sparse_coo_tensor(indices, values, coo.shape, check_invariants=True)
        return tensor.coalesce().to_sparse(layout=layout)
