"""Give a graph layer a subclass of its own class, which passes its messages by sparse products.

The layer's own code still runs. Only `propagate` is replaced, and two of PyG's functions that its
methods name: `gcn_norm` and `spmm`.
"""

import copy
import dis
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...host import torch_private
from ...host.modes import uncompiled, unwatched
from ...ops import handles
from . import checks, kinds, normalising, products
from .memory import Memory


class GraphLayer(nn.Module):
    _stock: Any  # the class that it is mixed into
    _graphs: Tensor  # the handle of its `Memory`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)` gives a stock layer."""
        self.__class__ = self._stock
        self.__init__(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._stock,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        del state["_graphs"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = self._stock  # for which PyG now writes its `propagate`, if it has not yet
        self.__setstate__(state)
        _convert(self)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets a stock layer with the same parameters."""
        _restore(twin := copy.copy(self))
        twin._modules = dict(twin._modules)  # whose members TorchScript replaces in turn
        return twin


def found(model: nn.Module, covers: Callable[[str], bool]) -> Iterator[tuple[str, Any, str | None]]:
    """Each graph layer's name, the layer, and why it is not to be converted, if it is not."""
    for name, layer in model.named_modules():
        if isinstance(layer, GraphLayer):
            yield name, layer, None
        elif kinds.is_graph_layer(layer):
            reason = kinds.refusal(layer, type(layer))
            yield name, layer, reason if covers(name) else "`include` or `exclude` leaves it out"


def install(model: nn.Module, covers: Callable[[str], bool]) -> list[str | None]:
    """Convert the model's graph layers. Return each one's refusal."""
    layers = list(found(model, covers))
    for _, layer, refusal in layers:
        if refusal is None and not isinstance(layer, GraphLayer):
            _convert(layer)
    return [refusal for *_, refusal in layers]


def remove(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, GraphLayer):
            _restore(layer)


def _convert(layer: Any) -> None:
    kind = _graph_class(layer.__class__)
    with unwatched():
        vars(layer)["_graphs"] = handles.to(Memory())
    _change_class(layer, kind)


def _restore(layer: Any) -> None:
    _change_class(layer, layer._stock)
    del vars(layer)["_graphs"]


def _change_class(layer: Any, kind: type) -> None:
    """PyG binds the class's `propagate` to a layer that has been explained, so that is dropped."""
    is_bound = getattr(vars(layer).get("propagate"), "__func__", None) is type(layer).propagate
    if is_bound and not layer.explain and layer.decomposed_layers == 1:
        del vars(layer)["propagate"]
    layer.__class__ = kind


def _blank(stock: Any) -> nn.Module:
    """An empty instance, for unpickling. Pickles call this."""
    return object.__new__(_graph_class(stock))


@functools.cache
def _graph_class(stock: Any) -> type:
    """It has the stock class's name, by which PyG finds things, and so the same `repr`."""
    names = kinds.arguments_of(stock)

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock.forward(self, *args, **kwargs)
        return _call_rebound(stock.forward, self, args, kwargs)

    def propagate(self: Any, edge_index: Any, *args: Any, **given: Any) -> Any:
        if names is not None and not args:
            y = products.propagate(self, names, edge_index, given.get("size"), given)
            if y is not None:
                return y
        return stock.propagate(self, edge_index, *args, **given)

    @functools.wraps(stock.message_and_aggregate)
    def message_and_aggregate(self: Any, adjacency: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(adjacency, Tensor) and adjacency.layout is not torch.strided:
            return _call_rebound(stock.message_and_aggregate, self, (adjacency, *args), kwargs)
        return stock.message_and_aggregate(self, adjacency, *args, **kwargs)

    members = {"_stock": stock, "__module__": stock.__module__}
    members |= {"propagate": propagate, "_jinja_propagate": propagate}  # PyG binds the second
    if "gcn_norm" in getattr(getattr(stock.forward, "__code__", None), "co_names", ()):
        members["forward"] = forward
    if kinds.has_fused_form(stock):
        members["message_and_aggregate"] = message_and_aggregate
    return type(stock.__name__, (GraphLayer, stock), members)


class _Globals(dict[str, Any]):
    """Some names in front of a module's own, which are read afresh at each use."""

    def __init__(self, behind: dict[str, Any], **front: Any) -> None:
        super().__init__(front, **{k: v for k, v in behind.items() if k.startswith("__")})
        self._behind = behind

    def __missing__(self, name: str) -> Any:
        return self._behind[name]


@uncompiled
def _call_rebound(method: Any, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the layer's copy of a method, in which `gcn_norm` and `spmm` are ours."""
    if torch_private.is_jit_tracing():
        return method(layer, *args, **kwargs)
    memory = handles.behind(layer._graphs)
    is_exposed = bool(vars(layer).get("cached")) or checks.has_hooks(layer)
    if (function := memory.functions.get((method, is_exposed))) is None:
        is_trusted = not is_exposed and kinds.is_pygs(method) and kinds.is_pygs(layer._stock)
        function = _with_our_functions(memory, method, is_trusted)
        memory.functions[method, is_exposed] = function
    return function(layer, *args, **kwargs)


def _with_our_functions(memory: Memory, method: Any, is_trusted: bool) -> Any:
    if not inspect.isfunction(method):
        return method
    scope, code = method.__globals__, method.__code__
    leading: dict[str, Any] = {
        "gcn_norm": (normalising.gcn_norm, is_trusted),
        "spmm": (products.spmm,),
    }
    ours = {
        name: functools.partial(function, weakref.proxy(memory), *others, scope[name])
        for name, (function, *others) in leading.items()
        if name in code.co_names and kinds.is_pygs(scope.get(name))
    }
    if not ours or any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(code)):
        return method
    twin = types.FunctionType(
        code.replace(), _Globals(scope, **ours), None, method.__defaults__, method.__closure__
    )
    twin.__kwdefaults__ = method.__kwdefaults__
    return twin
