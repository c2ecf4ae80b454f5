"""The drop-in `nn.Linear`, and the classes that other converted layers are given."""

import abc
import functools
from typing import Any, Unpack

import torch
from torch import nn

from ...errors import InvalidTypeError
from ...host.modes import unwatched
from ...ops.packing import pack
from ...options import LayerArguments, Options, checked, takes_options
from ...weights.matrix import DenseMatrix, SparseMatrix, as_matrix, format_of
from ..tensor.pattern import PatternWatch
from ..tensor.trainable import is_meant_to_train, let_train
from ..tensor.weight import can_wrap, codes_of, parameter
from . import kinds
from .mixins import ConvolutionLayer, LinearLayer, LinearLayerOfX, SparseLayer, copy_of, options_of
from .stock import current_parameter, has_masked_weight, warn_of_hooks


class SparseLinear(LinearLayer, nn.Linear, metaclass=abc.ABCMeta):
    """An `nn.Linear` that runs on whichever backend is fastest for its weight and row count.

    Its weight reads and writes as a dense one does, and the next call uses the new values.
    """

    _stock = nn.Linear

    @takes_options
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[LayerArguments],
    ) -> None:
        """Initialise as `nn.Linear` does."""
        whole = Options().updated(checked(options))
        format_of(dtype or torch.get_default_dtype())  # which refuses any but a float
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_options(whole)
        if can_wrap(self.weight):
            self._adopt(self.weight)
            # A fresh weight is about to be overwritten, so it is packed only to check or round it.
            if whole.backend is not None or whole.measure or whole.quantize:
                self.weight.backing.pack(owned=False)  # type: ignore[attr-defined]

    @classmethod
    @takes_options
    def from_linear(cls, linear: nn.Linear, **options: Unpack[LayerArguments]) -> "SparseLinear":
        """A layer with a copy of `linear`'s parameters. `linear` is left untouched.

        Pruning masks and parametrisations are folded in. A copy of a SparseLinear keeps each of
        that layer's options that is not given.
        """
        if not isinstance(linear, nn.Linear):
            raise InvalidTypeError(f"from_linear got a {type(linear).__name__}; pass an nn.Linear")
        if kinds.has_own_forward(linear):
            raise InvalidTypeError(
                f"{type(linear).__name__} has a forward of its own, which a SparseLinear would "
                "not run; pass a plain nn.Linear that holds its parameters"
            )
        warn_of_hooks(linear)
        weight, bias = (current_parameter(linear, name) for name in ("weight", "bias"))
        given = checked(options)
        whole = options_of(linear).thawed().updated(given)
        layer = cls(1, 1, device="meta", dtype=weight.dtype, **given)
        layer._set_options(whole)
        layer.out_features, layer.in_features = weight.shape
        layer.bias = copy_of(bias)
        if weight.is_meta:
            layer.weight = copy_of(weight)
        else:
            with unwatched():
                matrix = codes_of(weight) or as_matrix(weight)
                if isinstance(matrix, SparseMatrix):
                    matrix = DenseMatrix(matrix.to_dense(), owned=True)
                planned = pack(matrix, whole)
            watch = PatternWatch(had_mask=has_masked_weight(linear))
            layer.weight = parameter(planned, whole, watch=watch)
            let_train(layer.weight, is_meant_to_train(weight))
        return layer.train(linear.training)


@functools.cache
def sparse_class(stock: type[nn.Module]) -> type[SparseLayer]:
    """A subclass of `stock`, so that code which tells layers by their class still knows it."""
    if stock is nn.Linear:
        return SparseLinear

    def reduce(layer: SparseLayer, _: Any) -> tuple[Any, ...]:
        return _blank, (stock,), layer.__getstate__()

    members = {"_stock": stock, "__reduce_ex__": reduce, "__module__": __name__}
    if "__repr__" in vars(stock):  # Conv1D's names its class outright
        members["__repr__"] = lambda layer: f"Sparse{stock.__repr__(layer).removeprefix('Sparse')}"
    kind, name = kinds.kind_of_class(stock), f"Sparse{stock.__name__}"
    assert kind is not None
    if kind.is_convolution:
        return type(name, (ConvolutionLayer, stock), members)
    mixin = LinearLayerOfX if kind.argument == "x" else LinearLayer
    return SparseLinear.register(type(name, (mixin, stock), members))


def _blank(stock: Any) -> SparseLayer:
    """An empty instance, for unpickling. Released pickles call this."""
    return object.__new__(sparse_class(stock))
