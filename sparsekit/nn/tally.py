"""What became of a model's layers, for one warning in place of many."""

import warnings
from collections import Counter

from ..errors import SparsekitWarning
from .discovery import Site
from .layers import SparseLayer
from .verdict import Verdict


class Tally:
    def __init__(self) -> None:
        self.converted = 0
        self.left: Counter[str] = Counter()  # by refusal
        self.over_budget: list[str] = []
        self.in_shared_memory: list[str] = []
        self.warned: list[bool] = []  # for the `PatternWatch` of every layer

    def leave(self, site: Site, refusal: str) -> None:
        if isinstance(site.layer, SparseLayer):
            self.converted += 1
        self.left[refusal] += 1

    def weigh(self, site: Site, verdict: Verdict) -> bool:
        """Count a verdict, and return whether the layer is to be converted."""
        if verdict.selection.over_budget:
            self.over_budget.append(site.name)
        if verdict.refusal is not None:
            self.leave(site, verdict.refusal)
            return False
        self.converted += 1
        if site.is_in_shared_memory and not isinstance(site.layer, SparseLayer):
            self.in_shared_memory.append(site.name)
        return True

    def warn(self) -> None:
        if self.over_budget:
            _warn(
                f"no layout fits the memory budget for {len(self.over_budget)} of the layers, such "
                f"as {self.over_budget[0]!r}, so they hold the smallest. Raise the budget, or "
                "prune further."
            )
        if self.in_shared_memory:
            _warn(
                f"{len(self.in_shared_memory)} of the layers, such as "
                f"{self.in_shared_memory[0]!r}, run dense, since another process may write to "
                "their shared memory. For a fast, private model, convert a copy.deepcopy of it."
            )
        if not self.converted:
            left = [f"left {count} because {why}" for why, count in self.left.most_common(3)]
            why = "; ".join(left) or "the model has no linear ones"
            _warn(f"no layer was converted: {why}. sparsekit.explain(model) has the details.")


def _warn(message: str) -> None:
    warnings.warn(message, SparsekitWarning, stacklevel=4)
