"""Give a `TransformerEncoder` with sparse layers the same outputs at padding as a stock one.

For inference, a stock encoder drops the padding into a nested tensor, and puts zeros back after its
last layer. Attention takes nested tensors only on a fused path, which a packed weight turns off. So
the encoder is told not to nest, and a hook puts the zeros in.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...host.concurrency import complete
from ..tensor.trainable import is_meant_to_train
from .mixins import SparseLayer

_NESTED = "_nested_before_sparsekit"
_KEYWORDS = {"src_mask", "is_causal", "src_key_padding_mask"}  # with which an encoder calls a layer


class ZerosAtPadding:
    """The hook on each of an encoder's layers, any of which may come to be the last.

    Pickles name this class.
    """

    def __init__(self, encoder: Any, layer: nn.Module) -> None:
        self.first = None if layer is encoder.layers[0] else encoder.layers[0]  # or it is a cycle
        self.checks_mask = getattr(encoder, "mask_check", True)

    def __call__(self, layer: nn.Module, args: Any, kwargs: dict[str, Any], y: Tensor) -> Tensor:
        if not self._would_nest(self.first or layer, args, kwargs):
            return y
        padding = kwargs["src_key_padding_mask"] != 0
        has_holes = self.checks_mask and (padding[:, :-1] > padding[:, 1:]).any()
        return y if has_holes else y.masked_fill(padding[..., None], 0)

    def _would_nest(self, first: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        """The conditions of `TransformerEncoder.forward`, but for those on the mask's values."""
        if kwargs.keys() != _KEYWORDS or kwargs["src_key_padding_mask"] is None:
            return False
        if first.training or args[0].ndim != 3 or kwargs["src_mask"] is not None:
            return False
        if self.checks_mask and torch.compiler.is_compiling():
            return False
        if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
            return False
        if torch.overrides.has_torch_function(args[:1]):
            return False
        trains = args[0].requires_grad or any(map(is_meant_to_train, first.parameters()))
        return not (trains and torch.is_grad_enabled())


@contextlib.contextmanager
def without_nesting(model: nn.Module) -> Iterator[None]:
    """Keep the model's encoders from nesting for a while, and for as long as they are sparse."""
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder)]
    try:
        for encoder in encoders:
            vars(encoder).setdefault(_NESTED, encoder.use_nested_tensor)
            encoder.use_nested_tensor = False
        yield
    finally:
        complete(functools.partial(_settle, encoders))


def _settle(encoders: list[nn.TransformerEncoder]) -> None:
    """Give each encoder its hooks, or if it has no sparse layer, let it nest again."""
    for encoder in (each for each in encoders if _NESTED in vars(each)):
        is_stock = not any(isinstance(module, SparseLayer) for module in encoder.modules())
        for layer in encoder.layers:
            keys = [k for k, hook in layer._forward_hooks.items() if type(hook) is ZerosAtPadding]
            for key in keys if is_stock else ():
                layer._forward_hooks.pop(key, None)
                layer._forward_hooks_with_kwargs.pop(key, None)
            if vars(encoder)[_NESTED] and not (is_stock or keys):
                layer.register_forward_hook(ZerosAtPadding(encoder, layer), with_kwargs=True)
        if is_stock:
            encoder.use_nested_tensor = vars(encoder)[_NESTED]
            del vars(encoder)[_NESTED]
