"""`save` and `load`: a model's tensors in the compact format."""

import os
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from ...errors import InvalidValueError, UnsupportedError, naming_lack_of_memory
from ...files.archive import Item, some
from ...files.compact.file import Reader, Writer, check_storable, open_compact
from ...files.compact.scaled import Scaling
from ...files.reading import checked_path
from ...files.stacks import by_layers, part_name
from ...host import pages
from ...host.concurrency import complete
from ...host.modes import unwatched
from ...host.progress import progress
from ...options import LayerArguments, takes_options
from ...weights.formats.quantized import unless_erasing
from ...weights.matrix import FLOATS
from ...weights.memory import check_memory, is_plain
from ..graphs import layers as graph_layers
from ..layers import attention, embedding, stock
from ..layers.encoders import without_nesting
from ..layers.experts import ExpertLayers
from ..tensor.trainable import is_quantized
from ..tensor.weight import SparseWeight, codes_of
from . import discovery, split_experts
from .decide import naming
from .discovery import Globs, Site
from .load_layer import stage, weight_names
from .request import Model, Request, check_model, last_request
from .summary import Summary

WORTH_RELEASING = 1 << 18  # weights. The allocator would keep every dense copy that `save` frees.


class _Held(NamedTuple):
    tensor: Tensor
    optional: bool  # a buffer that is no part of the state_dict


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model's tensors without their zeros, whether or not it is converted.

    The file holds safetensors and suits any machine. An existing one is replaced atomically.
    A quantised layer's weight is stored as its codes and scales.
    """
    check_model("save", model)
    path, writer = checked_path(path), Writer()
    first_names: dict[Tensor, str] = {}
    of_experts = {
        f"{name}.{i}.weight": part_name(name, i)
        for name, count in _stacks(model)
        for i in range(count)
    }
    with unwatched():
        for name, (tensor, optional) in progress(list(_tensors(model).items()), "saving"):
            name = of_experts.get(name, name)
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                raise InvalidValueError(f"{name!r} has no values yet; load the model first")
            if tensor in first_names:
                writer.tie(name, first_names[tensor], optional)
            else:
                first_names[tensor] = name
                _write(writer, name, tensor, optional)
                if tensor.numel() >= WORTH_RELEASING:
                    pages.release_freed_memory()
    writer.write(path)


def _write(writer: Writer, name: str, tensor: Any, optional: bool) -> None:
    if not is_quantized(tensor):
        return writer.add(name, _snapshot(name, tensor), optional)
    scaling = Scaling(tensor.backing.options.quantize, tensor.use.transposed)
    if (
        codes := codes_of(tensor)
    ) is None:  # it has been written to, and may turn out to need floats
        tensor = _snapshot(name, tensor)
        with naming(name):
            codes, erased = unless_erasing(scaling.matrix_of(tensor), scaling.format)
        if erased:
            return writer.add(name, tensor, optional)
    writer.add(name, tensor, optional, scaling, codes)


def _snapshot(name: str, tensor: Tensor) -> Tensor:
    """A private copy, so that another thread's writes cannot part the data from its checksum."""
    values = tensor.backing.read() if isinstance(tensor, SparseWeight) else tensor.detach()
    check_storable(name, values.dtype)
    check_memory(repr(name), values)
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


