"""What `convert` makes of one layer. `load` and `explain` ask the same question here."""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .. import dispatch
from ..backends.registry import DENSE
from ..backends.source import Source
from ..dispatch import Use
from ..errors import InvalidTypeError, UnsupportedError
from ..options import Options, checked_flag
from ..planned import PlannedWeight, decide
from ..planning.planner import Estimator, Selection, until_calibrated
from ..planning.prices import UNKNOWN
from . import discovery, stock
from .discovery import Globs, Site
from .layers import SparseLayer
from .storage import matrix_for
from .weight import SparseWeight, parameter


@dataclass(frozen=True)
class Request:
    """The arguments of `convert`."""

    options: Options = dataclasses.field(default_factory=Options)
    keep_pattern: bool = False
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None

    @classmethod
    def checked(
        cls, options: Options, keep_pattern: bool, include: Globs, exclude: Globs
    ) -> "Request":
        globs = (
            discovery.checked_globs("include", include),
            discovery.checked_globs("exclude", exclude),
        )
        return cls(options, checked_flag("keep_pattern", keep_pattern), *globs)

    def as_code(self, call: str) -> str:
        """`call`, completed by the arguments that differ from the defaults."""
        given, usual = (vars(each.options) | vars(each) for each in (self, Request()))
        changed = {k: v for k, v in given.items() if v != usual[k] and k != "options"}
        arguments = [f"{k}={list(v) if isinstance(v, tuple) else v!r}" for k, v in changed.items()]
        return ", ".join([call, *arguments]) + ")"

    def for_layer(self, layer: nn.Module, working_set: int) -> tuple[Options, Use]:
        """Given no options, a layer that is already converted keeps its own."""
        if isinstance(layer, SparseLayer) and self.options == Options() and not self.keep_pattern:
            options, use = layer._options, layer._use
        else:
            options, use = self.options, Use(self.keep_pattern, stock.is_transposed(layer))
        if options.working_set is None:
            options = dataclasses.replace(options, working_set=working_set)
        return options, use


last_request: "weakref.WeakKeyDictionary[nn.Module, Request]" = weakref.WeakKeyDictionary()
"""For each converted model, so that `explain` can say why layers were left."""


@dataclass(frozen=True)
class Verdict:
    source: Source
    estimator: Estimator
    selection: Selection
    options: Options
    use: Use
    refusal: str | None  # None if it is to be converted

    def packed_parameter(self) -> SparseWeight:
        with dispatch.unwatched():
            packed = PlannedWeight(self.source, self.estimator, self.selection, self.options)
        return parameter(packed, self.options, self.use)


def judge(site: Site, values: Tensor, options: Options, use: Use) -> Verdict:
    """`values` is the weight, with any mask applied. It is only read."""
    with dispatch.unwatched():
        plain = values.backing.read() if isinstance(values, SparseWeight) else values.detach()
        source = Source(matrix_for(plain.resolve_neg(), use))
        try:
            estimator, selection = decide(source, options)
        except UnsupportedError as error:
            raise UnsupportedError(f"{site.name or 'the layer'}: {error}", error.reasons) from None
    is_due = (
        isinstance(values, SparseWeight)
        or isinstance(site.layer, SparseLayer)
        or stock.is_masked(site.layer)  # folding a mask in saves its memory and a product
    )
    refusal = None if is_due else refusal_by_plan(estimator, selection, options, use.keep_pattern)
    return Verdict(source, estimator, selection, options, use, refusal)


def refusal_by_plan(
    estimator: Estimator, selection: Selection, options: Options, keep_pattern: bool
) -> str | None:
    """For a plain layer with this plan. None if it does not."""
    problem = estimator.problem
    if keep_pattern and problem.structure.nnz == 0:
        return "it is all zeros, as a new adapter is, and keep_pattern would never let it train"
    has_pattern = keep_pattern and problem.structure.nnz < problem.weights
    if selection.layouts != (DENSE.layout,) or options.backend is not None or has_pattern:
        return None
    if estimator(DENSE, options.rows[0]).basis == UNKNOWN:
        return f"it would run dense {until_calibrated(problem)}"
    return "it would gain neither speed nor memory"


def is_settled(site: Site, options: Options, use: Use) -> bool:
    """Whether it is converted already, to this effect."""
    weight: Any = site.layer._parameters.get("weight")
    return (
        all(isinstance(each, SparseLayer) and not stock.is_masked(each) for each in site.modules)
        and isinstance(weight, SparseWeight)
        and (weight.backing.options, weight.use, site.layer._use) == (options, use, use)
    )


def check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"{function} got a {type(model).__name__}; pass a torch.nn.Module")
