"""Find a model's linear layers and convolutions, and tell which of them can safely be converted."""

import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...backends.registry import DENSE_SIMD
from ...errors import InvalidTypeError, warn
from ...files.roles import needed_dense as needed_dense
from ...host.modes import unwatched
from ...ops import tall
from ...options import Options
from ...weights.matrix import FLOATS, dtype_name
from ...weights.memory import check_memory, extent, is_plain
from ..graphs.kinds import is_graph_layer
from ..layers import kinds, shards, stock
from ..layers.embedding import FrozenEmbedding
from ..layers.experts import ExpertLayers
from ..layers.kinds import Kind
from ..tensor import aliases
from ..tensor.weight import SparseWeight

Globs = str | Iterable[str] | None

CPU_ONLY = "sparsekit has convolution kernels only for the CPU"
FULL = 0.5  # with a larger share of non-zeros, no sparse layout beats `ops.tall`


@dataclass
class Site:
    """One weight, and the layers that use it, by every name that they have in the model."""

    layers: dict[str, nn.Module] = field(default_factory=dict)
    refusal: str | None = None  # why it cannot be converted, whatever its values and options
    tied_to: str | None = None  # the name of an embedding's table that is this weight too
    is_adapter: bool = False  # peft has added it to the model
    experts: ExpertLayers | None = None  # those of a mixture that it is one of
    is_for_nodes: bool = False  # it is a graph network's, and unpruned

    @property
    def name(self) -> str:
        return next(iter(self.layers))

    @property
    def layer(self) -> Any:
        return self.layers[self.name]

    @property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(self.layers.values()))

    @property
    def kind(self) -> Kind:
        return kinds.kind_of(self.layer)

    @property
    def share(self) -> float:
        """The part of the model's rows that it gets, on average."""
        return 1.0 if self.experts is None else self.experts.share

    @property
    def packed_weight(self) -> SparseWeight | None:
        """Its weight, if an earlier conversion made that, and it has no mask or tie since."""
        weight = stock.held_weight(self.layer)
        is_own = not (stock.is_masked(self.layer) or self.tied_to)
        return weight if isinstance(weight, SparseWeight) and is_own else None

    @property
    def is_in_shared_memory(self) -> bool:
        """Whether another process may write to its weight."""
        return aliases.is_in_shared_memory(stock.held_weight(self.layer))

    def stays_in_place(self, options: Options) -> bool:
        """Whether it keeps its own parameter, which our dense kernels read where it lies.

        A tied one must. A graph network's is small beside its rows, and would only be packed again
        after each step of training.
        """
        is_trained_whole = not (options.frozen or options.keep_pattern or options.backend)
        if self.tied_to is None and not (self.is_for_nodes and is_trained_whole):
            return False
        if self.refusal is not None or not allow_in_place(options):
            return False
        is_as_stored = not (stock.is_masked(self.layer) or self.kind.is_transposed)
        return is_as_stored and is_plain(stock.source(self.layer, "weight"))

    def refusal_with(self, options: Options) -> str | None:
        """Why it cannot be converted with these options, whatever its values.

        Quantising gives a tied layer a weight of its own. In floats, a copy would only go stale, so
        it can be converted only to read its weight in place.
        """
        if self.refusal is not None:
            return self.refusal
        if options.frozen and self.is_in_shared_memory:
            return "its weight is in shared memory, where another process may write to it"
        if options.frozen and self.is_adapter:
            return "it is part of an adapter, whose gradients peft turns on and off"
        if options.quantize is None:
            is_free = self.tied_to is None or self.stays_in_place(options)
            return None if is_free else needed_dense(self.tied_to)
        if self.tied_to is not None and shards.is_sharded(stock.source(self.layer, "weight")):
            return needed_dense(self.tied_to)
        if self.is_adapter:
            return "it is part of an adapter, which rounding would freeze"
        if self.is_in_shared_memory:
            return "its weight is in shared memory, where rounding would change it for others"
        return None


def allow_in_place(options: Options) -> bool:
    """Whether these options let a tied layer run on our dense kernel."""
    return options.quantize is None and options.backend in (None, DENSE_SIMD.name)


