"""Read a model's new tensors, and pack its layers' weights, before any of it is changed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...files.compact.scaled import Scaling
from ...files.stacks import ByLayers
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
from . import swap
from .decide import LayerPlan, decide_for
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
    reader: ByLayers,
    request: Request,
    summary: Summary,
) -> Staged:
    """Read the entry that is `wanted` for each of the model's tensors, and pack those that gain."""
    by_weight = {stock.source(site.layer, "weight"): site for site in found}
    size = sum(
        tensor.numel() * reader.entries[name].dtype.itemsize
        for tensor, name in wanted.items()
        if isinstance(tensor, nn.Parameter)
    )
    staged, releaser = Staged(model), pages.Releaser()
    for tensor, name in progress(list(wanted.items()), "loading"):
        if (site := by_weight.get(tensor)) is None:
            staged.add(tensor, _read(reader, name, tensor))
            continue
        entry = _entry_name(site, reader)
        options = request.for_site(site, size, reader.entries[entry].scaled if entry else None)
        _stage_layer(staged, site, tensor, name, reader, options, summary)
        releaser.count(tensor.numel() * reader.entries[name].dtype.itemsize)
    return staged


def _stage_layer(
    staged: Staged,
    site: Site,
    tensor: Tensor,
    name: str,
    reader: ByLayers,
    options: Options,
    summary: Summary,
) -> None:
    """Stage a layer whose weight is `tensor`, which the entry `name` fills."""
    is_shared, entry = aliases.is_in_shared_memory(tensor), _entry_name(site, reader) or name

    @functools.cache
    def values() -> Tensor:
        return _read(reader, name, tensor)

    @functools.cache
    def own() -> Tensor:
        """The layer's values. In the file, a head's may differ from its embedding's."""
        if reader.entries[entry].crc32 == reader.entries[name].crc32:
            return values()
        apart = reader.read(entry).to_dense().to(values().device, values().dtype)
        return values() if torch.equal(apart, values()) else apart

    is_as_stored = not is_shared and reader.entries[entry].dtype == reader.entries[name].dtype
    read = functools.partial(reader.matrix, entry) if is_as_stored else None
    device = torch.device("cpu") if tensor.is_meta else tensor.device
    matrix = stored_matrix(site, options, reader.entries[entry].scaled, read, device)
    decision, weight = decide_for(site, matrix or own(), options), None
    summary.add(site, decision)
    if isinstance(decision, LayerPlan) and decision.refusal is None:
        if decision.stays_in_place:
            staged.in_place.append((site, decision.options))
        else:
            weight = decision.parameter(site, summary.warned)
            staged.weights.append((site, weight))
    del matrix, decision
    if weight is None and own() is not values():
        staged.untied.append((site, swap.inherit(nn.Parameter(own(), False), tensor)))
    if is_shared or site.tied_to or weight is None:
        staged.add(tensor, values())


def stored_matrix(
    site: Site,
    options: Options,
    scaling: Scaling | None,
    read: Callable[[], Matrix | None] | None,
    device: torch.device,
) -> Matrix | None:
    """A file's matrix, if the layer can pack that as it is. Codes are then not rounded again."""
    if read is None or site.refusal_with(options) or site.stays_in_place(options):
        return None
    use = kinds.use_of(site.layer)
    if scaling is None:
        return read() if device.type == "cpu" and not (use.transposed or use.stride) else None
    if scaling != (options.quantize, use.transposed):
        return None
    if not isinstance(codes := read(), QuantizedMatrix):
        return None
    codes.filter = Filter.of(stock.held_weight(site.layer), use.stride) if use.stride else None
    return codes.to(device)


def _read(reader: ByLayers, name: str, like: Tensor) -> Tensor:
    """An entry's values, on the device and in the memory format of the tensor that they are for."""
    values = reader.read(name).to_dense().to("cpu" if like.is_meta else like.device)
    if aliases.is_in_shared_memory(like):
        values = values.to(like.dtype)
    return values.to(memory_format=torch.channels_last) if is_channels_last(like) else values


def weight_names(site: Site) -> list[str]:
    return [f"{name}.weight".lstrip(".") for name in site.layers]


def _entry_name(site: Site, reader: ByLayers) -> str | None:
    """The first of a weight's names under which the file has it."""
    stored = [name for name in weight_names(site) if name in reader.entries]
    return stored[0] if stored else None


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
