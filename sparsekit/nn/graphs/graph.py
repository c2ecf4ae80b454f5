"""A graph that a layer has met, with all that has been prepared from it.

A graph is recognised by comparing it with a copy, so no write can be missed, whoever makes it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.cuda.csr import MOST_ITEMS
from ...errors import InvalidValueError
from ...host import torch_private
from ...host.modes import unwatched
from ...ops.sparse.constants import constant
from ...ops.sparse.entries import Entries
from ...ops.sparse.listing import private_pattern
from ...ops.sparse.pattern import Pattern, by_rows
from ...weights.memory import check_memory

MOST_FORMS = 8  # that are kept of one graph


class Snapshot:
    """Some tensors' values. Those that are `owned` are not copied: only torch writes to them."""

    def __init__(self, tensors: Sequence[Tensor], owned: bool = False) -> None:
        for each in tensors:
            check_memory("a part of the graph", each)
        with unwatched():
            self.tensors = [
                each.detach() if owned else each.clone(memory_format=torch.contiguous_format)
                for each in tensors
            ]
        self._versions = list(map(torch_private.version_of, self.tensors))

    @property
    def is_intact(self) -> bool:
        return list(map(torch_private.version_of, self.tensors)) == self._versions

    def equals(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != len(self.tensors) or not self.is_intact:
            return False
        return all(map(_are_equal, self.tensors, tensors))


def _are_equal(kept: Tensor, given: Tensor) -> bool:
    if kept.shape != given.shape or kept.dtype is not given.dtype or kept.device != given.device:
        return False
    check_memory("a part of the graph", given)
    return kept.is_set_to(given) or torch.equal(kept, given)


class Form(NamedTuple):
    """How a list of edges is read as a matrix."""

    shape: tuple[int, int]  # targets, and sources
    is_reversed: bool  # messages flow from `edge_index[1]` to `edge_index[0]`
    heads: int = 1  # each node has a row and a column for each, and each edge a weight


class Adjacency:
    """A list of edges in CSR."""

    def __init__(self, pattern: Pattern, order: Tensor) -> None:
        self.pattern, self.order = pattern, order
        self._ones: dict[torch.dtype, Tensor] = {}
        self._weighted: tuple[Snapshot, Tensor] | None = None

    def entries(self, weights: Tensor | None, dtype: torch.dtype, is_fixed: bool) -> Entries:
        """The matrix with a weight for each edge, or else with ones.

        Weights that are likely to be `fixed` are put in order only when they change.
        """
        if weights is None:
            if dtype not in self._ones:
                with unwatched():
                    self._ones[dtype] = constant(torch.ones_like(self.order, dtype=dtype))
            return Entries(self.pattern, self._ones[dtype])
        if not is_fixed or (weights.requires_grad and torch.is_grad_enabled()):
            return Entries(self.pattern, weights.index_select(0, self.order))
        known = self._weighted
        if known is None or not known[0].equals([weights]):
            with unwatched():
                ordered = constant(weights.detach().index_select(0, self.order))
                known = self._weighted = Snapshot([weights]), ordered
        return Entries(self.pattern, known[1])


class Graph:
    """Its tensors are an `edge_index`, or the offsets and indices of a compressed matrix."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.normalised: dict[Hashable, Any] = {}  # by `gcn_norm`'s settings
        self._forms: dict[Hashable, Any] = {}

    def adjacency(self, form: Form) -> Adjacency | None:
        """Its edges as a matrix, or None if one names a missing node or 32 bits are too few."""
        return self._prepared(form, lambda: _adjacency(self.snapshot.tensors[0], form))

    def pattern(self, shape: tuple[int, int], by_column: bool) -> Pattern:
        """Its offsets and indices as a private pattern. Bad ones raise an error."""
        return self._prepared((shape, by_column), lambda: self._pattern(shape, by_column))

    def _pattern(self, shape: tuple[int, int], by_column: bool) -> Pattern:
        offsets, indices = self.snapshot.tensors
        pattern = private_pattern(offsets, indices, shape, by_column)
        if int(offsets[-1]) != len(indices):
            raise InvalidValueError(
                f"the adjacency matrix has {len(indices)} entries, and its offsets end at "
                f"{int(offsets[-1])}; they must be equal"
            )
        return pattern

    def _prepared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        forms = self._forms
        if key not in forms:
            with unwatched():
                forms = (forms if len(forms) < MOST_FORMS else {}) | {key: make()}
            self._forms = forms
        return forms[key]


def _adjacency(edges: Tensor, form: Form) -> Adjacency | None:
    (height, width), heads = form.shape, form.heads
    if (edges.shape[1] + max(height, width)) * heads > MOST_ITEMS:
        return None
    if heads > 1:
        edges = edges.clamp(-1, max(height, width)).long()  # so that no bad index wraps round
        edges = (edges[:, :, None] * heads + torch.arange(heads, device=edges.device)).flatten(1)
    sources, targets = edges[int(form.is_reversed)], edges[int(not form.is_reversed)]
    found = by_rows(targets, sources, (height * heads, width * heads))
    return found and Adjacency(*found)