def checked_globs(option: str, globs: Globs) -> tuple[str, ...] | None:
    if globs is None:
        return None
    listed = (
        tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    )
    if not all(isinstance(glob, str) for glob in listed):
        raise InvalidTypeError(f"{option} is {globs!r}; give a glob such as '*.mlp.*', or a list")
    return listed


def find(
    model: nn.Module,
    include: tuple[str, ...] | None = None,
    exclude: tuple[str, ...] | None = None,
    is_quiet: bool = False,
) -> list[Site]:
    """The model's layers, in order. Only a parametrised weight's values are read."""
    modules = dict(model.named_modules(remove_duplicate=False))
    sites: dict[int, Site] = defaultdict(Site)
    for name, module in modules.items():
        if kinds.is_layer(module):
            sites[id(stock.source(module, "weight"))].layers[name] = module
    names = [name for site in sites.values() for name in site.layers]
    names += [name for name, module in modules.items() if names and is_table(module)]
    names += [name for name, module in modules.items() if is_graph_layer(module)]
    warn_of_idle_globs([] if is_quiet else [*(include or ()), *(exclude or ())], names)
    sharers = _sharers(model)
    for key, site in sites.items():
        tables = [each for each in sharers[key] if is_table(each[1]) and id(each[2]) == key]
        site.tied_to = tables[0][0] if tables else None
        others = [each for each in sharers[key] if not any(each is table for table in tables)]
        refusals = itertools.chain(
            by_choice(site.layers, include, exclude),
            *(_in_parent(name, modules) for name in site.layers),
            *map(_in_layer, site.modules),
            _by_sharing(site, others),
        )
        site.refusal = next(refusals, None)
        site.is_adapter = any(is_adapter(name, modules) for name in site.layers)
        parent = modules.get(site.name.rpartition(".")[0])
        site.experts = parent if isinstance(parent, ExpertLayers) else None
    return list(sites.values())


def note_graph_network(model: nn.Module, sites: Iterable[Site]) -> None:
    """If the model has graph layers, mark its small linear layers that have few zeros."""
    if not any(map(is_graph_layer, model.modules())):
        return
    for site in sites:
        weight = stock.source(site.layer, "weight")
        if site.refusal is None and is_plain(weight) and weight.is_cpu and weight.ndim == 2:
            with unwatched():
                check_memory(f"the weight of {site.name}", weight)
                is_full = weight.count_nonzero() >= FULL * weight.numel()
            site.is_for_nodes = bool(is_full) and weight.numel() <= tall.LARGEST_WEIGHT


def is_chosen(name: str, globs: Iterable[str]) -> bool:
    """A glob chooses the modules whose whole name it matches, and all that is inside them."""
    lineage = [name, *_ancestors(name)[1:]]
    return any(fnmatch.fnmatchcase(each, glob) for glob in globs for each in lineage)


def _ancestors(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def warn_of_idle_globs(globs: list[str], names: list[str]) -> None:
    for glob in globs:
        if names and not any(is_chosen(name, [glob]) for name in names):
            warn(
                f"{glob!r} matches no linear layer or convolution. A glob is matched against whole "
                f"names, such as {names[0]!r}; start it with * to match their ends."
            )


def by_choice(
    names: Iterable[str], include: tuple[str, ...] | None, exclude: tuple[str, ...] | None
) -> Iterator[str]:
    if include is not None and not any(is_chosen(name, include) for name in names):
        yield "it is not in `include`"
    if any(is_chosen(name, exclude or ()) for name in names):
        yield "it is in `exclude`"


def _in_parent(name: str, modules: dict[str, nn.Module]) -> Iterator[str]:
    ancestors = [modules[each] for each in _ancestors(name)]
    if ancestors and isinstance(ancestors[-1], nn.MultiheadAttention):
        yield "MultiheadAttention reads its weight and never calls it"
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in ancestors):
        yield "DistributedDataParallel holds its parameters; convert the model before wrapping it"
    if any(isinstance(each, parametrize.ParametrizationList) for each in ancestors):
        yield "it is part of a parametrisation"


