"""What Inductor is told for a frozen model: to join products, and to call our kernels directly.

A call through torch's dispatcher would take as long as a small product does.
"""

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, get_num_threads

from ...backends.fusion import Fusion
from ...host.torch_private import compiler
from ...ops import joined
from ...ops.attention import attend
from ...ops.planned import REMEMBERED, remember
from ..frozen.flat import by_identity
from . import bounds, joining
from .operators import ATTENTION, FUSED_PRODUCT, REORDERED, fused_convolution

MOST_LAUNCHES = 32 * REMEMBERED  # that are remembered, over all layers and row counts

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)  # transformers compiles again unless the options are equal
class _Pass(compiler.CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        joining.join(graph)
        bounds.check(graph)
        _drop_round_trips(graph)

    def uuid(self) -> bytes:
        """Inductor keys its cache by this, so it covers all the code that shapes a graph."""
        paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(compiler.__file__)]
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _drop_round_trips(graph: fx.Graph) -> None:
    """Leave images channels-last between two blocks that both want them so."""
    for node in graph.find_nodes(op="call_function", target=REORDERED):
        there = node.args[0]
        if there.target is REORDERED and node.args[1] and not there.args[1]:
            source = there.args[0]
            if source.meta["val"].is_contiguous(memory_format=torch.channels_last):
                node.replace_all_uses_with(source)
                graph.erase_node(node)


def options() -> dict[str, Any]:
    return {"post_grad_custom_pre_pass": _Pass(), "size_asserts": False}


def _products(x: Tensor, *others: Any, out: Tensor) -> None:
    """`others` are the weights, each one's bias if any has one, and their descriptions."""
    key = others[-1], id(others[0]), out.numel(), get_num_threads()
    try:
        count, identities, run = by_identity[key]
    except KeyError:
        count, identities, run = _bind(key, x, others)
    if count > 1 and identities != list(map(id, others[:count])):
        count, identities, run = _bind(key, x, others)
    run(x, others[count:-1], out)


def _bind(key: Any, x: Tensor, others: Any) -> Any:
    count = len(json.loads(others[-1]))
    weights = joining.planned_weights(others[:count], others[-1])
    run = joined.bind(weights, math.prod(x.shape[:-1]))
    bound = count, list(map(id, others[:count])), run
    remember(by_identity, key, bound, MOST_LAUNCHES)
    return bound


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, out: Tensor) -> None:
    attend(q, k, v, others[0] if len(others) > 2 else None, others[-2], others[-1], out)


_emit_products, _emit_attention = compiler.direct_call(_products), compiler.direct_call(_attention)
_through_the_dispatcher = compiler.fallback_for(joining.JOINED_PRODUCT)


@compiler.lower_with(joining.JOINED_PRODUCT)
def _lower_products(x: Any, weights: Any, biases: Any, descriptions: str, outputs: Any) -> Any:
    """On a CPU, the results lie end to end in one buffer."""
    if x.get_device().type != "cpu":
        return _through_the_dispatcher(x, weights, biases, descriptions, outputs)
    leading, given = x.get_size()[:-1], []
    if any(each is not None for each in biases):
        kind = {"dtype": x.get_dtype(), "device": x.get_device()}
        for bias, count in zip(biases, outputs, strict=True):
            zeros = compiler.lowerings[aten.full.default]
            given.append(zeros([count], 0, **kind) if bias is None else bias)
    operands = [compiler.in_memory(each, is_contiguous=True) for each in (x, *weights, *given)]
    rows, start, parts = math.prod(leading), 0, []
    whole = _emit_products(operands, [descriptions], [rows * sum(outputs)])
    for count in outputs:
        strides = [math.prod([*leading, count][i + 1 :]) for i in range(len(leading) + 1)]
        view = compiler.lowerings[aten.as_strided.default]
        parts.append(view(whole, [*leading, count], strides, rows * start))
        start += count
    return parts


@compiler.lower_with(ATTENTION)
def _lower_attention(q: Any, k: Any, v: Any, mask: Any, scale: float, is_causal: bool) -> Any:
    operands = [compiler.in_memory(each) for each in (q, k, v, mask) if each is not None]
    batch, heads, queries, width = q.get_size()
    return _emit_attention(operands, (scale, is_causal), [batch, queries, heads, width])


def _convolution(x: Tensor, data: Tensor, bias: Tensor, scale: Tensor, *others: Any) -> Tensor:
    """`others` are the residual if there is one, whether to rectify, and three more constants."""
    fusion = Fusion(scale, others[0] if len(others) > 4 else None, others[-4])
    return fused_convolution(x, data, bias, fusion, *others[-3:])


_emit_convolution = compiler.direct_call(_convolution)


@compiler.lower_with(FUSED_PRODUCT)
def _lower_convolution(x: Any, data: Any, bias: Any, *others: Any) -> Any:
    settings, description, scale, residual, rectifies, size, is_last = others
    images = [compiler.as_images(each, is_last) for each in (x, residual) if each is not None]
    vectors = [compiler.in_memory(each, is_contiguous=True) for each in (data, bias, scale)]
    operands = images[0], *vectors, *images[1:]
    constants = rectifies, tuple(settings), description, is_last
    return _emit_convolution(operands, constants, size, compiler.strides_for(size, is_last))


_copied = compiler.fallback_for(REORDERED)


@compiler.lower_with(REORDERED)
def _lower_reordered(images: Any, is_last: bool) -> Any:
    """Images that are not computed yet are written channels-last at once."""
    if is_last and compiler.is_pending(images):
        return compiler.as_images(compiler.lowerings[aten.clone.default](images), True)
    return _copied(images, is_last)
