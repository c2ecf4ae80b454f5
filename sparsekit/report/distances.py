"""How far one model's outputs are from another's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InvalidValueError, ShapeError
from ..host import nested
from ..nn.batches import unpadded

LOGITS = "logits"
MAIN_OUTPUTS = (LOGITS, "start_logits", "sentence_embedding", "last_hidden_state")
PART = 1 << 20  # numbers at a time


def main_output(result: Any) -> tuple[str, Tensor]:
    """The name and the value of the tensor that a model is there to give."""
    named = result if isinstance(result, Mapping) else {}
    for name in MAIN_OUTPUTS:
        if isinstance(named.get(name), Tensor):
            return name, named[name]
    for leaf in nested.leaves(list(named.values()) if named else result):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 0:
            return "output", leaf
    raise InvalidValueError(
        f"the model returned a {type(result).__name__} with no tensor of floats in it; wrap it in "
        "a module that returns the tensor to compare"
    )


@dataclass
class Distance:
    """Sums over rows. A row is one token's or one sample's output, and padding has none."""

    rows: int = 0
    squared_error: float = 0.0
    squared_size: float = 0.0
    cosines: float = 0.0
    divergences: float = 0.0
    agreements: int = 0
    has_logits: bool = False
    is_one_wide: bool = False  # so that a row's cosine would tell only its sign
    own_squared_size: float = 0.0

    def add(
        self, found: Tensor, expected: Tensor, masks: Sequence[Tensor], is_logits: bool
    ) -> None:
        if found.shape != expected.shape:
            raise ShapeError(
                f"the model gives an output of shape {tuple(found.shape)}, and the reference "
                f"{tuple(expected.shape)}; compare two forms of one model"
            )
        self.has_logits, self.is_one_wide = is_logits, expected.shape[-1] == 1 and expected.ndim < 4
        ours, theirs = (self._rows(each, masks) for each in (found, expected))
        height = max(PART // max(ours.shape[1], 1), 1)
        for part, wanted in zip(ours.split(height), theirs.split(height), strict=True):
            self._add_rows(part.to("cpu", torch.float64), wanted.to("cpu", torch.float64))

    def _rows(self, output: Tensor, masks: Sequence[Tensor]) -> Tensor:
        if output.ndim > 3:  # an image, whose channels come second
            output = output.movedim(1, -1)
        return unpadded(output, masks)

    def _add_rows(self, found: Tensor, expected: Tensor) -> None:
        self.rows += len(found)
        if self.has_logits:
            self._add_logits(found, expected)
        is_barred = found.isneginf() & expected.isneginf()  # a choice that both models rule out
        found, expected = found.where(~is_barred, 0), expected.where(~is_barred, 0)
        self.squared_error += float((found - expected).square().sum())
        self.squared_size += float(expected.square().sum())
        self.own_squared_size += float(found.square().sum())
        cosines = F.cosine_similarity(found, expected, eps=1e-300)
        self.cosines += float(cosines.where((found != expected).any(1), 1).sum())

    def _add_logits(self, found: Tensor, expected: Tensor) -> None:
        if self.is_one_wide:  # a lone logit is that of yes against no
            found, expected = F.pad(found, (0, 1)), F.pad(expected, (0, 1))
        chances = expected.softmax(1)
        gaps = (expected.log_softmax(1) - found.log_softmax(1)).where(chances > 0, 0)
        self.divergences += float((chances * gaps).sum())
        self.agreements += int((found.argmax(1) == expected.argmax(1)).sum())

    def _cosine(self) -> float:
        """The mean of the rows', or where each is one number, that of all of them together."""
        sizes = self.squared_size, self.own_squared_size
        if self.is_one_wide and all(sizes):
            return (sum(sizes) - self.squared_error) / (2 * math.sqrt(math.prod(sizes)))
        return self.cosines / (self.rows or math.nan)

    def to_dict(self) -> dict[str, float | None]:
        """Each figure, or None where it does not apply or is not finite."""
        rows, size = self.rows or math.nan, self.squared_size or math.nan
        figures = {
            "relative_error": self.squared_error and math.sqrt(self.squared_error / size),
            "cosine": min(self._cosine(), 1.0),
            "kl_divergence": max(self.divergences / rows, 0.0) if self.has_logits else math.nan,
            "top1_agreement": self.agreements / rows if self.has_logits else math.nan,
        }
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}
