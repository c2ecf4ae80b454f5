"""Keep an Inf or NaN in a dense operand from the rows of a sparse matrix that do not refer to it.

Every layout but CSR multiplies some zeros, and zero times either is NaN. So its operand is searched
first, and one that is not finite is multiplied in CSR.
"""

import math
from collections.abc import Callable

from torch import Tensor

from ...backends.contract import LINEAR, Operation, Problem, Run, Stored
from ...backends.source import Source, runtime, warn_of_failure
from ...backends.torch_csr import TorchCsr
from ...errors import KernelError
from ...host.modes import unwatched
from ...kernels.cpu.dense import finite
from ...weights.matrix import as_matrix, dtype_name
from .entries import Entries
from .linear import linear
from .pattern import Pattern


class InCsr:
    """A packed matrix's entries, which are unpacked when they are first needed, and kept."""

    def __init__(self, stored: Stored, problem: Problem) -> None:
        self._stored, self._problem = stored, problem
        self._entries: Entries | None = None

    @property
    def nbytes(self) -> int:
        held = self._entries
        return held.pattern.nbytes + held.values.nbytes if held else 0

    def guarding(self, run: Run, operation: Operation, leading: tuple[int, ...]) -> Run:
        """`run`, for operands that are finite."""
        are_finite = _test_for(self._problem, math.prod(leading) * self._problem.structure.shape[1])
        in_csr = self._linear if operation is LINEAR else self._matmul
        return lambda x, bias: run(x, bias) if are_finite(x) else in_csr(x, bias)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, self._unpacked(), bias)

    def _matmul(self, b: Tensor, _: Tensor | None) -> Tensor:
        return self._unpacked().times(b.view(len(b), -1)).view(-1, *b.shape[1:])

    def _unpacked(self) -> Entries:
        if self._entries is None:
            with unwatched():
                source = Source(as_matrix(self._stored.to_sparse()))
                offsets, columns, values = TorchCsr.layout.pack(source, self._problem, ()).arrays
            pattern = Pattern(offsets, columns, self._problem.structure.shape, is_private=True)
            self._entries = Entries(pattern, values)
        return self._entries


def _test_for(problem: Problem, size: int) -> Callable[[Tensor], bool]:
    if problem.hardware == "cpu":
        try:
            at_address = finite.bind(runtime(), dtype_name(problem.dtype), size)
            return lambda x: at_address(x.data_ptr())
        except KernelError as error:
            warn_of_failure(error)
    return lambda x: bool(x.isfinite().all())
