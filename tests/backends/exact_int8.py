"""Operands that int8 rounds to themselves, so that one lost, doubled or saturated term shows."""

import torch
import torch.nn.functional as F

from sparsekit.kernels.cpu.int8.column_blocks import depth_for


def whole_weight(mask, least=1):
    """Whole numbers of at least this size under a mask, with ±127 in each row that has any."""
    weight = torch.randint(least, 128, mask.shape) * (torch.randint(2, mask.shape) * 2 - 1) * mask
    if mask.numel():
        first = mask.int().argmax(1, keepdim=True)
        weight.scatter_(1, first, weight.gather(1, first).sign() * 127)
    return weight.float()


def whole_inputs(rows, n_in):
    """Whole numbers that span exactly 253 in each step, about a middle that differs by row."""
    x, depth = torch.randint(254, (rows, n_in)), depth_for(n_in)
    x[:, 1::depth], x[:, ::depth] = 0, 253
    return (x - torch.randint(254, (rows, 1))).float()


def assert_exact(y, x, weight, bias=None):
    """y may be off only by float32's rounding of the scales, and its own dtype's."""
    operands = [each.double() for each in (x, weight, bias) if each is not None]
    exact = F.linear(*operands)
    size = 255 * weight.double().abs().sum(1) + 1
    allowed = 1e-6 * size + torch.finfo(y.dtype).eps * exact.abs()
    assert ((y - exact).abs() <= allowed).all()
