"""Read a model's new tensors, and pack its layers' weights, before any of it is changed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...files.archive import Item
from ...host import pages
from ...host.progress import progress
from ...options import Options
from ...weights.filters import Filter, is_channels_last
from ...weights.formats.quantized import QuantizedMatrix
from ...weights.matrix import Matrix
from ...weights.memory import check_memory, is_plain
from ..layers import kinds, stock
from ..tensor import aliases
from ..tensor.weight import SparseWeight
from . import decide, swap
from .decide import LayerPlan, Unplanned
from .discovery import Site
from .request import Request
from .summary import Summary


@dataclass
class Staged:
    """All that has been read from the file, ready to go into the model."""

    model: Any
    values: dict[Tensor, Tensor] = field(default_factory=dict)  # for tensors that have memory
    successors: dict[Tensor, Tensor] = field(default_factory=dict)  # for those that have none
    weights: list[tuple[Site, SparseWeight]] = field(default_factory=list)
    untied: list[tuple[Site, nn.Parameter]] = field(default_factory=list)  # heads that stay plain
    in_place: list[tuple[Site, Options]] = field(default_factory=list)

    def add(self, tensor: Tensor, values: Tensor) -> None:
        if not tensor.is_meta:
            if is_plain(tensor):
                check_memory("a tensor of the model", tensor)
            self.values[tensor] = values
        elif isinstance(tensor, nn.Parameter):
            self.successors[tensor] = swap.inherit(nn.Parameter(values, False), tensor)
        else:
            self.successors[tensor] = values

    def commit(self) -> None:
        """Change the model. If this is interrupted, calling it again does the rest."""
        for tensor, values in self.values.items():
            _fill(tensor, values)
        self.values.clear()
        swap.replace_tensors(self.model, self.successors)
        for tensor in self.successors:
            swap.retire(tensor)
        for site, own in self.untied:
            for layer in site.modules:
                layer._parameters["weight"] = own
        for site, options in self.in_place:
            swap.make_sparse_in_place(site, options)
        while self.weights:
            site, weight = self.weights[-1]
            is_packed = weight.backing.planned is not None  # if not, it was filled in place
            self.model = swap.install(self.model, site, weight, with_values=is_packed)
            torch.autograd.graph.increment_version(stock.source(site.layer, "weight"))
            self.weights.pop()


def stage(
    model: nn.Module,
    found: list[Site],
    wanted: dict[Tensor, str],
    items: dict[str, Item],
    request: Request,
    summary: Summary,
) -> Staged:
    """Read the item that is `wanted` for each of the model's tensors, and pack those that gain."""
    by_weight = {stock.source(site.layer, "weight"): site for site in found}
    size = sum(items[name].nbytes for t, name in wanted.items() if isinstance(t, nn.Parameter))
    staged, releaser = Staged(model), pages.Releaser()
    for tensor, name in progress(list(wanted.items()), "loading"):
        item = items[name]
        if (site := by_weight.get(tensor)) is None:
            staged.add(tensor, _read(item, tensor))
            continue
        own = next((items[each] for each in weight_names(site) if each in items), None)
        options = request.for_site(site, size, own.scaled if own else None)
        _stage_layer(staged, site, tensor, item, own or item, options, summary)
        releaser.count(item.nbytes)
    return staged


def _stage_layer(
    staged: Staged,
    site: Site,
    tensor: Tensor,
    item: Item,
    own: Item,
    options: Options,
    summary: Summary,
) -> None:
    """Stage a layer whose weight is `tensor`, which `item` fills.

    `own` is stored under the layer's name. In the file, a head's may differ from its embedding's.
    """
    values = functools.cache(lambda: _read(item, tensor))

    @functools.cache
    def own_values() -> Tensor:
        if own.crc32 == item.crc32:
            return values()
        apart = own.read().to_dense().to(values().device, values().dtype)
        return values() if torch.equal(apart, values()) else apart

    is_shared, weight = aliases.is_in_shared_memory(tensor), None
    stored = own if own.dtype == item.dtype and not is_shared else None
    device = torch.device("cpu") if tensor.is_meta else tensor.device
    plan = plan_stored(site, options, stored, own_values, device, summary)
    if plan and plan.stays_in_place:
        staged.in_place.append((site, plan.options))
    elif plan:
        weight = plan.pack(site, summary.warned)
        staged.weights.append((site, weight))
    del plan
    if weight is None and own_values() is not values():
        staged.untied.append((site, swap.inherit(nn.Parameter(own_values(), False), tensor)))
    if is_shared or site.tied_to or weight is None:
        staged.add(tensor, values())


def plan_stored(
    site: Site,
    options: Options,
    item: Item | None,
    values: Callable[[], Tensor],
    device: torch.device,
    summary: Summary,
) -> LayerPlan | None:
    """The plan for a layer that is to get a file's values, or None if it is not to be converted.

    `values` is called only if the layer cannot pack `item` as that is stored.
    """
    refusal = site.refusal_with(options)
    if refusal is None and stock.is_masked(site.layer):
        refusal = "it has a pruning mask, which convert would fold in"
    if refusal:
        summary.add(site, Unplanned(refusal))
        return None
    plan = decide.plan_layer(site, _matrix(site, options, item, device) or values(), options)
    summary.add(site, plan)
    return None if plan.refusal else plan


def _matrix(site: Site, options: Options, item: Item | None, device: torch.device) -> Matrix | None:
    """A file's matrix, if the layer can pack that as it is. Codes are then not rounded again."""
    if not (item and item.matrix) or site.stays_in_place(options):
        return None
    use = kinds.use_of(site.layer)
    if item.scaled is None:
        is_as_stored = device.type == "cpu" and not (use.transposed or use.stride)
        return item.matrix() if is_as_stored else None
    if item.scaled != (options.quantize, use.transposed):
        return None
    if not isinstance(codes := item.matrix(), QuantizedMatrix):
        return None
    codes.filter = Filter.of(stock.held_weight(site.layer), use.stride) if use.stride else None
    return codes.to(device)


def _read(item: Item, like: Tensor) -> Tensor:
    """An item's values, on the device and in the memory format of the tensor that they are for."""
    values = item.read().to_dense().to("cpu" if like.is_meta else like.device)
    if aliases.is_in_shared_memory(like):
        values = values.to(like.dtype)
    return values.to(memory_format=torch.channels_last) if is_channels_last(like) else values


def weight_names(site: Site) -> list[str]:
    return [f"{name}.weight".lstrip(".") for name in site.layers]


def _fill(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor new values. It stays the same object, so that an optimiser goes on working."""
    is_writable = not tensor.is_inference() and 0 not in tensor.stride()
    if tensor.dtype == values.dtype and is_writable:
        with torch.no_grad():
            tensor.copy_(values)
    elif aliases.is_in_shared_memory(tensor) and tensor.is_inference():
        with torch.inference_mode():
            tensor.copy_(values)
    else:
        tensor.grad, tensor.data = None, values
