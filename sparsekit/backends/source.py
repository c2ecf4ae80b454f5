"""A weight on its way into one or more layouts."""

import functools

import numpy as np
import torch

from ..kernels.csr.layout import Csr, compress
from ..kernels.jit.runtime import Runtime
from ..kernels.jit.target import host_target
from ..kernels.jit.threads import Threads
from ..weights.matrix import DenseMatrix, Matrix, SparseMatrix, raw_bits

WIDEST = 2**31 - 1  # `Csr` holds columns as int32


@functools.cache
def runtime() -> Runtime:
    """Kernels run on torch's own threads, as many as it is set to use."""
    return Runtime(host_target(), Threads(torch._C.__file__), torch.get_num_threads)


class Source:
    def __init__(self, matrix: Matrix, may_time: bool = True) -> None:
        """Packing may time a library's algorithms, but never inside a forward call."""
        self.matrix, self.may_time = matrix, may_time

    @functools.cached_property
    def csr(self) -> Csr:
        matrix = self.matrix
        if isinstance(matrix, DenseMatrix):
            return compress(raw_bits(matrix.tensor.cpu()), matrix.row_counts, runtime())
        assert isinstance(matrix, SparseMatrix)
        columns = matrix.columns.astype(np.int32, copy=False)
        return Csr(*matrix.shape, matrix.offsets, columns, raw_bits(matrix.values.contiguous()))
