"""The facts about a live model: which layers are converted, which would be, and why not."""

import dataclasses
from collections import defaultdict
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ..files import roles
from ..host import torch_private
from ..nn import discovery, stock
from ..nn.discovery import Site
from ..nn.layers import SparseLayer, options_of
from ..nn.verdict import Request, is_settled, judge, last_request
from ..nn.weight import SparseWeight
from ..options import Options
from ..weights.matrix import FLOATS
from ..weights.memory import is_plain
from . import layers
from .weight import in_force

_KINDS = {
    roles.EMBEDDINGS: (nn.Embedding, nn.EmbeddingBag),
    roles.CONVOLUTIONS: (torch_private.Convolution,),
    roles.ATTENTION: (nn.MultiheadAttention,),
}


def facts(model: nn.Module, request: Request) -> dict[str, Any]:
    """The plan in force, if the model has one and only `rows` was given; else what would be."""
    converted = [module for module in model.modules() if isinstance(module, SparseLayer)]
    has_plan = bool(converted) or (model in last_request and "rows" not in request.given)
    as_it_is, given = has_plan and request.is_only_rows, request.given
    if as_it_is:
        request = last_request.get(model, Request())
    own = options_of(converted[0]) if converted else Options()
    rows = own.updated(request.given).updated(given).rows
    size = discovery.dense_bytes(model.parameters())
    found = discovery.find(model, request.include, request.exclude)
    described = [_layer(site, request, size, rows, as_it_is) for site in found]
    code = request.as_code("model = sparsekit.convert(model")
    notes = [
        layers.untying(site.name)
        for site, layer in zip(found, described, strict=True)
        if site.tied_to and layer.is_to_be_rounded
    ]
    return layers.summary(described, rows, _left_out(model), code) | {"notes": notes}


def _layer(
    site: Site, request: Request, working_set: int, rows: tuple[int, ...], as_it_is: bool
) -> layers.Layer:
    layer, options = site.layer, request.for_layer(site.layer, working_set)
    refusal = site.refusal_now(options)
    named = layers.Layer(site.name, len(site.layers), "left", refusal)
    if not _is_readable(stock.source(layer, "weight")):
        return named
    if isinstance(layer, SparseLayer) and (as_it_is or refusal or is_settled(site, options)):
        estimator, selection, options, refusal = in_force(layer)
        if site.stays_in_place(options):  # a plain weight is then what was intended
            refusal = None
        is_dense = refusal is not None and not estimator.problem.format.is_quantized
        status = "dense for now" if is_dense else "converted"
        named = dataclasses.replace(named, status=status, reason=refusal)
        return named.planned(estimator, selection, options, rows, layer.nbytes)
    if refusal:  # it is still analysed, for its share of the time
        options = Options(rows, "dense", working_set=options.working_set)
    verdict = judge(site, stock.current_parameter(layer, "weight"), options)
    if not refusal:
        status = "left" if verdict.refusal else "to convert"
        named = dataclasses.replace(named, status=status, reason=verdict.refusal)
    return named.planned(verdict.estimator, verdict.selection, options, rows)


def _is_readable(weight: Any) -> bool:
    is_usual = isinstance(weight, SparseWeight) or is_plain(weight)
    return is_usual and weight.ndim == 2 and weight.dtype in FLOATS and not weight.is_meta


def _left_out(model: nn.Module) -> dict[str, int]:
    """The bytes of each kind of weight that is no linear layer's."""
    held: dict[str, set[nn.Parameter]] = defaultdict(set)
    for module in model.modules():
        if not (stock.is_linear(module) or isinstance(module, parametrize.ParametrizationList)):
            kinds = (kind for kind, classes in _KINDS.items() if isinstance(module, classes))
            held[next(kinds, roles.OTHERS)].update(module.parameters(recurse=False))
    sizes = {kind: discovery.dense_bytes(own, least_dimensions=2) for kind, own in held.items()}
    return {kind: size for kind, size in sizes.items() if size}