def is_adapter(name: str, modules: dict[str, nn.Module]) -> bool:
    """Whether it lies in a child that one of peft's wrappers lists as trainable."""
    children = zip(_ancestors(name), name.split("."), strict=False)
    return any(
        child in getattr(type(modules[parent]), "adapter_layer_names", ())
        for parent, child in children
    )


def _in_layer(layer: nn.Module) -> Iterator[str]:
    kind = kinds.kind_of(layer)
    if refusal := kinds.missing_kernel(layer):
        yield refusal
    if kinds.has_own_forward(layer):
        yield f"{type(layer).__name__} has a forward of its own"
    is_wrapped = "forward" in vars(layer) and shards.wrapped_forward(layer) is None
    if is_wrapped or layer._compiled_call_impl is not None:
        yield "its forward has been wrapped, as offloading and Module.compile do"
    if nn.parameter.is_lazy(weight := stock.source(layer, "weight")):
        yield "it is not initialised yet"
    if shards.is_under_fsdp(layer, weight):
        yield shards.FSDP
    if shards.is_sharded(weight):
        if refusal := shards.refusal(weight):
            yield refusal
        if stock.is_masked(layer):
            yield "it is both sharded and masked; remove the mask with prune.remove first"
    if not stock.is_only_masked(layer):
        yield "it is parametrised by more than a pruning mask, which folding in would change"
    if not isinstance(weight, nn.Parameter):
        yield "its weight is not a Parameter"
    weight = shards.local(weight)
    if not (isinstance(weight, SparseWeight) or is_plain(weight)):
        yield f"its weight is a {type(weight).__name__} of layout {weight.layout}, not a plain one"
    if weight.ndim != kind.dimensions:
        yield f"its weight has {weight.ndim} dimensions"
    if kind.is_convolution and not (weight.is_cpu or weight.is_meta):
        yield CPU_ONLY
    if kind.is_convolution and weight.numel() == 0:
        yield "it is a convolution with no weights"
    if weight.dtype not in FLOATS:
        yield f"its weight is {dtype_name(weight.dtype)}"
    if stock.is_masked(layer) and aliases.is_in_shared_memory(weight):
        yield "it is masked and in shared memory, so folding in would hide other processes' writes"


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _by_sharing(site: Site, sharers: list[tuple[str, nn.Module, Tensor]]) -> Iterator[str]:
    weight, modules = stock.source(site.layer, "weight"), site.modules
    owners = {stock.owner(module, "weight") for module in modules}
    for name, owner, tensor in sharers:
        if tensor is not weight or owner not in owners:
            yield needed_dense(name)
    if len(modules) > 1 and any(map(stock.is_masked, modules)):
        yield "its weight is tied to another layer's, and only their masks part them"
    if len({kinds.kind_of(module).is_transposed for module in modules}) > 1:
        yield "its weight is tied to a layer that uses it transposed"


def _sharers(model: nn.Module) -> dict[int, list[tuple[str, nn.Module, Tensor]]]:
    """For the id of each of a model's tensors: every place that holds it, or any of its memory."""
    places = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and not isinstance(module, FrozenEmbedding):
                places[id(tensor)].append((f"{prefix}.{name}".lstrip("."), module, tensor))
    found = defaultdict(list, {key: list(own) for key, own in places.items()})
    spans = sorted((*span, key) for key, own in places.items() if (span := _span(own[0][2])))
    for i, (device, _, end, key) in enumerate(spans):
        for other_device, start, _, other in itertools.islice(spans, i + 1, None):
            if other_device != device or start >= end:
                break
            found[key] += places[other]
            found[other] += places[key]
    return found


def _span(tensor: Tensor) -> tuple[str, int, int] | None:
    """The device and the addresses that a tensor covers.

    Storages would not do: the tensors of a mapped file share one, and are not tied for that.
    """
    if not is_plain(tensor) or tensor.is_meta or tensor.numel() == 0:
        return None
    start = tensor.data_ptr()
    return str(tensor.device), start, start + extent(tensor)


def dense_bytes(parameters: Iterable[Tensor]) -> int:
    """The bytes that parameters take when they are dense, whether or not they are packed now."""
    real = [each for each in parameters if not nn.parameter.is_lazy(each)]
    return sum(shards.local(t).numel() * t.element_size() for t in real)
