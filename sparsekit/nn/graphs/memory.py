"""Which graphs are remembered, and which are large enough to prepare.

A graph is kept while the tensor that held it lives, and while it is among a layer's last two. The
first lets layers share it. The second serves those that make the same edges afresh at each call.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .graph import Graph, Snapshot

# Numbers in all the messages of one call. With fewer, PyG's own gather and scatter are as quick as
# sorting a new graph. The CPU's are from Zen 5; the GPU's is an estimate.
FEWEST_ON_A_CPU = 1 << 16
FEWEST_ON_A_GPU = 1 << 25
MOST_UNSORTED = 1 << 19  # up to which a sum or a mean on a CPU is quicker on the list as it is
CSR_FACTOR = 8  # torch's CSR product takes that many more, since it makes no messages
FEWEST_NORMALISED = 2500  # edges, for `gcn_norm`'s result to be worth keeping

_graphs = WeakIdKeyDictionary()  # by the tensor that was last found to hold each


class Memory:
    """One layer's."""

    def __init__(self) -> None:
        self.functions: dict[Any, Any] = {}  # for some of its methods, the copies that it runs
        self._recent: deque[Graph] = deque(maxlen=2)

    def graph(self, holder: Tensor, tensors: Sequence[Tensor]) -> Graph:
        """The graph that has these values, which are all or part of `holder`."""
        usual, recent = _graphs.get(holder), tuple(self._recent)
        if usual is not None and usual.snapshot.equals(tensors):
            graph = usual
        else:
            like = (each for each in recent if each is not usual and each.snapshot.equals(tensors))
            graph = _graphs[holder] = next(like, None) or Graph(Snapshot(tensors))
        if graph not in recent:
            self._recent.append(graph)
        return graph


def is_large(x: Tensor, size: int) -> bool:
    """Whether messages of this many numbers are worth a look at the graph."""
    return size >= (FEWEST_ON_A_CPU if x.is_cpu else FEWEST_ON_A_GPU)


def adopt(edges: Tensor) -> None:
    """Remember, with no copy, an `edge_index` that only PyG's own code will see."""
    _graphs[edges] = Graph(Snapshot([edges], owned=True))
