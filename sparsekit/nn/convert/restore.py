"""`restore`: give a converted model its stock layers and parameters back."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...host.concurrency import complete
from ...host.modes import unwatched
from ..frozen import compiling, folding, loading
from ..graphs import layers as graph_layers
from ..layers import attention, embedding, optimizers, shards
from ..layers.encoders import without_nesting
from ..layers.mixins import SparseLayer
from ..tensor.trainable import is_meant_to_train, is_training_called_off, let_train, resume_training
from ..tensor.weight import SparseWeight
from . import split_experts, swap
from .request import Model, check_model, last_request


def restore(model: Model) -> Model:
    """Put stock layers with equal weights back, in place. A bare layer comes back replaced.

    A quantised layer becomes a float one with the rounded values. It can be trained again, as can
    a frozen model.
    """
    check_model("restore", model)
    if isinstance(model, SparseLayer):
        model = swap.successor(model)
    trains = not is_training_called_off(model)
    for part in (compiling, folding, embedding, attention, graph_layers):
        part.remove(model)
    places: dict[SparseWeight, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, SparseWeight):
                places[weight].append((module, name))
    with without_nesting(model):
        while places:
            make_plain(*places.popitem())
        for weight in model.parameters():
            if isinstance(shards.local(weight), SparseWeight):
                make_shard_plain(weight)
        for module in model.modules():
            if isinstance(module, SparseLayer):
                make_stock(module)
    resume_training(model, trains)
    split_experts.join(model)
    loading.allow(model)
    last_request.pop(model, None)
    return model


def stock_class(layer: Any) -> type:
    kind = layer._stock
    if parametrize.is_parametrized(layer):  # torch has put a subclass with properties on top
        return type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    return kind


def make_stock(layer: Any) -> None:
    """Give a sparse layer its stock class back."""
    kind = stock_class(layer)

    def commit() -> None:
        optimizers.set_keep_pattern(layer, False)
        SparseLayer._follow_weight(layer)
        layer.__class__ = kind
        shards.follow_class(layer)
        vars(layer).pop("_options", None)
        vars(layer).pop("_use", None)

    complete(commit)


def make_plain(weight: SparseWeight, places: list[tuple[nn.Module, str]]) -> None:
    """Put one ordinary Parameter in all the places that hold a packed weight."""
    with unwatched():
        ordinary = swap.inherit(nn.Parameter(weight.backing.surrender()), weight)

    def commit() -> None:
        for module, name in places:
            module._parameters.update({name: ordinary})
        swap.retire(weight)

    complete(commit)


def make_shard_plain(sharded: Tensor) -> None:
    """Put an ordinary tensor in the place of a DTensor's packed shard."""
    is_trained = is_meant_to_train(sharded)
    with unwatched():
        shard = shards.local(sharded).backing.surrender()

    def commit() -> None:
        shards.set_local(sharded, shard)
        let_train(sharded, is_trained)

    complete(commit)
