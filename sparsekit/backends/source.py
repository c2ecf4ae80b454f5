"""A weight on its way into one or more layouts."""

import functools
import warnings

import numpy as np
import torch

from ..errors import KernelError, SparsekitWarning
from ..host import torch_private
from ..host.concurrency import cached_property
from ..kernels.cpu.csr.from_mask import from_mask
from ..kernels.cpu.csr.layout import Csr, compress
from ..kernels.cpu.jit.runtime import Runtime
from ..kernels.cpu.jit.target import host_target
from ..kernels.cpu.jit.threads import Threads
from ..weights.formats.quantized import QuantizedMatrix
from ..weights.matrix import DenseMatrix, MaskedMatrix, Matrix, SparseMatrix, raw_bits

WIDEST = 2**31 - 1  # `Csr` holds columns as int32


@functools.cache
def runtime() -> Runtime:
    """The kernels' runtime: this CPU, and as many of torch's threads as it is set to use."""
    return Runtime(host_target(), Threads(torch_private.library_path()), torch.get_num_threads)


def warn_of_failure(error: KernelError) -> None:
    """Warn of a fall back to torch. The text is the same for every layer, so it is shown once."""
    warnings.warn(
        f"{error}, so what needed it runs in torch. Check that {error.compiler} works here, and "
        "report this with the output of `sparsekit info`.",
        SparsekitWarning,
        stacklevel=1,
    )


class Source:
    """A weight to pack. If `may_time` is false, as in a forward call, packing may time nothing."""

    def __init__(self, matrix: Matrix, may_time: bool = True) -> None:
        self.matrix, self.may_time = matrix, may_time

    @property
    def quantized(self) -> QuantizedMatrix:
        """The matrix, for a layout that takes only codes."""
        assert isinstance(self.matrix, QuantizedMatrix)
        return self.matrix

    @cached_property
    def csr(self) -> Csr:
        """The non-zeros: for a quantised weight, its codes."""
        matrix = self.matrix.codes if isinstance(self.matrix, QuantizedMatrix) else self.matrix
        if isinstance(matrix, MaskedMatrix):
            values = raw_bits(matrix.values)
            return from_mask(matrix.mask, matrix.offsets, values, matrix.shape[1], runtime())
        if isinstance(matrix, DenseMatrix):
            return compress(raw_bits(matrix.tensor.cpu()), matrix.row_counts, runtime())
        assert isinstance(matrix, SparseMatrix)
        columns = matrix.columns.astype(np.int32, copy=False)
        return Csr(*matrix.shape, matrix.offsets, columns, raw_bits(matrix.values.contiguous()))
