"""A pytest plug-in that sends each `@` on a scipy sparse matrix through `sparsekit.matmul`."""

import numpy as np
from scipy.sparse import spmatrix
from scipy.sparse._base import _spbase

import sparsekit as sk

count, is_inside = 0, False


def rerouted(own, is_reflected):
    def product(self, other):
        global count, is_inside
        if is_inside:  # sparsekit is handing it back
            return own(self, other)
        count, is_inside = count + 1, True
        try:
            y = sk.matmul(other, self) if is_reflected else sk.matmul(self, other)
        finally:
            is_inside = False
        # The one difference: for an np.matrix, sparsekit returns a plain ndarray.
        is_matrix = isinstance(other, np.matrix) and isinstance(self, spmatrix)
        return y.view(np.matrix) if is_matrix else y

    return product


def pytest_configure():
    _spbase.__matmul__ = rerouted(_spbase.__matmul__, is_reflected=False)
    _spbase.__rmatmul__ = rerouted(_spbase.__rmatmul__, is_reflected=True)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"rerouted {count} products")
