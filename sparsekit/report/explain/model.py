"""The facts about a live model: which layers are converted, which would be, and why not."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...backends.registry import DENSE
from ...files import roles
from ...nn.convert import discovery, split_experts
from ...nn.convert.decide import LayerPlan, is_settled, plan_layer
from ...nn.convert.discovery import Site
from ...nn.convert.request import Request, last_request, positions_for
from ...nn.example.batches import Batch
from ...nn.example.observe import observe
from ...nn.graphs import layers as graph_layers
from ...nn.layers import kinds, shards, stock
from ...nn.layers.mixins import SparseLayer, options_of
from ...nn.tensor.weight import SparseWeight
from ...options import Options
from ...planning.probes import first_use
from ...pruning.targets import output_layers
from ...weights.matrix import FLOATS
from ...weights.memory import is_plain
from . import layers, time_model
from .time_model import Change, Times
from .weight import in_force


def facts(model: nn.Module, request: Request, example: Batch | None = None) -> dict[str, Any]:
    """The plan in force, if the model has one and only `rows` was given; else what would be."""
    with split_experts.split(model):
        return _facts(model, request, example)


def _facts(model: nn.Module, request: Request, example: Batch | None) -> dict[str, Any]:
    converted = [module for module in model.modules() if isinstance(module, SparseLayer)]
    has_plan = bool(converted) or (model in last_request and "rows" not in request.given)
    as_it_is, given = has_plan and request.is_only_rows, request.given
    if as_it_is:
        request = last_request.get(model, Request())
    linears = [layer for layer in converted if kinds.is_linear(layer)]
    own = options_of(linears[0]) if linears else Options()
    found = discovery.find(model, request.include, request.exclude)
    discovery.note_graph_network(model, found)
    if example is not None:
        request = dataclasses.replace(request, usages=observe(model, found, example))
    has_own_rows = example is not None or (request.usages is not None and "rows" not in given)
    rows = None if has_own_rows else own.updated(request.given).updated(given).rows
    size = discovery.dense_bytes(model.parameters())
    is_rehearsed = example is not None and time_model.has_room(model)

    described, changes, outputs = [], [], output_layers(model)
    for site in found:
        layer, layer_plan = _layer(site, request, size, rows, as_it_is)
        described.append(dataclasses.replace(layer, is_output=site.name in outputs))
        if is_rehearsed and layer_plan and layer.status == "to convert":
            changes.append(Change.of(site, layer_plan))
    notes = [
        layers.untying(site.name)
        for site, layer in zip(found, described, strict=True)
        if site.tied_to and layer.is_to_be_rounded
    ]
    call = "model = sparsekit.convert(model"
    summary = layers.summary(described, rows, left_out_of(model), request, call) | {"notes": notes}
    summary["graph_layers"] = [
        {"name": name, "class": type(layer).__name__, "status": _status(layer, why), "reason": why}
        for name, layer, why in graph_layers.found(model, request.covers)
    ]
    if example is not None:
        if is_rehearsed:
            times = time_model.time_both(model, found, changes, example, request.covers)
        else:
            times = _predicted(time_model.time_as_it_is(model, found, example), found, described)
        _add_times(summary, times, "measured" if is_rehearsed else "predicted")
    return summary


def _status(graph_layer: nn.Module, refusal: str | None) -> str:
    if isinstance(graph_layer, graph_layers.GraphLayer):
        return "converted"
    return "left" if refusal else "to convert"


def _layer(
    site: Site, request: Request, working_set: int, rows: tuple[int, ...] | None, as_it_is: bool
) -> tuple[layers.Layer, LayerPlan | None]:
    """A site's facts, at these row counts or else at those of the example, and any new plan."""
    layer, options = site.layer, request.for_site(site, working_set)
    refusal, uses = request.refusal_for(site, options), len(site.layers)
    share = 1.0 if rows is None else site.share  # an example's calls have been counted
    if rows is None:
        usage = (request.usages or {}).get(site.name)
        rows, uses = (
            ((usage.usual_rows,), usage.calls.total()) if usage and usage.calls else ((), 0)
        )
    elif site.kind.is_convolution:
        rows = positions_for(rows)
    named = layers.Layer(
        site.name, uses, "left", refusal, is_convolution=site.kind.is_convolution, share=share
    )
    if not is_analysable(layer) or stock.held_weight(layer).is_meta:
        return named, None
    if options.quantize:
        first_use.probe_floats(stock.held_weight(layer), options)
    is_free = not (refusal or site.tied_to)
    named = dataclasses.replace(named, could_use_zeros=is_free)
    if isinstance(layer, SparseLayer) and (as_it_is or refusal or is_settled(site, options)):
        estimator, selection, options, refusal = in_force(layer)
        if site.stays_in_place(options):  # a plain weight is then what was intended
            refusal = None
        is_dense = refusal is not None and not estimator.problem.format.is_quantized
        status = "dense for now" if is_dense else "converted"
        named = dataclasses.replace(named, status=status, reason=refusal)
        return named.planned(estimator, selection, options, rows, layer.nbytes), None
    if refusal:  # it is still analysed, for its share of the time
        options = _as_stock(options)
    layer_plan = plan_layer(site, stock.current_weight(layer), options)
    if not refusal:
        status = "left" if layer_plan.refusal else "to convert"
        named = dataclasses.replace(named, status=status, reason=layer_plan.refusal)
        if layer_plan.refusal and layer_plan.selection.backends != (DENSE,):
            layer_plan = plan_layer(site, stock.current_weight(layer), _as_stock(options))
    return named.planned(
        layer_plan.estimator, layer_plan.selection, layer_plan.options, rows
    ), layer_plan


