"""How far one model's outputs are from another's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import ShapeError
from ...nn.example import padding
from ...nn.example.batches import LOGITS, TOKEN_STATES
from .variation import MOST_COLUMNS, Ranks, Variation

PART = 1 << 20  # numbers at a time
FEW_COLUMNS = 16
MOST_ROWS = 1024  # of a batch, that are compared with those of the other batches
BARRED = -9e3  # a score that both models put below this has been masked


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
    of_rows: Variation = field(default_factory=Variation)
    of_means: Variation = field(default_factory=Variation)  # over each text's tokens
    of_batches: Variation = field(default_factory=Variation)  # which needs no axis of samples
    of_columns: dict[int, Variation] = field(default_factory=lambda: defaultdict(Variation))
    ranks: Ranks = field(default_factory=Ranks)

    def add(self, found: Tensor, expected: Tensor, masks: Sequence[Tensor], name: str) -> None:
        """Add one batch's outputs, which have this name."""
        if found.shape != expected.shape:
            raise ShapeError(
                f"the model gives an output of shape {tuple(found.shape)}, and the reference "
                f"{tuple(expected.shape)}; compare two forms of one model"
            )
        if expected.ndim == 1:  # a score for each sample
            found, expected = found[:, None], expected[:, None]
        found, expected = _without_barred(found, expected, masks)
        self.has_logits = name.endswith(LOGITS)
        self.is_one_wide = expected.shape[-1] == 1 and expected.ndim < 4
        if expected.ndim > 3:  # an image, whose channels come second
            found, expected = found.movedim(1, -1), expected.movedim(1, -1)
        real = padding.real_rows(expected.shape[:-1], masks)
        real = torch.ones(expected.shape[:-1], dtype=torch.bool) if real is None else real.cpu()
        ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (found, expected))
        height = max(PART // max(ours.shape[1], 1), 1)
        for *parts, kept in zip(
            *(t.split(height) for t in (ours, theirs, real.flatten())), strict=True
        ):
            self._add_rows(*(part.to("cpu", torch.float64)[kept] for part in parts))
        if expected.numel():
            self._add_variation(found, expected, real.reshape(len(real), -1), name)

    def _add_variation(self, found: Tensor, expected: Tensor, real: Tensor, name: str) -> None:
        eps, step = torch.finfo(expected.dtype).eps, math.ceil(expected.shape[-1] / MOST_COLUMNS)
        ours, theirs = (
            each[..., ::step].to("cpu", torch.float64).reshape(*real.shape, -1)
            for each in (found, expected)
        )
        counts = real[..., None] & ~(ours.isneginf() & theirs.isneginf())
        ours, theirs = ours.where(counts, 0), theirs.where(counts, 0)
        for i in range(ours.shape[2]) if 1 < ours.shape[2] <= FEW_COLUMNS and step == 1 else ():
            own, wanted = ours[..., i, None], theirs[..., i, None]  # each may have its own unit
            self.of_columns[i].add(own, wanted, counts[..., i], eps)
        if self.has_logits and not self.is_one_wide:  # only their differences matter
            sizes = counts.sum(2, keepdim=True).clamp(min=1)
            ours, theirs = ((t - t.sum(2, keepdim=True) / sizes) * counts for t in (ours, theirs))
        self.of_rows.add(ours, theirs, real, eps)
        own, wanted, kept = (t.flatten(0, 1)[None, :MOST_ROWS] for t in (ours, theirs, real))
        self.of_batches.add(own, wanted, kept, eps)
        if name == TOKEN_STATES:
            lengths = real.sum(1).clamp(min=1)[:, None, None]
            own, wanted = (each.sum(1, keepdim=True) / lengths for each in (ours, theirs))
            self.of_means.add(own, wanted, real.any(1, keepdim=True), eps)
        if real.shape[1] == 1 and expected.shape[-1] <= 1 + self.has_logits:
            self.ranks.batches.append((ours[:, 0, -1], theirs[:, 0, -1]))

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

    @property
    def can_tell(self) -> bool:
        """Whether the reference varies, so that a broken model could be told from a good one."""
        return self.of_rows.share_lost() is not None

    def to_dict(self) -> dict[str, float | None]:
        """Each figure, or None where it does not apply or is not finite."""
        rows, size = self.rows or math.nan, self.squared_size or math.nan
        columns = [
            own for each in self.of_columns.values() if (own := each.share_lost()) is not None
        ]
        shares = [each.share_lost() for each in (self.of_rows, self.of_means, self.of_batches)]
        shares += [sum(columns) / len(columns)] if columns else []
        cosine, ranks = min(self._cosine(), 1.0), self.ranks.correlation()
        divergence = max(self.divergences / rows, 0.0) if self.has_logits else None
        lost = _worst(shares) if self.can_tell else None
        usual = divergence if self.has_logits else 1 - cosine
        losses = [usual, lost, None if ranks is None else 1 - ranks]
        figures = {
            "relative_error": self.squared_error and math.sqrt(self.squared_error / size),
            "cosine": cosine,
            "kl_divergence": divergence,
            "top1_agreement": self.agreements / rows if self.has_logits else None,
            "variance_lost": lost,
            "rank_correlation": ranks,
            "loss": _worst(losses) if self.can_tell else None,
        }
        return {k: v if v is not None and math.isfinite(v) else None for k, v in figures.items()}


def _without_barred(
    found: Tensor, expected: Tensor, masks: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Both, with -inf for each score of a place that is masked, or that is padding."""
    is_barred = (found == expected) & (expected < BARRED)
    if expected.ndim == 2 and (real := padding.real_rows(expected.shape, masks)) is not None:
        is_barred |= ~real.to(is_barred.device)
    if not is_barred.any():
        return found, expected
    return found.masked_fill(is_barred, -math.inf), expected.masked_fill(is_barred, -math.inf)


def _worst(losses: Sequence[float | None]) -> float:
    """The greatest of those that apply, or NaN if any is."""
    return float(np.max([each for each in losses if each is not None]))
