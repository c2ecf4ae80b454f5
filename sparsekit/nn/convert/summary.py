"""What became of a model's layers, for one warning in place of many."""

from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from ...errors import warn
from ...files.roles import without_numbers
from ...host.modes import unwatched
from ...weights.matrix import FLOATS
from ...weights.memory import has_memory, is_plain
from ..layers import shards, stock
from ..layers.mixins import SparseLayer
from ..tensor.weight import SparseWeight
from . import discovery
from .decide import Decision, LayerPlan
from .discovery import Site
from .request import Request

# Weights that are looked at, in a tensor that is not analysed. From 3,000, torch wakes its threads.
SAMPLE = 2048
LEAST_PRUNED = 0.1  # a smaller share of zeros is no sign of pruning


class Summary:
    def __init__(self) -> None:
        self.converted = 0
        self.left: Counter[str] = Counter()  # by refusal
        self.over_budget: list[str] = []
        self.in_shared_memory: list[str] = []
        self.unrounded: dict[str, list[str]] = defaultdict(list)  # by what int8 would erase
        self.warned: list[bool] = []  # for the `PatternWatch` of every layer
        self._zeros_used = 0.0
        self._zeros_left: dict[str, float] = {}  # by name; a layer's go when it is converted

    def note_others(self, model: nn.Module, found: list[Site], request: Request) -> None:
        """Estimate the zeros of every weight that could be left, but for those left on purpose."""
        sites = {id(stock.source(site.layer, "weight")): site for site in found}
        tables = [each.weight for each in model.modules() if discovery.is_table(each)]
        for name, tensor in model.named_parameters():
            site = sites.get(id(tensor))
            names = site.layers if site else [name]
            is_unwanted = any(discovery.by_choice(names, request.include, request.exclude))
            if not (is_unwanted or any(tensor is table for table in tables)):
                if site and stock.has_masked_weight(site.layer):
                    tensor = stock.current_weight(site.layer)
                self._zeros_left[site.name if site else name] = _zeros_of(shards.local(tensor))

    def add(self, site: Site, decision: Decision) -> None:
        is_sparse = isinstance(site.layer, SparseLayer)
        if decision.refusal is not None:
            self.left[decision.refusal] += 1
        if decision.refusal is None or is_sparse:
            self.converted += 1
            self._zeros_used += self._zeros_left.pop(site.name, 0.0)
        if isinstance(decision, LayerPlan):
            if decision.selection.over_budget:
                self.over_budget.append(site.name)
            if decision.erasure is not None:
                self.unrounded[decision.erasure].append(site.name)
            if decision.refusal is None and site.is_in_shared_memory and not is_sparse:
                self.in_shared_memory.append(site.name)

    def add_graph_layers(self, refusals: list[str | None]) -> None:
        self.converted += refusals.count(None)
        self.left.update(filter(None, refusals))

    def warn(self) -> None:
        if self.over_budget:
            warn(
                f"no layout fits the memory budget for {len(self.over_budget)} of the layers, such "
                f"as {self.over_budget[0]!r}, so they hold the smallest. Raise the budget, or "
                "prune further."
            )
        if self.in_shared_memory:
            warn(
                f"{len(self.in_shared_memory)} of the layers, such as "
                f"{self.in_shared_memory[0]!r}, run dense, since another process may write to "
                "their shared memory. For a fast, private model, convert a copy.deepcopy of it."
            )
        for why, names in self.unrounded.items():
            warn(f"{len(names)} of the layers stay in floats. For {names[0] or 'one'!r}, {why}.")
        if not self.converted and sum(map(len, self.unrounded.values())) == self.left.total() > 0:
            return
        if not self.converted:
            left = [f"left {count} because {why}" for why, count in self.left.most_common(3)]
            why = "; ".join(left) or "the model has no linear layer or convolution"
            warn(f"no layer was converted: {why}. sparsekit.explain(model) has the details.")
        elif (zeros := sum(self._zeros_left.values())) > self._zeros_used:
            by_group: Counter[str] = Counter()
            for name, count in self._zeros_left.items():
                by_group[without_numbers(name)] += round(count)
            warn(
                f"most of the pruned weights ({zeros / (zeros + self._zeros_used):.0%}) are in "
                f"layers that are left as they are, such as {by_group.most_common(1)[0][0]!r}, so "
                "those zeros bring nothing. sparsekit.explain(model) has the details."
            )


def _zeros_of(tensor: Tensor) -> float:
    """About how many zeros a pruned weight has. One that is all zeros is new, and not pruned."""
    if isinstance(tensor, SparseWeight):
        planned = tensor.backing.planned
        if planned is not None:
            return planned.structure.sparsity * tensor.numel()
        tensor = tensor.backing.read()
    is_weight = is_plain(tensor) and tensor.ndim > 1 and tensor.dtype in FLOATS
    if not (is_weight and tensor.numel() and has_memory(tensor)):
        return 0.0
    with unwatched():
        generator = torch.Generator().manual_seed(0)
        places = torch.randint(tensor.numel(), (SAMPLE,), generator=generator, device="cpu")
        share = 1 - int(tensor.take(places.to(tensor.device)).count_nonzero()) / SAMPLE
    return share * tensor.numel() if LEAST_PRUNED <= share < 1 else 0.0
