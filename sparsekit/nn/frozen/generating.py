"""A compiled transformers model's `generate`, with a static cache where that suits the call."""

from typing import Any

from torch import Tensor

LONGEST = 4096  # new tokens. A static cache for more would take long to clear, and may not fit.
# With these, the caller gives a cache or gets it back, or tokens are taken out of it.
NOT_STATIC = (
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


class Generate:
    """It leaves the model's `generation_config` alone, since that would be saved.

    Pickles name this class.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, settings = self.model, vars(self.model.generation_config) | kwargs
        if len(args) < 2 and _may_be_static(model, settings):
            kwargs["cache_implementation"] = "static"
            if model.device.type == "cpu":  # or one long prompt would make every later cache long
                vars(model).pop("_previous_max_cache_length", None)
            elif settings.get("compile_config") is None:
                kwargs["compile_config"] = _for_cuda_graphs()
        return type(model).generate(model, *args, **kwargs)


def starts_a_cache_for_cuda_graphs(kwargs: dict[str, Any]) -> bool:
    """Whether a call of `forward` would allocate a static cache on a GPU.

    It must not be compiled: transformers marks the cache's addresses as fixed only in an eager
    call, and without those marks the later steps get no CUDA graph.
    """
    if not any(map(_is_on_a_gpu, kwargs.values())):
        return False
    caches = (getattr(each, "self_attention_cache", each) for each in kwargs.values())
    return any(
        getattr(each, "is_compileable", False) and not each.is_initialized for each in caches
    )


def _is_on_a_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _may_be_static(model: Any, settings: dict[str, Any]) -> bool:
    """peft cannot always prepare inputs for a static cache, nor Falcon its ALiBi."""
    if "prepare_inputs_for_generation" in vars(model) or not model._can_compile_fullgraph:
        return False
    if getattr(model.config, "alibi", False):
        return False
    if any(settings.get(name) is not None and settings[name] is not False for name in NOT_STATIC):
        return False
    length = settings.get("max_new_tokens") or settings.get("max_length") or 0
    return settings.get("use_cache") is not False and length <= LONGEST


def _for_cuda_graphs() -> Any:
    """On a GPU, transformers compiles each step after the first itself. This adds our joining."""
    from transformers import CompileConfig

    from ..compile import inductor

    options = inductor.options() | {"triton.cudagraphs": True}
    return CompileConfig(mode=None, options=options)  # type: ignore[arg-type]
