"""Products that take the mean, the greatest or the least of each row's terms.

As in `torch.sparse.mm`, only stored entries count, and an empty row gives zeros.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.source import runtime, warn_of_failure
from ...errors import InvalidValueError, KernelError
from ...host.modes import is_recorded, needs_torchs_rules, unwatched
from ...kernels.cpu.csr import extremes as kernels
from ...kernels.cpu.frame.blocks import ceil_div
from ...kernels.cpu.jit import compiler
from ...weights.matrix import dtype_name
from ...weights.memory import fresh, zeroed
from ...weights.numerics import summed
from . import compute, constants
from .entries import Entries
from .pattern import Pattern

NAMES = {"sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}


def checked(reduce: Any) -> str:
    if reduce not in NAMES:
        raise InvalidValueError(f"reduce is {reduce!r}; give 'sum', 'mean', 'amax' or 'amin'")
    return NAMES[reduce]


def reduced(a: Entries, b: Tensor, reduce: str, shares_ties: bool = False) -> Tensor:
    """The product of a private pattern's entries with a matrix b that suits them.

    A tie's gradient goes to its first term, or with `shares_ties`, is divided as `scatter_reduce`
    divides it.
    """
    if reduce == "sum":
        return a.times(b)
    if reduce == "mean":
        return _mean(a, b)
    pattern, values = a.pattern.in_csr(a.values)
    settings = pattern, reduce, shares_ties
    if compute.is_for_kernels(values, b) and b.numel() and not needs_torchs_rules(values, b):
        wide = summed(b.dtype)
        try:
            if is_recorded(values, b):
                _load_gradients(wide, values.requires_grad)
                values = values.to(wide, copy=values.is_inference())
                return _Extremes.apply(values, b.to(wide), *settings).to(b.dtype)
            return _extremes(values, b, *settings, has_marks=False)[0].to(b.dtype)
        except KernelError as error:
            warn_of_failure(error)
    return _portable(values, b, *settings)


def _mean(a: Entries, b: Tensor) -> Tensor:
    """It divides the values or the result, whichever is smaller. 16-bit values would lose bits."""
    pattern = a.pattern
    if b.itemsize == 2 or 2 * len(a.values) > pattern.shape[0] * b.shape[1]:
        return a.times(b).div_(pattern.row_counts())
    values = constants.derived(a.values, "mean", lambda: a.values / pattern.entry_counts())
    return Entries(pattern, values).times(b)


def gradients(
    a: Entries, b: Any, grad: Tensor, reduce: str, shares_ties: bool, needs: Sequence[bool]
) -> tuple[Any, Any]:
    """Those of the values and of b that are needed, without autograd, for a compiled graph.

    b may be None if only its own gradient is needed, of a sum or a mean.
    """
    if reduce in ("sum", "mean"):
        grad = grad if reduce == "sum" else (grad / a.pattern.row_counts()).to(grad.dtype)
        of_values = compute.sampled(a.pattern, grad, b) if needs[0] else None
        return of_values, a.transposed().times(grad) if needs[1] else None
    (pattern, values), both = a.pattern.in_csr(a.values), None
    if compute.is_for_kernels(values, b, grad) and b.numel():
        try:
            y, marks = _extremes(values, b, pattern, reduce, shares_ties, has_marks=True)
            both = _gradients(values, b, grad, y, marks, pattern, shares_ties, needs[0])
        except KernelError as error:
            warn_of_failure(error)
    of_values, of_b = both or _portable_gradients(values, b, grad, pattern, reduce, shares_ties)
    if needs[0] and a.pattern.by_column:
        of_values = torch.empty_like(of_values).index_put_((a.pattern.reordered()[1],), of_values)
    return of_values.to(b.dtype) if needs[0] else None, of_b.to(b.dtype) if needs[1] else None


def _extremes(
    values: Tensor, b: Tensor, pattern: Pattern, reduce: str, shares_ties: bool, has_marks: bool
) -> tuple[Tensor, Tensor]:
    values, b = (compute.operand(each, summed(b.dtype)) for each in (values, b))
    shape = pattern.shape[0], b.shape[1]
    y, marks = fresh(shape, b.dtype), fresh(shape if has_marks else (0,), torch.int32)
    sign = 1 if reduce == "amax" else -1
    _run(kernels.extremes, has_marks, pattern, values, (sign, shares_ties), b, y, marks)
    return y, marks


def _run(
    recipe: compiler.Recipe,
    flag: bool,
    pattern: Pattern,
    values: Tensor,
    modes: tuple[int, bool],
    *arrays: Tensor,
) -> None:
    blocks, width = ceil_div(pattern.shape[0], kernels.BLOCK_ROWS), arrays[0].shape[1]
    call = kernels.Extremes(blocks, width, *modes, *(each.data_ptr() for each in arrays))
    settings, lines = (np.dtype(dtype_name(values.dtype)), flag), compute.lines(pattern, values)
    runtime().run(recipe, settings, call, lines, size=values.nbytes * width)


def _load_gradients(dtype: torch.dtype, of_values: bool) -> None:
    """Load that kernel now, while torch can still take over if it fails."""
    compiler.load(kernels.gradients, runtime().target, np.dtype(dtype_name(dtype)), of_values)


class _Extremes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, b: Tensor, *settings: Any) -> Tensor:
        y, marks = _extremes(values, b, *settings, has_marks=True)  # type: ignore[misc]
        ctx.settings = settings
        ctx.save_for_backward(values, b, y, marks)
        return y.clone()  # which the caller may write to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, (values, b, y, marks) = ctx.needs_input_grad[:2], ctx.saved_tensors
        if torch.is_grad_enabled() or needs_torchs_rules(grad) or not compute.is_for_kernels(grad):
            both = _portable_gradients(values, b, grad, *ctx.settings)
        else:
            both = _gradients(values, b, grad, y, marks, ctx.settings[0], ctx.settings[2], needs[0])
        return *(each if need else None for each, need in zip(both, needs, strict=True)), *[
            None
        ] * 3


def _gradients(
    values: Tensor,
    b: Tensor,
    grad: Tensor,
    y: Tensor,
    marks: Tensor,
    pattern: Pattern,
    shares_ties: bool,
    of_values: bool,
) -> tuple[Tensor, Tensor]:
    if shares_ties:
        grad = grad / _ties(marks, y)
    values, b, grad = (compute.operand(each, y.dtype) for each in (values, b, grad))
    transpose, order = pattern.T.reordered()
    grad_values, grad_b = torch.empty_like(values), zeroed(b.shape, b.dtype)
    arrays = b, y, marks, order, grad, grad_b, grad_values
    _run(kernels.gradients, of_values, transpose, values, (0, shares_ties), *arrays)
    return grad_values, grad_b


def _ties(counts: Tensor, y: Tensor) -> Tensor:
    return counts + (y == 0) if _counts_its_zero() else counts


@functools.cache
def _counts_its_zero() -> bool:
    """Whether `scatter_reduce` counts the zero that it starts from among the ties at zero."""
    with unwatched(), torch.enable_grad():
        term = torch.zeros(1, device="cpu", requires_grad=True)
        y = term.detach().scatter_reduce(0, term.long(), term, "amax", include_self=False)
        return bool(torch.autograd.grad(y, term)[0] < 1)


def _portable(values: Tensor, b: Tensor, pattern: Pattern, reduce: str, shares: bool) -> Tensor:
    """The same in torch's own operations, which hold every term at once."""
    rows, columns = pattern.coordinates()
    terms = values[:, None] * b.index_select(0, columns)
    y = _scattered(terms, rows, pattern.shape[0], reduce)
    if shares:
        return y
    chosen = torch.where(_firsts(terms, rows, y), terms, 0)
    return _scattered(chosen, rows, len(y), "sum")


