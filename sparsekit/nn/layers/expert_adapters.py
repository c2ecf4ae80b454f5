"""Give a mixture its fused parameters back before peft adapts them.

peft would otherwise find no such parameter, and drop that part of the adapter. It has no hook for
this, so its method that adds an adapter is wrapped, once any experts have been split.
"""

import functools
import importlib
from typing import Any

from ...errors import warn
from ...host.imports import when_imported

_TUNERS = "peft.tuners.tuners_utils"
# By the second kind, adapters from before the experts were fused name them.
_FUSED, _APART = ("gate_up_proj", "up_proj", "down_proj"), ("gate_proj", "w1", "w2", "w3")


@functools.cache
def watch_for_peft() -> None:
    when_imported(_TUNERS, _wrap)


def _wrap() -> None:
    tuner = importlib.import_module(_TUNERS).BaseTuner
    stock = tuner.inject_adapter

    @functools.wraps(stock)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        _restore_targets(model, self.peft_config[adapter_name])
        return stock(self, model, adapter_name, *args, **kwargs)

    tuner.inject_adapter = inject_adapter


def _restore_targets(model: Any, config: Any) -> None:
    from ..convert.restore import restore
    from ..convert.split_experts import is_split

    found = [m for name, m in model.named_modules() if is_split(m) and _is_target(name, config)]
    if found:
        warn(
            "the adapter may change the experts, so they are stock parameters again and run dense. "
            "For speed, merge it into the original model, and convert that"
        )
    for module in found:
        restore(module)


def _is_target(name: str, config: Any) -> bool:
    modules = getattr(config, "target_modules", None)
    if isinstance(modules, str) and modules.lower() == "all-linear":
        return True
    keys = [f"{name}.{last}" for last in (*_FUSED, *_APART)]
    if modules and any(
        importlib.import_module(_TUNERS).check_target_module_exists(config, key) for key in keys
    ):
        return True
    kinds = "target_parameters", "modules_to_save"
    others = [each for kind in kinds for each in getattr(config, kind, None) or ()]
    return any(f".{each}." in f".{key}." for each in others for key in keys)