@takes_options
def load(
    model: Model,
    path: str | os.PathLike[str],
    *,
    include: Globs = None,
    exclude: Globs = None,
    **options: Unpack[LayerArguments],
) -> Model:
    """Fill a model from a file that `save` wrote, and convert it as `convert` would.

    The model may be on the meta device, and then comes back on the CPU. Tensors take the file's
    dtypes, except those in shared memory, which are updated in place. Only one weight is dense at
    a time, and the model is changed only once all are read. A layer that was saved as int8 comes
    back as int8, unless `quantize=None` is given.
    """
    check_model("load", model)
    request, path = Request.checked(options, include, exclude), checked_path(path)
    try:
        with (
            naming_lack_of_memory(),
            open_compact(path) as reader,
            split_experts.split(model),
            embedding.apart(model),
        ):
            model, summary = _fill(model, reader, request)
    except (InvalidValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidValueError(f"cannot load {path}: {cause}") from None
    summary.warn()
    return model


def _fill(model: Model, file: Reader, request: Request) -> tuple[Model, Summary]:
    """The model that is returned is new if it is a bare layer."""
    items = by_layers(file, _stacks(model))
    optional = {name for name, entry in file.entries.items() if entry.optional}
    summary, found = Summary(), discovery.find(model, request.include, request.exclude)
    with unwatched():
        wanted = _match(_tensors(model), items, optional, _head_names(found))
        staged = stage(model, found, wanted, items, request, summary)
    del found, wanted  # each site is dropped in its turn, and the old weight with it
    with without_nesting(model):
        complete(staged.commit)
    pages.release_freed_memory()
    attention.install(staged.model)
    summary.add_graph_layers(graph_layers.install(staged.model, request.covers))
    last_request[staged.model] = request
    return staged.model, summary


def _stacks(model: nn.Module) -> list[tuple[str, int]]:
    """The name and the number of each projection's experts."""
    named = model.named_modules(remove_duplicate=False)
    return [(name, len(each)) for name, each in named if isinstance(each, ExpertLayers)]


def _tensors(model: nn.Module) -> dict[str, _Held]:
    """The model's state, and its other buffers, which one made on the meta device lacks too."""
    state = model.state_dict(keep_vars=True)  # which leaves packed weights packed
    own = {*model.parameters(), *model.buffers()}
    for name, value in state.items():
        is_usual = isinstance(value, SparseWeight) or nn.parameter.is_lazy(value)
        if not (is_usual or (is_plain(value) and value in own and not value.is_quantized)):
            raise UnsupportedError(
                f"the model's state {name!r} is not one of its dense parameters or buffers, and "
                "the compact format holds nothing else; use its state_dict"
            )
    stated = set(state.values())
    return {name: _Held(tensor, False) for name, tensor in state.items()} | {
        name: _Held(buffer, True)
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if buffer not in stated and is_plain(buffer)
    }


def _head_names(found: list[Site]) -> set[str]:
    """The names of the weights that are tied to an embedding."""
    tied = [site for site in found if site.tied_to and not stock.is_masked(site.layer)]
    return {name for site in tied for name in weight_names(site)}


def _match(
    held: dict[str, _Held], entries: dict[str, Item], optional: set[str], heads: set[str]
) -> dict[Tensor, str]:
    """Which entry fills each tensor; or an error that lists all that does not fit.

    `heads` name layers that are tied to an embedding here. In the file they may not be, since
    quantising parts them. So their entries fill the embedding only if it has none of its own.
    """
    wanted: dict[Tensor, str] = {}
    held = {name: own for name, own in held.items() if own.tensor.is_meta or not own.optional}
    filled = {own.tensor for name, own in held.items() if name in entries}  # under any one name
    missing = [name for name, own in held.items() if own.tensor not in filled]
    extra = [name for name in entries if name not in held and name not in optional]
    faults = [f"it lacks {some(missing)}"] if missing else []
    if missing and all(held[name].optional for name in missing):
        faults.append("only sparsekit.save stores such buffers, so make the model on the CPU")
    faults += [f"the model has no place for {some(extra)}"] if extra else []
    if missing and extra:
        faults.append("if transformers renames these, use sparsekit.from_pretrained")
    for name, (tensor, _) in sorted(held.items(), key=lambda pair: pair[0] in heads):
        if (entry := entries.get(name)) is None:
            continue
        if nn.parameter.is_lazy(tensor):
            faults.append(f"the model's {name!r} is not initialised yet")
        elif entry.shape != tuple(tensor.shape):
            faults.append(f"{name!r} is {entry.shape} there and {tuple(tensor.shape)} in the model")
        elif entry.dtype != tensor.dtype and not {entry.dtype, tensor.dtype} <= set(FLOATS):
            faults.append(f"{name!r} is {entry.dtype} there and {tensor.dtype} in the model")
        elif name in heads:
            wanted.setdefault(tensor, name)
        elif entries[first := wanted.setdefault(tensor, name)].crc32 != entry.crc32:
            faults.append(f"{first!r} and {name!r} differ there, and are tied in the model")
    if faults:
        more = f"; and {len(faults) - 4:,} more" if len(faults) > 4 else ""
        raise InvalidValueError("; ".join(faults[:4]) + more)
    return wanted
