"""`F.linear` and `@` with `Entries`, for dense tensors of any shape."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...backends.transposing import row_major
from ...host import torch_private
from ...host.modes import is_watched
from ...weights.sparse_input import check_indices
from .. import operands
from . import compute
from .entries import Entries
from .raw import is_sparse


def linear(x: Tensor, weight: Entries, bias: Tensor | None) -> Tensor:
    operands.check_tensors(x, bias)
    if x.is_nested:
        return _for_nested(x, weight, bias)
    if x.is_mkldnn:
        return linear(x.to_dense(), weight, bias).to_mkldnn()
    if torch_private.is_any_autocast_enabled() and (dtype := operands.autocast_dtype(weight)):
        with torch.autocast(weight.device.type, enabled=False):
            x, bias = operands.autocast_operands(x, bias, weight)
            return linear(x, weight, bias).to(dtype)
    operands.check_width(x, weight)
    operands.check_kind("x", x, weight)
    leading, (n_out, n_in) = x.shape[:-1], weight.shape
    if bias is not None:
        operands.check_kind("the bias", bias, weight)
        operands.check_bias(bias, (*leading, n_out))
    if is_sparse(x):
        check_indices(x)
        # torch's gradient of the weight would be dense, and so larger than a dense x.
        is_trained = weight.values.requires_grad and torch.is_grad_enabled()
        x = x.to_dense() if is_trained and x.numel() < n_out * n_in else x
    if is_sparse(x):
        y = torch.sparse.mm(x.to_sparse_coo(), weight.to_sparse().t()).to_dense()
    else:
        y = _contiguous(weight.times(x.reshape(math.prod(leading), n_in).T).T).view(*leading, n_out)
    return y if bias is None else y + bias


def _for_nested(x: Tensor, weight: Entries, bias: Tensor | None) -> Tensor:
    if x.layout is torch.jagged:
        y = linear(x.values(), weight, bias)
        return torch.nested.nested_tensor_from_jagged(y, x.offsets())  # type: ignore[attr-defined]
    return torch.nested.as_nested_tensor([linear(each, weight, bias) for each in x.unbind()])


def matmul_by(run: Callable[[Tensor], Tensor], b: Tensor) -> Tensor:
    """`W @ b`, by a function that gives `x @ W.T`."""
    return run(b) if b.ndim < 2 else _contiguous(run(b.mT).mT)


def _contiguous(y: Tensor) -> Tensor:
    """`y.contiguous()`, by our quicker copy unless torch needs to see it."""
    is_seen = y.requires_grad or is_watched() or torch_private.is_forward_ad_active()
    return y.contiguous() if is_seen or not compute.is_for_kernels(y) else row_major(y)
