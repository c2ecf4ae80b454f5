"""Tell which of PyTorch Geometric's layers pass their messages by a sparse product."""

import inspect
import sys
from typing import Any, NamedTuple

from torch import nn

REDUCTIONS = {
    "SumAggregation": "sum",
    "MeanAggregation": "mean",
    "MaxAggregation": "amax",
    "MinAggregation": "amin",
}
# A `message` that names nothing else can only reshape its arguments and apply operators to them.
_RESHAPES = {"view", "reshape", "unsqueeze"}
_PLUMBING = "propagate", "aggregate", "_collect", "_lift", "_index_select"


class Arguments(NamedTuple):
    """The names of what `propagate` must pass on."""

    source: str  # "x", for a `message` that takes "x_j"
    message: tuple[str, ...]  # the others
    update: tuple[str, ...]


def _base() -> Any:
    """`MessagePassing`, if the program has imported it."""
    module = sys.modules.get("torch_geometric.nn.conv.message_passing")
    return getattr(module, "MessagePassing", ())


def is_graph_layer(module: nn.Module) -> bool:
    return isinstance(module, _base())


def is_pygs(code: Any) -> bool:
    """Whether a function or a class is PyG's own, or the `propagate` that PyG wrote for a class."""
    module = getattr(code, "__module__", None) or ""
    return module.startswith("torch_geometric.") or module.endswith("_propagate")


def reduction_of(layer: Any) -> str | None:
    kind = type(layer._modules.get("aggr_module"))
    return REDUCTIONS.get(kind.__name__) if is_pygs(kind) else None


def has_fused_form(kind: Any) -> bool:
    return kind.message_and_aggregate is not _base().message_and_aggregate


def refusal(layer: Any, kind: Any) -> str | None:
    """Why a layer of this stock class is left, or None if some of its calls can be products."""
    if layer._compiled_call_impl is not None:
        return "its forward has been wrapped, as Module.compile does"
    if not is_pygs(kind.propagate):
        return "it has a propagate of its own"
    if reduction_of(layer) is None:
        return "its aggregation is not a sum, a mean, a maximum or a minimum"
    if has_fused_form(kind) or arguments_of(kind) is not None:
        return None
    if kind.aggregate is not _base().aggregate:
        return "it has an aggregate of its own"
    return "it has no message_and_aggregate, and its messages are more than weighted neighbours"


def arguments_of(kind: Any) -> Arguments | None:
    """Those of a class whose calls with an `edge_index` are worth trying as products."""
    if kind.aggregate is not _base().aggregate:
        return None
    if not all(is_pygs(getattr(kind, name, _base())) for name in _PLUMBING):
        return None
    if not (_declares_a_product(kind) or _only_reshapes(kind.message)):
        return None
    message, update = (
        list(inspect.signature(each).parameters) for each in (kind.message, kind.update)
    )
    sources = [name for name in message[1:] if name.endswith("_j")]
    others = [name for name in message[1:] if name not in sources]
    is_gathered = (name.endswith(("_i", "_j")) for name in [*others, *update[2:]])
    if len(sources) != 1 or any(is_gathered) or kind.special_args & {*message, *update[2:]}:
        return None
    return Arguments(sources[0].removesuffix("_j"), tuple(others), tuple(update[2:]))


def _declares_a_product(kind: Any) -> bool:
    """Whether its `message_and_aggregate` was written for its `message`, not for an ancestor's."""
    message, fused = (
        next(i for i, each in enumerate(kind.__mro__) if name in vars(each))
        for name in ("message", "message_and_aggregate")
    )
    return has_fused_form(kind) and fused <= message


def _only_reshapes(message: Any) -> bool:
    code = getattr(message, "__code__", None)
    return code is not None and not code.co_freevars and set(code.co_names) <= _RESHAPES
