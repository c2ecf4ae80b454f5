"""`save` and `load`: a model's tensors in the compact format."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import dispatch
from ..dispatch import Use
from ..errors import InvalidValueError, UnsupportedError
from ..files.archive import some
from ..files.compact import Reader, Writer, open_safetensors
from ..files.reading import checked_path
from ..host import machine
from ..host.progress import progress
from ..options import Options, checked_options
from ..weights.matrix import FLOATS
from . import discovery, stock, swap
from .conversion import Model, Tally, install
from .discovery import Globs, Site
from .verdict import Request, check_model, judge, last_request
from .weight import SparseWeight


class _Held(NamedTuple):
    tensor: Tensor
    optional: bool  # a buffer that is no part of the state_dict


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model's tensors without their zeros, whether or not it is converted.

    The file holds safetensors and suits any machine. An existing one is replaced atomically.
    """
    check_model("save", model)
    path, writer = checked_path(path), Writer()
    first_names: dict[Tensor, str] = {}
    with dispatch.unwatched():
        for name, (tensor, optional) in progress(list(_tensors(model).items()), "saving"):
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                raise InvalidValueError(f"{name!r} has no values yet; load the model first")
            if tensor in first_names:
                writer.tie(name, first_names[tensor], optional)
            else:
                values = tensor.backing.read() if isinstance(tensor, SparseWeight) else tensor
                writer.add(first_names.setdefault(tensor, name), values, optional)
    writer.write(path)


def load(
    model: Model,
    path: str | os.PathLike[str],
    *,
    include: Globs = None,
    exclude: Globs = None,
    rows: int | Iterable[int] | None = None,
    backend: str | None = None,
    memory_budget: float = 1.0,
    working_set: int | None = None,
    measure: bool = False,
    keep_pattern: bool = False,
) -> Model:
    """Fill a model from a file that `save` wrote, and convert it as `convert` would.

    The model may be on the meta device, and then comes back on the CPU. Tensors keep the file's
    dtypes. Only one weight is dense at a time, and the model is changed only once all are read.
    """
    check_model("load", model)
    options = checked_options(rows, backend, memory_budget, working_set, measure)
    request, path = Request.checked(options, keep_pattern, include, exclude), checked_path(path)
    tally, found = Tally(), discovery.find(model, request.include, request.exclude)
    try:
        with open_safetensors(path) as file, dispatch.unwatched():
            staged = _stage(model, found, Reader(file), request, tally)
    except InvalidValueError as error:
        raise InvalidValueError(f"cannot load {path}: {error}") from None
    _fill(model, {old: new for old, new in staged.items() if not isinstance(new, SparseWeight)})
    found.reverse()
    while found:
        site = found.pop()
        if isinstance(weight := staged.pop(stock.source(site.layer, "weight"), None), SparseWeight):
            model = install(model, site, weight)
    del staged
    swap.finish(model)
    machine.release_freed_memory()
    last_request[model] = request
    tally.warn()
    return model


def _tensors(model: nn.Module) -> dict[str, _Held]:
    """Its state, and its other buffers: a model made on the meta device lacks those too."""
    state = model.state_dict(keep_vars=True)  # which leaves packed weights packed
    own = {*model.parameters(), *model.buffers()}
    for name, value in state.items():
        is_usual = isinstance(value, SparseWeight) or nn.parameter.is_lazy(value)
        if not (is_usual or (dispatch.is_plain(value) and value in own and not value.is_quantized)):
            raise UnsupportedError(
                f"the model's state {name!r} is not one of its dense parameters or buffers, and "
                "the compact format holds nothing else; use its state_dict"
            )
    stated = set(state.values())
    return {name: _Held(tensor, False) for name, tensor in state.items()} | {
        name: _Held(buffer, True)
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if buffer not in stated and dispatch.is_plain(buffer)
    }


def _stage(
    model: nn.Module, found: list[Site], reader: Reader, request: Request, tally: Tally
) -> dict[Tensor, Tensor]:
    """The new values for each of the model's tensors, packed where that pays."""
    wanted = _match(_tensors(model), reader)
    by_weight = {stock.source(site.layer, "weight"): site for site in found}
    size = sum(
        tensor.numel() * reader.entries[name].dtype.itemsize
        for tensor, name in wanted.items()
        if isinstance(tensor, nn.Parameter)
    )
    staged = {}
    for tensor, name in progress(list(wanted.items()), "loading"):
        staged[tensor] = reader.read(name).to_dense().to("cpu" if tensor.is_meta else tensor.device)
        if site := by_weight.get(tensor):
            staged[tensor] = _packed(
                site, staged[tensor], request.for_layer(site.layer, size), tally
            )
            machine.release_freed_memory()
    return staged


def _packed(site: Site, values: Tensor, plan: tuple[Options, Use], tally: Tally) -> Tensor:
    """`values` itself, if the layer is to be left."""
    if site.refusal:
        tally.leave(site, site.refusal)
    elif stock.is_masked(site.layer):
        tally.leave(site, "it has a pruning mask, which convert would fold in")
    elif tally.weigh(site, verdict := judge(site, values, *plan)):
        return verdict.packed_parameter()
    return values


def _match(held: dict[str, _Held], reader: Reader) -> dict[Tensor, str]:
    """Which entry fills each tensor; or an error that lists all that does not fit."""
    entries = reader.entries
    wanted: dict[Tensor, str] = {}
    held = {name: own for name, own in held.items() if own.tensor.is_meta or not own.optional}
    filled = {own.tensor for name, own in held.items() if name in entries}  # under any one name
    missing = [name for name, own in held.items() if own.tensor not in filled]
    extra = [name for name, entry in entries.items() if name not in held and not entry.optional]
    faults = [f"it lacks {some(missing)}"] if missing else []
    if missing and all(held[name].optional for name in missing):
        faults.append("only sparsekit.save stores such buffers, so make the model on the CPU")
    faults += [f"the model has no place for {some(extra)}"] if extra else []
    if missing and extra:
        faults.append("if transformers renames these, use from_pretrained and sparsekit.save")
    for name, (tensor, _) in held.items():
        if (entry := entries.get(name)) is None:
            continue
        if nn.parameter.is_lazy(tensor):
            faults.append(f"the model's {name!r} is not initialised yet")
        elif entry.shape != tuple(tensor.shape):
            faults.append(f"{name!r} is {entry.shape} there and {tuple(tensor.shape)} in the model")
        elif entry.dtype != tensor.dtype and not {entry.dtype, tensor.dtype} <= set(FLOATS):
            faults.append(f"{name!r} is {entry.dtype} there and {tensor.dtype} in the model")
        elif entries[first := wanted.setdefault(tensor, name)].crc32 != entry.crc32:
            faults.append(f"{first!r} and {name!r} differ there, and are tied in the model")
    if faults:
        more = f"; and {len(faults) - 4:,} more" if len(faults) > 4 else ""
        raise InvalidValueError("; ".join(faults[:4]) + more)
    return wanted


def _fill(model: nn.Module, staged: dict[Tensor, Tensor]) -> None:
    """A tensor that has memory stays the same object, so that an optimiser goes on working."""
    made: dict[Any, Any] = {}
    for old, values in staged.items():
        if old.is_meta and isinstance(old, nn.Parameter):
            with dispatch.unwatched():
                made[old] = swap.inherit(nn.Parameter(values, False), old)
        elif old.is_meta:
            made[old] = values
        elif old.dtype == values.dtype and not old.is_inference() and 0 not in old.stride():
            with torch.no_grad():
                old.copy_(values)
        else:
            old.grad, old.data = None, values
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: made[each] for name, each in table.items() if each in made})
