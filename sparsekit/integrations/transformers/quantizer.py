"""The plug-in by which transformers opens a compact folder, and converts a model as it loads.

It leaves no trace: the result is an ordinary converted model, with the stock config.
"""

import contextvars
import dataclasses
from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "sparsekit"


@dataclasses.dataclass
class Asked:
    """The wishes of `sparsekit.from_pretrained`, and what it is told in return."""

    request: Any = None
    folder: Path | None = None
    weights: str | None = None  # the file to read, if the config does not tell
    summary: Any = None  # of the layers, whose warnings it gives itself
    error: Exception | None = None  # transformers hides those that come as a tensor is read


asked = contextvars.ContextVar[Asked]("asked")


@register_quantization_config(METHOD)
class SparsekitConfig(QuantizationConfigMixin):
    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]


def with_parts(config: Any) -> list[Any]:
    """A config, and all those inside it. Each may be loaded by itself."""
    parts = filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return [config, *(each for part in parts for each in with_parts(part))]


@register_quantizer(METHOD)
class SparsekitQuantizer(HfQuantizer):
    is_trainable, is_serializable = True, lambda *_: True

    def __init__(self, quantization_config: Any, pre_quantized: bool = True) -> None:
        # Said to quantise on the fly, transformers reads one tensor at a time.
        super().__init__(quantization_config, pre_quantized=False)
        self._asked = asked.get(Asked())
        self._weights, self._is_marked = self._asked.weights, pre_quantized
        self._packing: Any = None

    def update_attn_implementation(self, config: Any) -> Any:
        """This is the hook that comes before the weights are looked for.

        config.json must not name them: without the plug-in, transformers would then find no tensor
        that it knows there, and make them all up.
        """
        from ...files.folders import COMPACT, stock_weights

        for each in with_parts(config):
            vars(each).pop("quantization_config", None)
        # A model that was made from a compact folder's config has the mark, and ordinary weights.
        source = self._asked.folder or config.name_or_path
        is_stock = source and stock_weights(Path(source)) and not Path(source, COMPACT).exists()
        if self._is_marked and not is_stock:
            self._weights = self._weights or COMPACT
        if self._weights:
            config.transformers_weights = self._weights
        return config

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        from .packing import Packing

        if self._weights:
            del model.config.transformers_weights
        self._packing = Packing(model, self._asked, kwargs["device_map"])
        self._files, self._dtype = kwargs["checkpoint_files"], dtype

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        """If we read the files, their tensors come renamed already."""
        if self._packing and self._packing.reads(self._files, weight_conversions, self._dtype):
            return []
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._packing is not None and self._packing.takes(param_name)

    def get_quantize_ops(self) -> Any:
        return self._packing

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        packing, self._packing = self._packing, None
        del model.hf_quantizer
        packing.finish()
        return model
