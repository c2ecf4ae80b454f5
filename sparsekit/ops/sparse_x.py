"""`F.linear` with a sparse x, such as bags of words: by our CSR kernel, or made dense."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.contract import Problem
from ..backends.counting import fresh_pages
from ..backends.cpu.csr import bound, product_recipe
from ..backends.matmul import MATMUL
from ..backends.registry import DENSE, NUMBA_CSR
from ..errors import InvalidTypeError, KernelError
from ..host import torch_private
from ..host.modes import is_watched
from ..kernels.cpu.csr.frame import Lines
from ..kernels.cpu.csr.launch import Launch
from ..planning.analysis import estimator_for
from ..weights import outputs
from ..weights.matrix import dtype_name
from ..weights.memory import is_plain
from ..weights.structure import imagined
from . import operands
from .operands import Bias
from .planned import PlannedWeight, remember
from .sparse import raw
from .sparse.entries import Entries

SCATTERING = 5  # what making an entry dense costs, over its product with one column. From Zen 5.
FRESH_BYTE = 5e-10  # seconds, if the dense x needs new pages. Likewise.
# By which CSR must win. A wide x runs up to so much slower than is predicted, and the weight's
# gradient is a product by columns, which is slower again. From Zen 5.
MARGIN, TRAINING_MARGIN = 1.5, 3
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
    is_trained: bool,
    dense_seconds: float | None = None,
) -> Tensor:
    """Whichever is predicted to be faster: x times the weight's transpose, or `on_dense` of x.

    `dense_seconds` is the time of the second, if that is not BLAS's.
    """
    if not _stays_sparse(x, len(x.pattern.indices), n_out, is_trained, dense_seconds):
        x.pattern.check()  # scipy trusts the indices. It is five times as quick as torch.
        return on_dense(torch.from_numpy(raw.to_scipy(x).toarray(order="C")).to(x.dtype))
    y = x.times(transposed())
    y = y if bias is None else y.add_(bias)
    cast = torch_private.is_any_autocast_enabled() and operands.autocast_dtype(x)
    return y.to(cast) if cast else y


def directly(x: Any, planned: PlannedWeight, bias: Bias) -> Tensor | None:
    """The product without autograd, and without the microseconds that a small one would notice.

    None unless x is an ordinary CSR tensor that suits the weight, and is best multiplied as it is.
    """
    if (found := raw.lines_of(x)) is None or x.dtype is not planned.dtype:
        return None
    a, index_bytes = found
    rows, n_out = a.rows, planned.shape[0]
    if a.width != planned.shape[1]:
        return None
    if bias is not None and not (
        is_plain(bias) and bias.dtype is x.dtype and bias.is_cpu and bias.shape == (n_out,)
    ):
        return None
    key = directly, rounded(rows), rounded(a.stored), index_bytes, torch.get_num_threads()
    if (launch := planned.other_routes.get(key, key)) is key:
        launch = _launch_for(x, a, index_bytes, planned)
        remember(planned.other_routes, key, launch)
    if launch is None:
        return None
    planned.was_read = False
    transposed, y = planned.by_columns(), outputs.result((rows, n_out), x.dtype)
    if not launch(a, transposed.data_ptr(), 0, y.data_ptr()):
        return None
    return y if bias is None else y.add_(bias)


def _launch_for(x: Tensor, a: Lines, index_bytes: int, planned: PlannedWeight) -> Launch | None:
    n_out, seconds = planned.shape[0], planned.plan(rounded(a.rows)).seconds
    if planned.device != x.device or planned.arrived_sparse or 0 in planned.shape:
        return None
    if not _stays_sparse(x, a.stored, n_out, False, seconds):
        return None
    try:
        return bound(product_recipe(n_out), a, dtype_name(x.dtype), index_bytes, n_out)
    except KernelError:  # which the longer way reports
        return None


def _stays_sparse(
    x: Tensor | Entries, count: int, n_out: int, is_trained: bool, dense_seconds: float | None
) -> bool:
    sizes = rounded(x.shape[0]), x.shape[1], n_out, rounded(count)
    in_csr, scattering, by_blas = _seconds(*sizes, x.dtype, torch.get_num_threads())
    margin = TRAINING_MARGIN if is_trained else MARGIN
    return margin * in_csr <= scattering + (by_blas if dense_seconds is None else dense_seconds)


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
    scattering += FRESH_BYTE * fresh_pages(rows * n_in * dtype.itemsize)
    return sparse(NUMBA_CSR, n_out).seconds, scattering, dense(DENSE, rows).seconds
