"""Whole models: `convert`, `freeze`, `restore` and `warm_up`."""

import dataclasses
from collections import defaultdict
from typing import Any, TypeVar, Unpack

import torch
from torch import nn

from ..errors import InvalidValueError, UnsupportedError
from ..host import pages, torch_private
from ..host.modes import unwatched
from ..host.progress import progress
from ..ops import dispatch
from ..ops.linear import LINEAR
from ..options import LayerArguments, Options, WeightArguments, checked, takes_options
from ..packed import PackedWeight, planned_of
from ..planned import PlannedWeight
from . import discovery, kinds, shards, splitting, stock, swap
from .batches import Batch
from .discovery import Globs, Site
from .encoders import without_nesting
from .example import observe
from .frozen import loading
from .mixins import SparseLayer, copy_of, running
from .tally import Tally
from .trainable import is_quantized, is_training_called_off, resume_training, stop_training
from .verdict import Request, check_model, check_quantizable, is_settled, judge, last_request
from .weight import SparseWeight

Model = TypeVar("Model", bound=nn.Module)


@takes_options
def convert(
    model: Model,
    *,
    include: Globs = None,
    exclude: Globs = None,
    example: Batch | None = None,
    **options: Unpack[LayerArguments],
) -> Model:
    """Make each linear layer and convolution that gains by it sparse, in place, one at a time.

    Pruning masks are folded in. A layer that is already converted keeps each option that is not
    given. `explain(model)` says why any layer was left. Use the result: a model that is itself a
    layer comes back replaced.

    An output layer that is tied to an embedding stays tied, and reads the table in place. With
    `quantize`, it gets a weight of its own.

    Args:
        include: Globs for the names of the layers to convert, or of modules around them.
        exclude: Likewise, for those to leave.
        example: A tensor, a tuple of arguments or a mapping of keywords. The model is run on it
            once, to learn each layer's rows, and which layers are never called.
    """
    check_model("convert", model)
    request = Request.checked(options, include, exclude)
    with splitting.split(model):
        return _convert_all(model, request, example)


@takes_options
def freeze(
    model: Model,
    *,
    example: Batch | None = None,
    compile: bool = False,
    include: Globs = None,
    exclude: Globs = None,
    **options: Unpack[WeightArguments],
) -> Model:
    """`convert`, for inference alone: packed weights never change, so CUDA graphs can hold them.

    It works in place, on a stock or converted model. Writing to a frozen weight is an error, and
    until `restore`, only parameters in `exclude` get gradients. On a GPU, plans are for the time in
    a CUDA graph. A model that has `generate` is planned for a hundred calls of one row to each
    prompt, unless `rows` is given.

    Args:
        example: As for `convert`, like `include` and `exclude`.
        compile: Must be False. Pass the result to `torch.compile`.
    """
    check_model("freeze", model)
    checked(options, WeightArguments)
    if compile:
        raise UnsupportedError(
            "freeze cannot compile a model yet; leave `compile` out, and pass the result to "
            "torch.compile, or call generate with cache_implementation='static'"
        )
    request = Request.checked(options, include, exclude)
    with splitting.split(model):
        request = dataclasses.replace(request, freezes=True, generating=_generating(model))
        frozen = _convert_all(model, request, example)
    if frozen is not model:  # a bare layer, which keeps its own bias
        frozen.bias = copy_of(frozen._parameters["bias"])
    stop_training(frozen, lambda name: discovery.is_chosen(name, request.exclude or ()))
    loading.forbid(frozen)
    return frozen


def _generating(model: Any) -> frozenset[str]:
    """The names of the linear layers that the model's `generate` calls for each token."""
    if not callable(getattr(model, "generate", None)):
        return frozenset()
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    once = set(model.get_encoder().modules()) if has_encoder else set()
    layers = {name: each for name, each in model.named_modules() if kinds.is_layer(each)}
    return frozenset(
        name
        for name, layer in layers.items()
        if layer not in once and not kinds.kind_of(layer).is_convolution
    )


