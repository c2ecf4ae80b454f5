"""What Inductor is told for a frozen model: to join products, and to call our kernels directly.

A call through torch's dispatcher would take as long as a small product does.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from ...host.torch_private import compiler
from ...ops import joined
from ...ops.attention import attend
from ...ops.planned import REMEMBERED
from ..frozen.flat import by_identity
from . import joining
from .operators import ATTENTION

MOST_LAUNCHES = 32 * REMEMBERED  # that are remembered, over all layers and row counts

aten = torch.ops.aten


class _Joining(compiler.CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        joining.join(graph)

    def uuid(self) -> bytes:
        """Inductor keys its cache by this, so it covers all the code that shapes a graph."""
        paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(compiler.__file__)]
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def options() -> dict[str, Any]:
    return {"post_grad_custom_pre_pass": _Joining(), "size_asserts": False}


def _products(x: Tensor, *others: Any, out: Tensor) -> None:
    """`others` are the weights, their biases if they have them, and then two constants."""
    descriptions, has_biases = others[-2:]
    count = len(has_biases)
    key = descriptions, out.numel(), torch.get_num_threads(), *map(id, others[:count])
    if (run := by_identity.get(key)) is None:
        if len(by_identity) >= MOST_LAUNCHES:
            by_identity.clear()
        weights = joining.planned_weights(others[:count], descriptions)
        run = by_identity[key] = joined.bind(weights, math.prod(x.shape[:-1]))
    biases: Any = others[count:-2]
    if len(biases) < count:
        given = iter(biases)
        biases = [next(given) if has else None for has in has_biases] if biases else (None,) * count
    run(x, biases, out)


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, out: Tensor) -> None:
    attend(q, k, v, others[0] if len(others) > 2 else None, others[-2], others[-1], out)


_emit_products, _emit_attention = compiler.direct_call(_products), compiler.direct_call(_attention)
_through_the_dispatcher = compiler.fallback_for(joining.JOINED_PRODUCT)


@compiler.lower_with(joining.JOINED_PRODUCT)
def _lower_products(x: Any, weights: Any, biases: Any, descriptions: str, outputs: Any) -> Any:
    """On a CPU, the results lie end to end in one buffer."""
    if x.get_device().type != "cpu":
        return _through_the_dispatcher(x, weights, biases, descriptions, outputs)
    leading, given = x.get_size()[:-1], [each for each in biases if each is not None]
    operands = [compiler.in_memory(each, is_contiguous=True) for each in (x, *weights, *given)]
    constants = descriptions, tuple(each is not None for each in biases)
    rows, start, parts = math.prod(leading), 0, []
    whole = _emit_products(operands, constants, [rows * sum(outputs)])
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
