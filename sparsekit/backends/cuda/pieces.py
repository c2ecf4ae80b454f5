"""Cut a CSR matrix's rows into pieces for `kernels.gpu.csr`, on its own device."""

import torch
from torch import Tensor

PIECE = 128  # entries, at most


def cut(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' pieces; and for each row that was cut, one piece that spans its spare rows."""
    offsets, height = offsets.long(), len(offsets) - 1
    cuts = ((offsets.diff() + PIECE - 1) // PIECE).clamp(min=1)
    row = torch.repeat_interleave(cuts)
    within = torch.arange(len(row), device=offsets.device) - (cuts.cumsum(0) - cuts)[row]
    begins, is_cut = offsets[row] + PIECE * within, cuts[row] > 1
    targets = torch.where(is_cut, height + is_cut.cumsum(0) - 1, row)
    long = (cuts > 1).nonzero()[:, 0]
    return (
        _by_length(targets, begins, (offsets[row + 1] - begins).clamp(max=PIECE)),
        _by_length(long, height + cuts[long].cumsum(0) - cuts[long], cuts[long]),
    )


def _by_length(targets: Tensor, begins: Tensor, lengths: Tensor) -> Tensor:
    order = lengths.argsort(descending=True, stable=True)
    return torch.stack([each.int()[order] for each in (targets, begins, lengths)])
