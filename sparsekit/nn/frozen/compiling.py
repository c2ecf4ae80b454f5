"""`freeze(compile=True)`: run a model's `forward` through torch.compile."""

import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ...errors import warn
from ...host.concurrency import Lock
from ...host.modes import is_watched
from . import folding, guards
from .generating import Generate, starts_a_cache_for_cuda_graphs
from .watch import Watch
from .wrapping import Forward, call_inner

MOST_CHANGES = 3  # to a model, after which it is no longer compiled again
NOT_COMPILED = "the model runs frozen, but is not compiled: "


def install(model: nn.Module) -> None:
    """Compile the model from its next call on, or say why not."""
    if reason := _obstacle(model):
        return warn(NOT_COMPILED + reason)
    for module in _entries(model):
        if not isinstance(vars(module).get("forward"), Compiled):
            Compiled.wrap(module)
        if _is_transformers(module) and module.can_generate() and "generate" not in vars(module):
            vars(module)["generate"] = Generate(module)


def remove(model: nn.Module) -> None:
    Compiled.unwrap(model)
    for own in map(vars, model.modules()):
        if isinstance(own.get("generate"), Generate):
            del own["generate"]


def _obstacle(model: nn.Module) -> str | None:
    try:
        from ...host.torch_private import compiler
        from ..compile import inductor  # noqa: F401
    except (ImportError, AttributeError) as error:
        return f"torch {torch.__version__} has changed its compiler ({error}); upgrade sparsekit"
    if any(each.is_cpu for each in model.parameters()) and not compiler.has_cpp_compiler():
        return "TorchInductor needs a C++ compiler, and found none; install one, or set CXX"
    return None


def _is_transformers(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def _entries(model: Any) -> list[Any]:
    """The modules to compile. What wraps a transformers model, such as a tokenizer, is left out."""
    if _is_transformers(model):
        has_encoder = getattr(model.config, "is_encoder_decoder", False)
        return [model, model.get_encoder()] if has_encoder else [model]
    inner = [child for child in model.children() if any(map(_is_transformers, child.modules()))]
    return [each for child in inner for each in _entries(child)] or [model]


def _call(frozen_model: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
    """`guards` knows the model by this argument's name."""
    return call_inner(frozen_model, inner, args, kwargs)


class _Start(NamedTuple):
    watch: Watch
    programs: dict[folding.Folded, Any]
    call: Callable[..., Any]


class Compiled(Forward):
    """Pickles name this class."""

    def __init__(self, module: nn.Module, inner: Any = None) -> None:
        super().__init__(module, inner)
        self._starts, self._is_given_up, self._lock = 0, False, Lock()
        self._current: _Start | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self.module, self.inner, args, kwargs
        if torch.compiler.is_compiling() or is_watched() or self._is_given_up:
            return call_inner(*given)
        if starts_a_cache_for_cuda_graphs(kwargs):
            return call_inner(*given)
        current = self._current
        if current is None or not current.watch.holds():
            current = self._renewed(current)
        if current is None or current.watch.needs_gradients():
            return call_inner(*given)
        from ...host.torch_private import compiler

        with compiler.tracing_settings(), folding.under_a_watch(current.programs):
            return current.call(*given)

    def _renewed(self, stale: Any) -> _Start | None:
        with self._lock.current:
            if self._current is stale and not self._is_given_up:
                reason = _obstacle(self.module)
                if self._starts > MOST_CHANGES:
                    reason = "its attributes, hooks or modules keep changing between calls"
                self._current = None if reason else self._started()
                self._starts, self._is_given_up = self._starts + 1, bool(reason)
                if reason:
                    warn(NOT_COMPILED + reason)
            return self._current

    def _started(self) -> _Start:
        """Start afresh, on a new code object, since that is where Dynamo keeps what it compiled."""
        from ..compile import inductor

        programs = {block: block.refresh() for block in folding.Folded.within(self.module)}
        call = types.FunctionType(_call.__code__.replace(), globals())
        options = inductor.options() | {"guard_filter_fn": guards.to_keep}
        compiled = torch.compile(call, dynamic=True, options=options)
        return _Start(Watch(self.module), programs, compiled)
