"""The kinds of layer that sparsekit knows.

A class is told by its name and its package, so that no library need be imported to look for it.
"""

from dataclasses import dataclass

from torch import nn

from ...options import Use


@dataclass(frozen=True)
class Kind:
    package: str
    name: str
    dimensions: int = 2  # of its weight: more than two make it a convolution
    is_transposed: bool = False  # it stores (in, out)
    argument: str = "input"  # what its `forward` calls x
    refusal: str | None = None  # why no layer of this kind is converted

    @property
    def is_convolution(self) -> bool:
        return self.dimensions > 2


_TRANSPOSED = "it is a transposed convolution, for which sparsekit has no kernel"
KINDS = (
    Kind("torch.nn.", "Linear"),
    Kind("torch.nn.", "Conv1d", 3),
    Kind("torch.nn.", "Conv2d", 4),
    Kind("torch.nn.", "Conv3d", 5, refusal="sparsekit has no kernel for 3-D convolutions"),
    Kind("torch.nn.", "ConvTranspose1d", 3, refusal=_TRANSPOSED),
    Kind("torch.nn.", "ConvTranspose2d", 4, refusal=_TRANSPOSED),
    Kind("torch.nn.", "ConvTranspose3d", 5, refusal=_TRANSPOSED),
    Kind("transformers.", "Conv1D", is_transposed=True, argument="x"),
    Kind("transformers.", "FalconLinear"),
    Kind("sparsekit.", "TransposedExpert", is_transposed=True),
    Kind("torch_geometric.", "Linear", argument="x"),
)
_COMPUTING = ("forward", "_conv_forward")  # the methods that say what a layer computes


def _listed(cls: type) -> Kind | None:
    named = (kind for kind in KINDS if kind.name == cls.__name__)
    return next((kind for kind in named if cls.__module__.startswith(kind.package)), None)


def kind_of_class(cls: type) -> Kind | None:
    """The kind of the nearest of its classes that is listed."""
    return next(filter(None, map(_listed, cls.__mro__)), None)


def is_layer(module: nn.Module) -> bool:
    return kind_of_class(type(module)) is not None


def is_linear(module: nn.Module) -> bool:
    return is_layer(module) and not kind_of(module).is_convolution


def kind_of(layer: nn.Module) -> Kind:
    kind = kind_of_class(type(layer))
    assert kind is not None
    return kind


def use_of(layer: nn.Module, keep_pattern: bool = False) -> Use:
    kind = kind_of(layer)
    if not kind.is_convolution:
        return Use(keep_pattern, kind.is_transposed)
    given, count = vars(layer)["stride"], kind.dimensions - 2
    stride = tuple(map(int, given)) if isinstance(given, tuple | list) else (int(given),)
    return Use(keep_pattern, stride=stride if len(stride) == count else stride[:1] * count)


def has_own_forward(layer: nn.Module) -> bool:
    """Whether its class computes anything but what a listed one, or one of ours, does."""
    classes = type(layer).__mro__
    authors = [next((each for each in classes if name in vars(each)), None) for name in _COMPUTING]
    return not all(
        author is None or _listed(author) or author.__module__.startswith(f"{__package__}.")
        for author in authors
    )


def missing_kernel(layer: nn.Module) -> str | None:
    """Why sparsekit cannot compute what this layer does, or None if it can."""
    kind = kind_of(layer)
    if kind.refusal is None and kind.is_convolution and layer.groups != 1:
        return "it is a grouped or depthwise convolution, for which sparsekit has no kernel"
    return kind.refusal
