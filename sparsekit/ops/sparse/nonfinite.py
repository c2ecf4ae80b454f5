"""Let an Inf or NaN in a dense operand reach just the rows of a sparse matrix that refer to it.

Zero times either is NaN. Most layouts multiply zeros that the matrix did not store, and none knows
of those that it did. So the operand is searched first, and one that is not finite is multiplied in
CSR.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...backends.contract import LINEAR, Problem, Run
from ...backends.source import runtime, warn_of_failure
from ...errors import KernelError
from ...kernels.cpu.dense import finite
from ...weights.matrix import dtype_name
from .entries import Entries
from .linear import linear


def guarded(run: Run, problem: Problem, shape: Any, entries: Callable[[], Entries]) -> Run:
    """`run` for operands that are finite, and for any others a product with the `entries`."""
    are_finite = _test_for(problem, math.prod(shape) * problem.structure.shape[1])

    def in_csr(x: Tensor, bias: Tensor | None) -> Tensor:
        if problem.operation is LINEAR:
            return linear(x, entries(), bias)
        return entries().times(x.view(len(x), -1)).view(-1, *shape)

    return lambda x, bias: run(x, bias) if are_finite(x) else in_csr(x, bias)


def _test_for(problem: Problem, size: int) -> Callable[[Tensor], bool]:
    if problem.hardware == "cpu":
        try:
            at_address = finite.bind(runtime(), dtype_name(problem.dtype), size)
            return lambda x: at_address(x.data_ptr())
        except KernelError as error:
            warn_of_failure(error)
    return lambda x: bool(x.isfinite().all())
