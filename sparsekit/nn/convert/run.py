"""`convert` and `freeze`: find a model's layers, and for each in turn, decide and swap."""

import contextlib
import dataclasses
from typing import Any, Unpack

from ...errors import InvalidTypeError
from ...host import pages, torch_private
from ...host.progress import progress
from ...options import LayerArguments, Options, WeightArguments, checked, takes_options
from ..example.batches import Batch
from ..example.observe import observe
from ..frozen import compiling, dead_channels, folding, loading
from ..graphs import layers as graph_layers
from ..layers import attention, embedding, kinds
from ..layers.encoders import without_nesting
from ..layers.mixins import copy_of
from ..tensor.trainable import stop_training
from . import discovery, split_experts, swap
from .decide import check_quantizable, decide
from .discovery import Globs, Site
from .request import Model, Request, check_model, last_request
from .summary import Summary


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
    `quantize`, it gets a weight of its own. PyTorch Geometric's layers pass their messages by
    sparse products, where those give the same result.

    Args:
        include: Globs for the names of the layers to convert, or of modules around them.
        exclude: Likewise, for those to leave.
        example: A tensor, a tuple of arguments or a mapping of keywords. The model is run on it
            once, to learn each layer's rows, and which layers are never called.
    """
    check_model("convert", model)
    request = Request.checked(options, include, exclude)
    with split_experts.split(model):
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

    On a CPU, a convolution takes over the batch norm, the residual and the ReLU that follow it, and
    an embedding that is tied to an int8 layer reads that layer's codes.

    Args:
        example: As for `convert`, like `include` and `exclude`.
        compile: Have TorchInductor compile the model's calls, and those of its `generate`. The
            first call of each kind takes up to minutes, and later processes start from a cache.
    """
    check_model("freeze", model)
    checked(options, WeightArguments)
    if compile not in (True, False):
        raise InvalidTypeError(f"compile is {compile!r}; give True or False")
    request = Request.checked(options, include, exclude)
    with split_experts.split(model):
        request = dataclasses.replace(
            request,
            freezes=True,
            generating=_generating(model),
            input_sizes=dead_channels.input_sizes(model),
        )
        frozen = _convert_all(model, request, example)
    if frozen is not model:  # a bare layer, which keeps its own bias
        frozen.bias = copy_of(frozen._parameters["bias"])
    stop_training(frozen, lambda name: discovery.is_chosen(name, request.exclude or ()))
    embedding.share(frozen, request.covers)
    folding.install(frozen)
    loading.forbid(frozen)
    if compile:
        compiling.install(frozen)
    return frozen


def _generating(model: Any) -> frozenset[str]:
    """The names of the linear layers that the model's `generate` calls for each token."""
    if not callable(getattr(model, "generate", None)):
        return frozenset()
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    once = set(model.get_encoder().modules()) if has_encoder else set()
    named = model.named_modules()
    return frozenset(name for name, each in named if kinds.is_linear(each) and each not in once)


def _convert_all(model: Model, request: Request, example: Batch | None) -> Model:
    torch_private.check_layers()
    sites = discovery.find(model, request.include, request.exclude)
    discovery.note_graph_network(model, sites)
    if example is not None:
        request = dataclasses.replace(request, usages=observe(model, sites, example))
    summary, size = Summary(), discovery.dense_bytes(model.parameters())
    summary.note_others(model, sites, request)
    check_quantizable(sites, request)
    sites.reverse()  # each is dropped in its turn, and the dense weight with it
    with without_nesting(model):
        for _ in progress(range(len(sites)), "converting"):
            options = request.for_site(sites[-1], size)
            model = convert_site(model, sites.pop(), request, options, summary)
            pages.release_freed_memory()
    attention.install(model)
    summary.add_graph_layers(graph_layers.install(model, request.covers))
    last_request[model] = request
    summary.warn()
    return model


def convert_site(
    model: Any, site: Site, request: Request, options: Options, summary: Summary
) -> Any:
    """Convert one weight's layers if they gain. Return the model, which is new if it is one."""
    # No write to a packed weight may begin between reading it and replacing it.
    packed = site.packed_weight
    with contextlib.nullcontext() if packed is None else packed.backing.lock.current:
        decision = decide(site, request, options)
        summary.add(site, decision)
        model = swap.apply(model, site, decision, summary.warned)
    if decision.refusal is None:
        split_experts.let_go(site.experts)
    return model