def _convert_all(model: Model, request: Request, example: Batch | None) -> Model:
    torch_private.check_layers()
    found = discovery.find(model, request.include, request.exclude)
    if example is not None:
        request = dataclasses.replace(request, usages=observe(model, found, example))
    tally, size = Tally(), discovery.dense_bytes(model.parameters())
    tally.note_others(model, found, request)
    _check_before_rounding(found, request)
    found.reverse()  # each is dropped in its turn, and the dense weight with it
    with without_nesting(model):
        for _ in progress(range(len(found)), "converting"):
            site = found.pop()
            model = convert_site(model, site, request, request.for_site(site, size), tally)
            del site
            pages.release_freed_memory()
    last_request[model] = request
    tally.warn()
    return model


def _check_before_rounding(found: list[Site], request: Request) -> None:
    """Refuse the model while it is whole, since rounding some of its layers cannot be undone."""
    for site in found:
        options = request.for_site(site, 0)
        is_new = not is_quantized(stock.source(site.layer, "weight"))
        if options.quantize and is_new and request.refusal_for(site, options) is None:
            check_quantizable(site, options.quantize)


def convert_site(model: Any, site: Site, request: Request, options: Options, tally: Tally) -> Any:
    """Convert one weight's layers if they gain. Return the model, which is new if it is one."""
    weight = stock.held_weight(site.layer)
    if refusal := request.refusal_for(site, options):
        tally.leave(site, refusal)
        return model
    if isinstance(weight, SparseWeight) and not (stock.is_masked(site.layer) or site.tied_to):
        return _convert_again(model, site, options, tally)
    verdict = judge(site, stock.current_weight(site.layer), options)
    if not tally.weigh(site, verdict):
        return model
    if verdict.stays_in_place:
        swap.make_sparse_in_place(site, verdict.options)
        return model
    weight = verdict.parameter(site, tally.warned)
    splitting.let_go(site.experts)
    return swap.install(model, site, weight)


def _convert_again(model: Any, site: Site, options: Options, tally: Tally) -> Any:
    """Plan a packed weight anew. One that is borrowed stays lent, since it may yet be written."""
    weight = stock.held_weight(site.layer)
    storage = weight.backing
    with storage.lock.current:  # so that no write begins between reading it and replacing it
        is_borrowed = storage.is_borrowed
        if is_settled(site, options):
            if not is_borrowed:
                storage.pack(owned=False)
            tally.keep(site)
            return model
        tally.weigh(site, verdict := judge(site, weight, options))
        planned = verdict.parameter(site, tally.warned)
        if planned.backing.packed is not None:
            storage.watch.compare(planned.backing.packed)
        return swap.install(model, site, planned, with_values=not is_borrowed)


def restore(model: Model) -> Model:
    """Put stock layers with equal weights back, in place. A bare layer comes back replaced.

    A quantised layer becomes a float one with the rounded values. It can be trained again, as can
    a frozen model.
    """
    check_model("restore", model)
    if isinstance(model, SparseLayer):
        model = swap.successor(model)
    trains = not is_training_called_off(model)
    places: dict[SparseWeight, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, SparseWeight):
                places[weight].append((module, name))
    with without_nesting(model):
        while places:
            swap.make_plain(*places.popitem())
        for weight in model.parameters():
            if isinstance(shards.local(weight), SparseWeight):
                swap.make_shard_plain(weight)
        for module in model.modules():
            if isinstance(module, SparseLayer):
                swap.make_stock(module)
    resume_training(model, trains)
    splitting.join(model)
    loading.allow(model)
    last_request.pop(model, None)
    return model


def warm_up(model: nn.Module | PackedWeight) -> None:
    """Pack every weight and compile every kernel now, so that no request does."""
    if isinstance(model, PackedWeight):
        return _warm_up(planned_of(model))
    check_model("warm_up", model)
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, SparseLayer)]
    for name, layer in progress(layers, "warming up"):
        if stock.source(layer, "weight").is_meta:
            raise InvalidValueError(f"{name or 'the layer'} is on the meta device; load it first")
        _warm_up(running(layer)[0])


def _warm_up(packed: PlannedWeight) -> None:
    if packed.filter:
        return packed.load_kernels()
    with unwatched():
        x = torch.zeros(1, packed.shape[1], dtype=packed.dtype, device=packed.device)
        dispatch.apply(LINEAR, x, packed, None)  # a first call loads all that any row count needs
