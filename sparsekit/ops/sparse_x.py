"""`F.linear` with a sparse x, such as bags of words: by our CSR kernel, or made dense."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.contract import Problem
from ..backends.matmul import MATMUL
from ..backends.registry import DENSE, NUMBA_CSR
from ..errors import InvalidTypeError
from ..host import torch_private
from ..host.modes import is_watched
from ..planning.analysis import estimator_for
from ..weights.structure import imagined
from . import operands
from .operands import Bias
from .sparse import raw
from .sparse.entries import Entries

SCATTERING = 5  # what making an entry dense costs, over its product with one column. From Zen 5.
STEPS = 4  # sizes in each doubling, for which a prediction is kept


def entries_of(x: Any, weight: operands.Described, bias: Bias) -> Entries | None:
    """A sparse matrix x that suits the weight, or None if torch is to take x."""
    if not (raw.is_sparse(x) and x.ndim == 2) or weight.device.type != "cpu":
        return None
    if isinstance(x, Tensor):
        is_usual = x.is_cpu and x.dtype is weight.dtype and not x.requires_grad
        if not is_usual or is_watched() or torch_private.is_forward_ad_active():
            return None
        entries = raw.entries_of(x)
    elif x.dtype.kind == "c":
        raise InvalidTypeError(f"x is {x.dtype}; pass a matrix of real numbers")
    else:  # scipy's, in which counts and TF-IDF come as int64 and float64
        entries = raw.entries_of(x, weight.dtype, is_copied=torch.is_grad_enabled())
    operands.check_width(x, weight)
    if bias is not None:
        operands.check("the bias", bias, weight)
        operands.check_bias(bias, (x.shape[0], weight.shape[0]))
    return entries


def linear(
    x: Entries,
    transposed: Callable[[], Tensor],
    bias: Bias,
    on_dense: Callable[[Tensor], Tensor],
    n_out: int,
    dense_seconds: float | None = None,
) -> Tensor:
    """Whichever is predicted to be faster: x times the weight's transpose, or `on_dense` of x.

    `dense_seconds` is the time of the second, if that is not BLAS's.
    """
    (rows, n_in), count = x.shape, len(x.pattern.indices)
    sizes = rounded(rows), n_in, n_out, rounded(count)
    in_csr, scattering, by_blas = _seconds(*sizes, x.dtype, torch.get_num_threads())
    if in_csr > scattering + (by_blas if dense_seconds is None else dense_seconds):
        x.pattern.check()  # scipy trusts the indices. It is five times as quick as torch.
        return on_dense(torch.from_numpy(raw.to_scipy(x).toarray(order="C")).to(x.dtype))
    y = x.times(transposed())
    y = y if bias is None else y.add_(bias)
    cast = torch_private.is_any_autocast_enabled() and operands.autocast_dtype(x)
    return y.to(cast) if cast else y


def rounded(count: int) -> int:
    return round(2 ** (round(math.log2(max(count, 1)) * STEPS) / STEPS))


@functools.lru_cache(1024)
def _seconds(
    rows: int, n_in: int, n_out: int, count: int, dtype: torch.dtype, _threads: int
) -> tuple[float, float, float]:
    """The times of the product in CSR, of making x dense, and of BLAS's product."""
    cpu, sparsity = torch.device("cpu"), max(1 - count / max(rows * n_in, 1), 0)
    x = Problem.here(imagined((rows, n_in), sparsity), dtype, cpu)
    sparse = estimator_for(dataclasses.replace(x, is_matrix=True, operation=MATMUL))
    dense = estimator_for(Problem.here(imagined((n_out, n_in), 0), dtype, cpu))
    scattering = SCATTERING * sparse(NUMBA_CSR, 1).seconds
    return sparse(NUMBA_CSR, n_out).seconds, scattering, dense(DENSE, rows).seconds
