"""`warm_up`: do now what a model's first call would."""

import torch
from torch import nn

from ...api.packed import PackedWeight
from ...api.prepare import planned_of
from ...errors import InvalidValueError
from ...host.modes import unwatched
from ...host.progress import progress
from ...ops import dispatch
from ...ops.linear import LINEAR
from ...ops.planned import PlannedWeight
from ..layers import stock
from ..layers.mixins import SparseLayer, running
from .request import check_model


def warm_up(model: nn.Module | PackedWeight) -> None:
    """Pack every weight and compile the kernels of its product now, so that no request does."""
    if isinstance(model, PackedWeight):
        return _warm_up(planned_of(model))
    check_model("warm_up", model)
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, SparseLayer)]
    for name, layer in progress(layers, "warming up"):
        if stock.source(layer, "weight").is_meta:
            raise InvalidValueError(f"{name or 'the layer'} is on the meta device; load it first")
        _warm_up(running(layer)[0])


def _warm_up(planned: PlannedWeight) -> None:
    if planned.filter:
        return planned.load_kernels()
    with unwatched():
        x = torch.zeros(1, planned.shape[1], dtype=planned.dtype, device=planned.device)
        dispatch.apply(LINEAR, x, planned, None)  # a first call loads all that any row count needs