def _portable_gradients(
    values: Tensor, b: Tensor, grad: Tensor, pattern: Pattern, reduce: str, shares: bool
) -> tuple[Tensor, Tensor]:
    rows, columns = pattern.coordinates()
    lines = b.index_select(0, columns)
    terms = (values[:, None] * lines).detach()
    y = _scattered(terms, rows, pattern.shape[0], reduce)
    hits = _hits(terms, rows, y) if shares else _firsts(terms, rows, y)
    if shares:
        grad = grad / _ties(_scattered(hits.int(), rows, len(y), "sum"), y).clamp(min=1)
    of_b = _scattered(torch.where(hits, grad[rows] * values[:, None], 0), columns, len(b), "sum")
    return torch.where(hits, grad[rows] * lines, 0).sum(1), of_b


def _scattered(terms: Tensor, rows: Tensor, height: int, reduce: str) -> Tensor:
    blank, places = terms.new_zeros(height, terms.shape[1]), rows[:, None].expand_as(terms)
    if reduce == "sum":
        return blank.scatter_add(0, places, terms)
    return blank.scatter_reduce(0, places, terms, reduce, include_self=False)


def _hits(terms: Tensor, rows: Tensor, y: Tensor) -> Tensor:
    return (terms == y[rows]) | terms.isnan()


def _firsts(terms: Tensor, rows: Tensor, y: Tensor) -> Tensor:
    """Which terms are the first in their row to equal the result."""
    numbers = torch.arange(len(rows), device=y.device)[:, None]
    hits = torch.where(_hits(terms, rows, y), numbers, len(rows))
    return numbers == _scattered(hits, rows, len(y), "amin")[rows]
