"""One warning when zeros are lost. Any other warning fails a test."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.weights.synthetic import pruned

from ...helpers import assert_sparse, mlp
from ..convert.test_conversion import by_hook, by_sparsifier

X = torch.ones(2, 256)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(X).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("mask", [by_hook, by_sparsifier])
def test_training_after_masks_were_folded_in(mask):
    mask(model := mlp(0.0))
    sk.convert(model)
    with pytest.warns(sk.SparsekitWarning, match="mask was folded in.*keep_pattern=True") as caught:
        train(model)
    assert len(caught) == 1


def test_a_lightly_masked_layer_that_ran_dense_warns_too():
    linear = prune.l1_unstructured(torch.nn.Linear(256, 8), "weight", 0.005)
    with pytest.warns(sk.SparsekitWarning, match="from 0.5% to 0.0% zeros"):
        train(sk.SparseLinear.from_linear(linear))


def test_with_keep_pattern_there_is_nothing_to_warn_of():
    by_hook(model := mlp(0.0))
    train(sk.convert(model, keep_pattern=True))
    assert_sparse(model, 3)


@pytest.mark.parametrize("options", [{}, {"backend": "numba"}, {"keep_pattern": True}])
@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_merged_adapter(duplicate, options):
    model = duplicate(sk.convert(mlp(), **options))
    for layer in model[::2]:
        layer.weight.data += torch.rand(256, 2) @ torch.rand(2, 256) / 100
    with pytest.warns(sk.SparsekitWarning, match="left a layer dense.*LoRA") as caught:
        model(X), model(X)
    assert [each.filename for each in caught] == [__file__]


def test_writes_that_keep_a_layer_sparse_are_quiet():
    model = sk.convert(mlp())
    model.load_state_dict(mlp(0.8).state_dict())
    model[0].weight.data = pruned((256, 256), 0.7)
    model.half()(X.half())
    assert_sparse(model, 3)


def test_converting_again_after_a_merge_warns_too():
    model = sk.convert(mlp())
    model[0].weight.data += 1
    with pytest.warns(sk.SparsekitWarning, match="left a layer dense"):
        sk.convert(model, rows=1)
