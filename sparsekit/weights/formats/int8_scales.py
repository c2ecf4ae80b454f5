"""Choose the scale of each row of an int8 weight.

A row's largest size becomes code 127. That leaves 0.4% of play either way, which is used for one
kind of weight: one with *steady* columns, which hold nearly the same value in every row. Training
gives such columns huge inputs, whose rounding errors then outweigh all the others. The output
layers of the GPT-2 family are like this, and docs/int8.md has what the play gains for them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_CODE = 127
SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal

SAMPLED_ROWS, FEWEST_ROWS = 512, 64  # with fewer, a column could look steady by chance
STEADY = 8  # a steady column's spread is this many times below the usual one, and below its mean
STEADIEST = 256  # none counts as steadier than this
MOST_STEADY = 8
TRIES = 16
UNALIGNED = 0.1  # how far the inputs of steady columns are taken to vary apart from each other


class Steady(NamedTuple):
    columns: Tensor
    inputs: Tensor  # a guess at each one's input: against its spread, with the sign of its mean


def plain_scales(largest: Tensor) -> Tensor:
    """The scales of rows with these largest sizes. That of an empty row is zero."""
    scales = (largest / LARGEST_CODE).clamp(min=SMALLEST_SCALE)
    # Next to float32's limit, the division may round up so far that the largest code overflows.
    smaller = scales.nextafter(torch.zeros_like(scales))
    return torch.where((scales * LARGEST_CODE).isinf(), smaller, scales) * (largest > 0)


def in_steps(values: Tensor, scales: Tensor) -> Tensor:
    """The values as multiples of their scales, before rounding."""
    return values / scales.clamp(min=SMALLEST_SCALE)


def steady_columns(weight: Tensor) -> Steady | None:
    """The steadiest columns of a dense weight, or None if it has no steady one."""
    if len(weight) < FEWEST_ROWS or weight.shape[1] == 0:
        return None
    sample = weight[:: max(len(weight) // SAMPLED_ROWS, 1)]
    # By Chebyshev's inequality, under 16 of a steady column's samples lack the sign of its mean.
    if sample[:FEWEST_ROWS].sign().sum(0).abs().max() < FEWEST_ROWS - 2 * 16:
        return None
    sample = sample.cpu().float()
    means = sample.mean(0)
    spreads = (sample - means).square_().mean(0).sqrt()
    usual = spreads.median()
    columns = spreads.argsort()
    columns = columns[(spreads * STEADY < means.abs().minimum(usual))[columns]][:MOST_STEADY]
    if len(columns) == 0:
        return None
    steadiness = (usual / spreads[columns]).clamp(max=STEADIEST)
    return Steady(columns, means[columns].sign() * steadiness)


def scales_for(rows: Tensor, largest: Tensor, steady: Steady) -> Tensor:
    """The scales of some rows of a weight with steady columns.

    Each is the plain scale of a largest size that the dtype can hold, and a row that its plain
    scale rounds exactly keeps that. So rounded values are always rounded to themselves.
    """
    plain, dtype, rows = plain_scales(largest), rows.dtype, rows.cpu().float()
    play = torch.linspace(-0.49, 0.49, TRIES, dtype=torch.float32, device="cpu")
    sizes = (largest[:, None] * (1 + play / LARGEST_CODE)).to(dtype).float()
    tries = torch.cat([plain[:, None], plain_scales(sizes)], 1)
    steps = in_steps(rows[:, None, steady.columns], tries[..., None])
    errors = (steps - steps.round()) * steady.inputs
    harm = errors.sum(2).square() + UNALIGNED * errors.square().sum(2)
    is_whole_range = in_steps(largest[:, None], tries).round() == LARGEST_CODE
    is_finite = (tries * LARGEST_CODE).to(dtype).isfinite()
    best = harm.where(is_whole_range & is_finite, torch.inf).argmin(1, keepdim=True)
    rounded = (in_steps(rows, plain[:, None]).round_() * plain[:, None]).to(dtype)
    return torch.where((rounded == rows).all(1), plain, tries.gather(1, best)[:, 0])
