"""Ctrl-C, or a call from another thread, at each line of a change to a model."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.pytorch_utils import Conv1D

import sparsekit as sk
from sparsekit.nn.layers.mixins import SparseLayer

from ...helpers import pruned_linear

X = torch.linspace(-1, 1, 16).view(2, 8)
WATCHED = tuple(
    str(Path(sk.__file__).parent / "nn" / f"{name}.py")
    for name in (
        "convert/swap",
        "convert/run",
        "convert/restore",
        "convert/checkpoint",
        "layers/mixins",
        "tensor/storage",
        "layers/optimizers",
    )
)


class Mask(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.eye(8))

    def forward(self, weight):
        return weight * self.mask


def build(masks=True):
    """A tie, a transposed layer, and both kinds of mask."""
    torch.manual_seed(0)
    model = nn.Sequential(*(pruned_linear(8, 8) for _ in range(2)), Conv1D(8, 8))
    model[1].weight = model[0].weight
    if masks:
        model.append(prune.identity(prune.identity(pruned_linear(8, 8), "weight"), "bias"))
        model.append(parametrize.register_parametrization(nn.Linear(8, 8), "weight", Mask()))
    return model


def converted(masks=False):
    return sk.convert(build(masks), backend="numba_bitmask_gemm", keep_pattern=True)


def at_each_line(action, change):
    """Run `change`, calling `action` before each line of ours, as a signal or a thread could."""

    def trace(frame, event, _):
        if frame.f_code.co_filename not in WATCHED:
            return None
        is_with = event == "line" and frame.f_lineno in with_lines(frame.f_code.co_filename)
        if event in ("call", "line") and not is_with:
            action()
        return trace

    sys.settrace(trace)
    try:
        change()
    finally:
        sys.settrace(None)


def with_lines(path, found={}):  # noqa: B006
    """A trace also stops as a `with` block is left, where Python delivers no signal."""
    if path not in found:
        lines = Path(path).read_text().splitlines()
        found[path] = {i for i, line in enumerate(lines, 1) if line.lstrip().startswith("with ")}
    return found[path]


def written_and_called(model):
    model[0].weight.data.mul_(1)
    model(X)


CHANGES = {
    "convert": (build, lambda model: sk.convert(model, backend="numba_bitmask_gemm")),
    "convert again": (converted, lambda model: sk.convert(model, backend="numba_bitmask_gemv")),
    "restore": (converted, sk.restore),
    "to": (converted, lambda model: model.to("cpu")),
    "a write": (converted, written_and_called),
}


def assert_whole(model, expected):
    torch.testing.assert_close(model(X), expected)
    assert model[1].weight is model[0].weight
    model(X).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def interrupted_runs(make, change):
    """Yield a model for each point at which `change` can be interrupted."""
    for point in itertools.count():
        model, lines = make(), itertools.count()

        def interrupt(lines=lines, point=point):
            if next(lines) == point:
                raise KeyboardInterrupt

        try:
            at_each_line(interrupt, lambda model=model: change(model))
        except KeyboardInterrupt:
            assert torch.is_grad_enabled()
            yield model
        else:
            assert next(lines) <= point, "the interrupt was swallowed"
            assert point > 20
            return


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_ctrl_c_leaves_a_model_that_works_and_can_be_finished(name):
    make, change = CHANGES[name]
    expected = make()(X)
    for model in interrupted_runs(make, change):
        assert_whole(model, expected)
        change(model)
        assert_whole(model, expected)
        assert all(isinstance(layer, SparseLayer) for layer in model) == (name != "restore")


@pytest.mark.slow
def test_ctrl_c_in_load_leaves_the_old_model_or_the_new_one(tmp_path):
    other = build(masks=False)
    for parameter in other.parameters():
        parameter.data *= 2
    sk.save(other, path := tmp_path / "other.safetensors")
    old, new, seen = build(masks=False)(X), other(X), set()
    runs = interrupted_runs(
        lambda: build(masks=False), lambda model: sk.load(model, path, backend="numba_bitmask_gemm")
    )
    for model in runs:
        seen.add(is_new := torch.allclose(model(X), new))
        assert_whole(model, new if is_new else old)
    assert seen == {False, True}


@pytest.mark.parametrize("name", ["convert", "convert again", "restore", "to"])
def test_a_call_at_any_line_gets_the_right_answer(name):
    make, change = CHANGES[name]
    expected, model, answers = copy.deepcopy(build(masks=False))(X), make(), []
    if name == "convert":
        expected = build()(X)

    def call():
        with torch.no_grad():
            answers.append(model(X))

    at_each_line(call, lambda: change(model))
    assert len(answers) > 20
    torch.testing.assert_close(answers, [expected] * len(answers))
