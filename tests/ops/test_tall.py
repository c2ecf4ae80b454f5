"""The dense kernel for very many rows, and its gradients."""

import pytest
import torch
import torch.nn.functional as F

from sparsekit.kernels.cpu.dense import tall as kernels
from sparsekit.ops import tall

from ..helpers import small_integers, threads
from ..kernels.targets import pose_as
from .test_kernels import TARGETS


@pytest.fixture(autouse=True)
def always_pays(monkeypatch):
    monkeypatch.setattr(tall, "_pays", lambda *_: True)


def operands(rows, n_in, n_out, dtype=torch.float32):
    shapes = (*rows, n_in), (n_out, n_in), (n_out,)
    return [small_integers(shape, dtype).requires_grad_() for shape in shapes]


def assert_exact(*given):
    y, expected = tall.linear(*given), F.linear(*given)
    grad, leaves = small_integers(y.shape, y.dtype), [each for each in given if each is not None]
    assert torch.equal(y, expected)
    both = (torch.autograd.grad(each, leaves, grad) for each in (y, expected))
    assert all(map(torch.equal, *both))


@pytest.mark.parametrize("team", [1, 2, 7])
@pytest.mark.parametrize("rows", [1, 95, 97, 1000])
def test_any_number_of_rows_and_threads(rows, team):
    with threads(team):
        assert_exact(*operands([rows], 33, 70))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_every_width_on_every_target(target, dtype, monkeypatch):
    pose_as(TARGETS[target], monkeypatch)
    for n_out in [*range(1, 70), 100, 129, 300]:
        assert_exact(*operands([kernels.BLOCK * 2 + 5], 1 + n_out * 7 % 83, n_out, dtype))


def test_a_stack_a_view_and_no_bias():
    x, weight, _ = operands([5, 60], 12, 9)
    assert_exact(x.transpose(0, 1), weight.T.contiguous().T, None)


def test_a_nan_stays_in_its_row():
    x, weight, bias = (each.detach() for each in operands([200], 12, 21))
    x[101, 3] = torch.nan
    assert tall.linear(x, weight, bias).isnan().any(1).nonzero().tolist() == [[101]]


def test_second_derivatives():
    assert torch.autograd.gradgradcheck(tall.linear, operands([7], 3, 2, torch.float64))