def _as_stock(options: Options) -> Options:
    return Options(options.rows, DENSE.name, working_set=options.working_set)


def is_analysable(layer: nn.Module) -> bool:
    """Whether its weight is a matrix, or a convolution's, that a plan could be made for."""
    weight = stock.held_weight(layer)
    is_usual = isinstance(weight, SparseWeight) or is_plain(weight)
    if not is_usual or kinds.missing_kernel(layer):
        return False
    return weight.ndim == kinds.kind_of(layer).dimensions and weight.dtype in FLOATS


def _predicted(now: Times, found: Sequence[Site], described: Sequence[layers.Layer]) -> list[Times]:
    """The stock and the converted times, from each layer's present time and its predicted gain."""
    stock_times, planned_times = dict(now.sites), dict(now.sites)
    for site, layer in zip(found, described, strict=True):
        for plan in layer.plans:
            gain = plan["stock_seconds"] / plan["seconds"]
            if isinstance(site.layer, SparseLayer):
                stock_times[site.name] *= gain
            else:
                planned_times[site.name] /= gain
    rest = now.whole - sum(now.sites.values())
    return [Times(rest + sum(each.values()), each) for each in (stock_times, planned_times)]


def _add_times(summary: dict[str, Any], times: Sequence[Times], basis: str) -> None:
    before, after = times
    summary["whole_model"] |= {
        "stock_seconds": before.whole,
        "seconds": after.whole,
        "speedup": before.whole / after.whole,
        "basis": basis,
    }
    for layer in summary["layers"]:
        own = before.sites[layer["name"]]
        layer["time_share"] = own / before.whole
        layer["stock_seconds"], layer["seconds"] = own, after.sites[layer["name"]]


def _own_bytes(tensor: Tensor) -> int:
    return shards.local(tensor).numel() * tensor.element_size()


def left_out_of(model: nn.Module, size_of: Callable[[Any], int] = _own_bytes) -> dict[str, int]:
    """The bytes of each kind of weight that no plan is made for."""
    held: dict[str, set[nn.Parameter]] = defaultdict(set)
    for module in model.modules():
        if isinstance(module, parametrize.ParametrizationList):
            continue
        if not kinds.is_layer(module):
            held[_role_of(module)].update(module.parameters(recurse=False))
        elif kinds.missing_kernel(module):
            held[roles.CONVOLUTIONS].add(stock.source(module, "weight"))
    real = {kind: [t for t in own if not nn.parameter.is_lazy(t)] for kind, own in held.items()}
    sizes = {kind: sum(size_of(t) for t in own if t.ndim > 1) for kind, own in real.items()}
    return {kind: size for kind, size in sizes.items() if size}


def _role_of(module: nn.Module) -> str:
    if discovery.is_table(module):
        return roles.EMBEDDINGS
    return roles.ATTENTION if isinstance(module, nn.MultiheadAttention) else roles.OTHERS
