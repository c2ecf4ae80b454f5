"""Ways to look into a forward pass, and to step into it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..host import nested, torch_private
from ..nn.example import padding

Label = TypeVar("Label")
Handler = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_COMPILED = "_compiled_call_impl"  # what a module's `__call__` runs, if it is set


class _Stop(BaseException):
    """Unwinds a pass whose rest is not needed."""


@contextlib.contextmanager
def watching(
    layers: Iterable[nn.Module], see: Callable[[nn.Module, Tensor], object]
) -> Iterator[None]:
    """Call `see` with a layer and its x, before each call of one of these layers."""

    def hook(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = next(iter([*args, *kwargs.values()]), None)
        if isinstance(x, Tensor) and torch_private.has_storage(x):
            see(layer, x)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@contextlib.contextmanager
def ending_at(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Cut a call of the model short, if it comes to one of these layers."""

    def end(*_: Any) -> None:
        raise _Stop

    with watching(layers, end), contextlib.suppress(_Stop):
        yield


@contextlib.contextmanager
def routing(mixtures: Iterable[nn.Module], masks: Sequence[Tensor]) -> Iterator[None]:
    """Send padding to no expert, since an expert's rows no longer show where they came from."""

    def hook(mixture: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if len(args) < 2 or (real := padding.real_rows(args[1].shape[:1], masks)) is None:
            return None
        return args[0], args[1].where(real[:, None], len(mixture.down_proj)), *args[2:]

    with contextlib.ExitStack() as stack:
        for mixture in mixtures if masks else ():
            stack.enter_context(mixture.register_forward_pre_hook(hook))
        yield


@contextlib.contextmanager
def intercepting(modules: Iterable[nn.Module], handle: Handler) -> Iterator[None]:
    """Let `handle` take each call of these modules, hooks included. It may pass it to `really`."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return handle(module, args, kwargs)

    before = {module: vars(module).get(_COMPILED) for module in modules}
    try:
        for module in before:
            vars(module)[_COMPILED] = functools.partial(call, module)
        yield
    finally:
        for module, own in before.items():
            vars(module)[_COMPILED] = own


def really(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a module that is intercepted."""
    return module._call_impl(*args, **kwargs)


class Flow(TorchFunctionMode, Generic[Label]):
    """Carries labels from each operation's inputs to its results. Views share their label."""

    def __init__(self, join: Callable[[Any, list[Label]], Label | None]) -> None:
        """`join` takes a function and its inputs' labels, and returns any label for its results."""
        super().__init__()
        self._join = join
        self._labels: weakref.WeakKeyDictionary[Any, Label] = weakref.WeakKeyDictionary()

    def labels_of(self, tree: Any) -> list[Label]:
        return [self._labels[each] for each in _storages(tree) if each in self._labels]

    def label(self, tree: Any, label: Label) -> None:
        self._labels.update(dict.fromkeys(_storages(tree), label))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not Tensor.untyped_storage and (labels := self.labels_of((args, kwargs))):
            label = self._join(func, labels)
            if label is not None:
                self.label(args[0] if func is Tensor.__setitem__ else result, label)
        return result


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in nested.leaves(tree):
        if type(leaf) is Tensor and torch_private.has_storage(leaf):
            yield leaf.untyped_storage()
