"""Check a graph's indices before Inductor's CPU kernels use them.

Those check on any of their threads, where a bad index, such as an unknown token, ends the process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_BY_LISTS = aten.index.Tensor, aten.index_put.default
_ALONG_ONE = {aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default}
_ALONG_ONE |= {aten.scatter_reduce.two}

_library = torch.library.Library("sparsekit", "FRAGMENT")
_library.define("within(Tensor indices, SymInt size, bool may_be_negative) -> Tensor")
WITHIN = torch.ops.sparsekit.within.default


def check(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        for indices, dimension in _uses(node):
            size = node.args[0].meta["val"].shape[dimension]
            with graph.inserting_before(node):
                if not isinstance(size, int):
                    symbol, size = (
                        size,
                        graph.call_function(aten.sym_size.int, (node.args[0], dimension)),
                    )
                    size.meta["val"] = symbol
                checked = graph.call_function(WITHIN, (indices, size, node.target in _BY_LISTS))
            checked.meta["val"] = _like(indices.meta["val"])
            node.replace_input_with(indices, checked)


def _uses(node: Any) -> Iterator[tuple[fx.Node, int]]:
    """Each tensor of integers that indexes the node's first argument on a CPU, and its dimension.

    A write to one place is left out, since each token's step has dozens of those.
    """
    uses = []
    if node.target is aten.embedding.default:
        uses = [(node.args[1], 0)]
    elif node.target in _ALONG_ONE:
        uses = [(node.args[2], node.args[1])]
    elif node.target in _BY_LISTS:
        uses = [(each, place) for place, each in enumerate(node.args[1]) if each is not None]
    values = [each.meta["val"] for each, _ in uses]
    if all(each.is_cpu and each.dtype in (torch.int32, torch.int64) for each in values):
        is_one_place = all(isinstance(n, int) and n == 1 for each in values for n in each.shape)
        if not (is_one_place and node.target is aten.index_put.default):
            yield from (use for use in uses if node.args[0].meta["val"].ndim)


def _within(indices: Tensor, size: int, may_be_negative: bool) -> Tensor:
    for index in map(int, indices.aminmax()) if indices.numel() else ():
        if not -size * may_be_negative <= index < size:
            raise IndexError(f"index {index} is out of range for a dimension of size {size}")
    return _like(indices).copy_(indices)


def _like(indices: Tensor, *_: Any) -> Tensor:
    return indices.new_empty(indices.shape)


_library.impl("within", _within, "CompositeExplicitAutograd")
torch.library.register_fake(WITHIN, _like, lib=_library)
