"""The product of a sparse layer whose weight is an ordinary tensor.

A tied layer has such a weight, and so has an unpruned one in a graph network.

The weight is read where it lies, at each call, so nothing can go stale. All that is kept is the
plan for each shape. Whatever our dense kernels do not take, or would not speed up, goes to torch.
"""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...backends.registry import DENSE_SIMD
from ...backends.source import warn_of_failure
from ...errors import KernelError
from ...host import torch_private
from ...host.modes import is_recorded, is_watched, uncompiled, unwatched
from ...ops import gradients, sparse_x, tall
from ...ops.linear import LINEAR
from ...ops.packing import unanalysed
from ...ops.planned import remember
from ...options import Options, Use
from ...weights.matrix import FLOATS
from ...weights.memory import check_memory, is_plain, is_row_major

Product = Callable[[Tensor, Tensor | None, int], Tensor]

_products: "weakref.WeakKeyDictionary[Any, dict[Hashable, Product | None]]"
_products = weakref.WeakKeyDictionary()  # by layer, and then by shapes; None for `F.linear`


def linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, use: Use) -> Tensor:
    """`F.linear`, for a layer whose weight is not packed."""
    if torch.compiler.is_compiling() or use.transposed or not is_plain(weight):
        return LINEAR.stock(x, weight, bias, use)
    if not is_plain(x) or torch_private.is_jit_tracing() or tall.is_slight(x, weight):
        return LINEAR.stock(x, weight, bias, use)
    return _by_a_kernel(layer, x, weight, bias, use)


@uncompiled
def _by_a_kernel(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, use: Use) -> Tensor:
    is_tall = not use.keep_pattern and tall.is_tall(x, weight)
    if not is_tall and is_recorded(x, weight, bias):
        return LINEAR.stock(x, weight, bias, use)
    if not (_are_unwatched(bias) and _are_usual(x, weight, bias)):
        return LINEAR.stock(x, weight, bias, use)
    if is_tall and (y := tall.linear(x, weight, bias)) is not None:
        return y
    product = None if is_recorded(x, weight, bias) else _product(layer, x, weight)
    if product is None:
        return LINEAR.stock(x, weight, bias, use)
    for name, operand in [("x", x), ("the weight", weight), ("the bias", bias)]:
        if operand is not None:
            check_memory(name, operand)
    x = x.resolve_neg().contiguous()
    if not torch_private.is_profiling():
        return product(x, bias, weight.data_ptr())
    with torch.profiler.record_function(f"sparsekit::{DENSE_SIMD.name}"):
        return product(x, bias, weight.data_ptr())


def forget(layer: Any) -> None:
    """Drop a layer's plans, since its options have changed."""
    _products.pop(layer, None)


def on_a_sparse_x(layer: Any, x: Any, weight: Tensor, bias: Tensor | None, use: Use) -> Tensor:
    if not (is_plain(weight) and weight.ndim == 2):
        return LINEAR.stock(x, weight, bias, use)
    oriented = use.orient(weight)
    entries = sparse_x.entries_of(x, oriented, bias)
    # With few entries, torch's product reads less than transposing the whole weight would.
    if entries is None or (isinstance(x, Tensor) and len(entries.values) * 8 < x.shape[1]):
        return LINEAR.stock(x, weight, bias, use)
    return sparse_x.linear(
        entries,
        lambda: use.orient(gradients.masked(weight, use)).T,
        bias,
        lambda dense: linear(layer, dense, weight, bias, use),
        len(oriented),
        is_recorded(weight),
    )


def _are_unwatched(bias: Any) -> bool:
    """Whether no part of torch needs to see a product of plain tensors with this bias."""
    if not (bias is None or is_plain(bias)):
        return False
    is_cast = torch_private.is_any_autocast_enabled()
    return not (is_cast or is_watched() or torch_private.is_forward_ad_active())


def _are_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel can take them. If they do not fit together, torch says why."""
    if not (weight.ndim == 2 and weight.dtype in FLOATS and weight.is_cpu and is_row_major(weight)):
        return False
    if x.shape[-1:] != weight.shape[1:] or x.dtype is not weight.dtype or not x.is_cpu:
        return False
    if bias is None:
        return True
    is_like = bias.shape == weight.shape[:1] and bias.dtype is weight.dtype
    return is_like and bias.is_cpu and is_row_major(bias)


def _product(layer: Any, x: Tensor, weight: Tensor) -> Product | None:
    products = _products.get(layer)
    if products is None:
        products = _products[layer] = {}
    key = x.shape, weight.shape, weight.dtype, torch.get_num_threads()
    try:
        return products[key]
    except KeyError:
        product = _planned(tuple(x.shape[:-1]), weight, layer._options)
        remember(products, key, product)
        return product


def _planned(leading: tuple[int, ...], weight: Tensor, options: Options) -> Product | None:
    if 0 in leading or 0 in weight.shape:
        return None
    with unwatched():
        planned = unanalysed(weight.detach(), options)
    if planned.plan(math.prod(leading)).backend != DENSE_SIMD.name:
        return None
    try:
        return DENSE_SIMD.for_any_weight(planned.estimator.problem, leading)
    except KernelError as error:
        warn_of_failure(error)
        return None
