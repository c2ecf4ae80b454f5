"""`freeze(compile=True)`: run a model's calls, and those of its `generate`, through torch.compile.

Checking Dynamo's guards would take a fifth of a small model's time. So those on the model's own
modules are dropped, and a `Watch` stands in for them. All others stay.
"""

import re
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import warn
from ...host.modes import is_watched
from . import folding
from .watch import TABLES, Watch, is_constant

MOST_CHANGES = 3  # to a model, after which it is no longer compiled again

# In a guard's source: the path to a module, and then an attribute and any subscripts.
_MODULE = re.compile(r"L\['frozen_model'\](?:\._modules\['[^']*'\])*")
_ATTRIBUTE = re.compile(r"(?:\.__dict__)?(?:\.(\w+)|\['(\w+)'\])?((?:\[[^\]]*\])*)")
_BY_PLACE = re.compile(r"(?:dict\.__getitem__\(.*, )?list\(dict\.keys\((.*)\)\)(\[\d+\])\)?")
_OF_IDENTITY = "TYPE_MATCH", "ID_MATCH", "DUPLICATE_INPUT", "EMPTY_NN_MODULE_HOOKS_DICT"


def install(model: nn.Module) -> None:
    """Compile the model from its next call on, or say why not."""
    if reason := _obstacle(model):
        return warn(f"the model runs frozen, but is not compiled: {reason}")
    for module in _entries(model):
        if module._compiled_call_impl is None:
            module._compiled_call_impl = Compiled(module)
        if _is_transformers(module) and module.can_generate() and "generate" not in vars(module):
            vars(module)["generate"] = Generate(module)


def remove(model: nn.Module) -> None:
    for own in map(vars, model.modules()):
        for name, kind in [("_compiled_call_impl", Compiled), ("generate", Generate)]:
            if isinstance(own.get(name), kind):
                del own[name]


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


def _call(frozen_model: nn.Module, args: Any, kwargs: Any) -> Any:
    return frozen_model._call_impl(*args, **kwargs)


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    """Those that a `Watch` does not cover. Of any that differ only by the layer, one is enough.

    A frame after a graph break may serve any module. It has no `frozen_model`, and so keeps all.
    """
    first_paths: dict[tuple[str, int], str] = {}

    def is_needed(guard: Any) -> bool:
        source = guard.orig_guard.name
        if entry := _BY_PLACE.fullmatch(source):  # a key or a value of a dict
            source = entry[1] + entry[2]
        if (path := _MODULE.search(source)) is None:
            return True
        before, after = source[: path.start()], source[path.end() :]
        if before.endswith("type(") or after.startswith(".__class__"):
            return first_paths.setdefault((before + after, id(guard.value)), source) == source
        after = after.replace(".config.config", ".config")  # a `ConfigView` never changes
        return bool(before) or not _is_watched(after, guard)

    return list(map(is_needed, guards))


def _is_watched(access: str, guard: Any) -> bool:
    """Whether a `Watch` sees any change that would fail a guard on this part of a module."""
    if (found := _ATTRIBUTE.fullmatch(access)) is None:
        return False
    name, value = found[1] or found[2], guard.value
    if name in ("_forward_hooks", "_forward_pre_hooks"):
        return not found[3]
    if name is None or name in (*TABLES, "_flat_facts"):
        return True
    is_fixed = isinstance(value, nn.Module | nn.Parameter) or is_constant(value)
    return not found[3] and (is_fixed or guard.guard_type in _OF_IDENTITY)


class Compiled:
    """What a module's call runs in place of `_call_impl`. Copies and pickles leave it out."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._changes, self._lock = module, -1, threading.Lock()
        self._current: tuple[Watch, Callable[..., Any]] | None = None

    @property
    def is_given_up(self) -> bool:
        return self._changes > MOST_CHANGES

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if torch.compiler.is_compiling() or is_watched() or self.is_given_up:
            return module._call_impl(*args, **kwargs)
        from ...host.torch_private import compiler

        current = self._current
        if current is None or not current[0].holds():
            current = self._renewed(current)
        if current is None or (torch.is_grad_enabled() and _any_trains(current[0].tensors)):
            return module._call_impl(*args, **kwargs)
        with compiler.tracing_settings(), folding.under_a_watch():
            return current[1](module, args, kwargs)

    def _renewed(self, stale: Any) -> tuple[Watch, Callable[..., Any]] | None:
        """Start afresh, on a new code object, since that is where Dynamo keeps what it compiled."""
        from ..compile import inductor

        with self._lock:
            if self._current is stale:
                self._changes += 1
                folding.refresh(self._module)
                call = types.FunctionType(_call.__code__.replace(), globals())
                options = inductor.options() | {"guard_filter_fn": _guards_to_keep}
                fresh = Watch(self._module), torch.compile(call, dynamic=True, options=options)
                self._current = None if self.is_given_up else fresh
                if self.is_given_up:
                    warn(
                        "the model's attributes, hooks or modules keep changing between calls, so "
                        "it now runs frozen, but is not compiled"
                    )
            return self._current


def _any_trains(tensors: Sequence[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


class Generate:
    """A model's `generate`, with a static cache unless the caller needs another.

    The model's `generation_config` is left alone, since it would be saved. Pickles name this class.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if isinstance(model._compiled_call_impl, Compiled) and self._may_be_static(args, kwargs):
            kwargs["cache_implementation"] = "static"
            if model.device.type == "cpu":  # or one long prompt would make every later cache long
                vars(model).pop("_previous_max_cache_length", None)
            elif not (kwargs.get("compile_config") or model.generation_config.compile_config):
                kwargs["compile_config"] = _for_cuda_graphs()
        return type(model).generate(model, *args, **kwargs)

    def _may_be_static(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Not if the caller gives a cache or gets it back, or if tokens may be taken out of it."""
        if len(args) > 1 or not getattr(self.model, "_can_compile_fullgraph", False):
            return False
        configs = filter(None, [self.model.generation_config, kwargs.get("generation_config")])
        sources = [*map(vars, configs), kwargs]
        return not any(
            (own.get(name) is not None and own[name] is not False)
            for own in sources
            for name in _NOT_STATIC
        ) and all(own.get("use_cache") is not False for own in sources)


def _for_cuda_graphs() -> Any:
    """On a GPU, transformers compiles each step after the first itself. This adds our joining."""
    from transformers import CompileConfig

    from ..compile import inductor

    options = inductor.options() | {"triton.cudagraphs": True}
    return CompileConfig(mode=None, options=options)  # type: ignore[arg-type]


_NOT_STATIC = (
    "cache",
    "past_key_values",
    "cache_implementation",
    "return_dict_in_generate",
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "custom_generate",
    "generation_config",
)
