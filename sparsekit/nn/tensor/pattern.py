"""Warn, once, when writes have filled the zeros that made a layer fast."""

from dataclasses import dataclass, field

from ...errors import warn
from ...ops.planned import PlannedWeight


@dataclass
class PatternWatch:
    """What a weight was like when it was last packed. Pickles hold these fields by name."""

    had_mask: bool = False  # a live pruning mask was folded into it
    warned: list[bool] = field(default_factory=list)  # shared by layers converted together
    density: float | None = None
    ran_sparse: bool = False

    def note(self, planned: PlannedWeight) -> None:
        """Take this as the weight to compare the next one with."""
        self.density = planned.structure.density
        self.ran_sparse = _runs_sparse(planned)

    def compare(self, planned: PlannedWeight) -> None:
        """Warn if the weight has lost zeros in a way that its owner would not want."""
        message = None if self.warned else self._loss(planned)
        self.note(planned)
        if message is not None:
            self.warned.append(True)
            warn(message)

    def _loss(self, planned: PlannedWeight) -> str | None:
        if self.density is None or planned.structure.density <= self.density:
            return None
        change = f"from {1 - self.density:.1%} to {planned.structure.sparsity:.1%} zeros"
        if self.had_mask and not planned.options.keep_pattern:
            return (
                f"a layer whose pruning mask was folded in has gone {change}. Nothing masks it "
                "now, so if training filled them, convert with keep_pattern=True."
            )
        if self.ran_sparse and not _runs_sparse(planned):
            return (
                f"a write has left a layer dense: it went {change}, so it no longer gains from "
                "them. Keep a LoRA adapter unmerged, train with keep_pattern=True, or prune again."
            )
        return None


def _runs_sparse(planned: PlannedWeight) -> bool:
    return not planned.selection.is_dense and planned.structure.pattern != "dense"
