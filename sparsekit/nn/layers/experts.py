"""A mixture's experts as linear layers, and the forward pass of transformers that calls them.

transformers holds all the experts of one projection in a parameter of three dimensions. An
`ExpertLayers` takes its place, so each expert is planned, pruned and saved as any layer is.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import OperandError
from ...host import torch_private
from ..frozen.read_only import ReadOnly
from .expert_adapters import watch_for_peft

IMPLEMENTATION = "sparsekit"  # as `experts_implementation`

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, ExpertLayers]" = weakref.WeakValueDictionary()


class TransposedExpert(nn.Module):
    """An expert that stores its weight as (in, out). Pickles name this class."""

    weight: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return input @ self.weight


class _Stacked(ReadOnly):
    @staticmethod
    def refusal() -> OperandError:
        return OperandError(
            "this is a copy of converted experts' weights, so a write to it would be lost; use "
            "load_state_dict, or call sparsekit.restore(model) first"
        )


class ExpertLayers(nn.ModuleList):
    """One projection of every expert. Pickles name this class."""

    def __init__(self, layers: Iterable[nn.Module], width: int, share: float) -> None:
        """Each layer has `width` outputs, and gets this `share` of the tokens on average."""
        super().__init__(layers)
        self.width, self.share = width, share
        self._announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._announce()

    def _announce(self) -> None:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, forward)
        watch_for_peft()
        self.number = next(_numbers)  # by which a compiled graph finds it
        _by_number[self.number] = self

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """Multiply rows that are sorted by expert. Any beyond the `counts` give zeros."""
        if not torch.compiler.is_compiling():
            return self._in_turn(x, counts)
        if not (torch.is_grad_enabled() or torch_private.is_exporting()):
            return _in_turn(x, counts, self.number, self.width)
        # A graph's shapes cannot depend on the routing, so every expert gets every row.
        owners = (torch.arange(len(x), device=x.device)[:, None] >= counts.cumsum(0)).sum(1, True)
        nothing = x.new_zeros(len(x), self.width)
        return sum((layer(x).where(owners == i, 0) for i, layer in enumerate(self)), nothing)

    def _in_turn(self, x: Tensor, counts: Tensor) -> Tensor:
        parts, start = [], 0
        needs_all = torch.is_grad_enabled()  # an idle expert gets a gradient of zeros, as DDP asks
        for layer, count in zip(self, counts.tolist(), strict=True):
            if count or needs_all:
                parts.append(layer(x[start : start + count]))
                start += count
        return torch.cat([*parts, x.new_zeros(len(x) - start, self.width)])

    def stacked(self) -> Tensor:
        """A new tensor of all the weights, as transformers holds them."""
        with torch.no_grad():
            return torch.stack([layer.get_parameter("weight").clone() for layer in self])

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """One tensor, under the stock name. `keep_vars` gives each expert's own parameter."""
        if kwargs.get("keep_vars") or not kwargs.get("prefix"):
            return super().state_dict(*args, **kwargs)
        kwargs["destination"][kwargs["prefix"].removesuffix(".")] = _Stacked(self.stacked())
        return kwargs["destination"]


def unstack_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The hook that lets `load_state_dict` take the stock names. Pickles name this function."""
    for name, layers in module.named_children():
        if isinstance(layers, ExpertLayers) and prefix + name in state:
            weights = enumerate(state.pop(prefix + name))
            state.update({f"{prefix}{name}.{i}.weight": weight for i, weight in weights})


@torch.library.custom_op("sparsekit::experts", mutates_args=())
def _in_turn(x: Tensor, counts: Tensor, number: int, width: int) -> Tensor:
    return _by_number[number]._in_turn(x, counts).to(x.dtype)


@_in_turn.register_fake
def _(x: Tensor, counts: Tensor, number: int, width: int) -> Tensor:
    return x.new_empty(x.shape[0], width)


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Send each token to its experts, and add up their outputs by the router's weights.

    The index one past the last expert stands for none.
    """
    if not isinstance(module.down_proj, ExpertLayers):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        return ALL_EXPERTS_FUNCTIONS["auto"](module, hidden_states, top_k_index, top_k_weights)
    count, (tokens, chosen) = len(module.down_proj), top_k_index.shape
    experts, order = top_k_index.flatten().long().sort()
    counts = experts.new_zeros(count + 1).index_add_(0, experts, torch.ones_like(experts))[:count]
    real = experts.clamp(max=count - 1) if module.has_bias or module.has_post_expert_norm else None

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(module, name)(x, counts)
        return y + getattr(module, f"{name}_bias")[real] if module.has_bias else y

    x = hidden_states.index_select(0, order // chosen)
    if module.has_gate:
        y = project("down_proj", module._apply_gate(project("gate_up_proj", x)))
    else:
        y = project("down_proj", module.act_fn(project("up_proj", x)))
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y, real)
    weights = top_k_weights if real is None else top_k_weights * (top_k_index < count)
    by_token = y.index_select(0, order.argsort()).view(tokens, chosen, y.shape[1])
    return (by_token * weights[..., None]).sum(1).to(hidden_states.dtype)
