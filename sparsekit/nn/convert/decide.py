"""Decide what becomes of one layer, without changing it. `load` and `explain` ask here too."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...backends.contract import Problem
from ...backends.registry import DENSE
from ...backends.source import Source
from ...errors import InvalidValueError, UnsupportedError
from ...host.modes import unwatched
from ...ops.packing import rounded, unanalysed
from ...ops.planned import PlannedWeight
from ...options import Options
from ...planning.analysis import choose_layouts, problem_of
from ...planning.choice import lacking_int8, remedy, until_calibrated
from ...planning.estimator import Estimator
from ...planning.planner import Selection, candidates
from ...planning.probes import first_use
from ...weights.formats.quantized import check_finite, check_supported
from ...weights.matrix import DenseMatrix, Matrix
from ..frozen import dead_channels
from ..layers import kinds, shards, stock
from ..layers.mixins import SparseLayer, options_of
from ..tensor.pattern import PatternWatch
from ..tensor.storage import matrix_for
from ..tensor.trainable import is_quantized
from ..tensor.weight import SparseWeight, codes_of, parameter
from . import discovery
from .discovery import Site
from .request import Request

FEWEST_INT8_CHANNELS = 8  # with fewer, unfolding x costs more than int8 saves


@dataclass(frozen=True)
class LayerPlan:
    """The plan for one layer, and whether it is worth converting for."""

    source: Source
    estimator: Estimator
    selection: Selection
    options: Options
    refusal: str | None  # None if it is to be converted
    stays_in_place: bool = False  # the layer keeps its own parameter
    erasure: str | None = None  # why it is not to be rounded, though that was asked for

    def pack(self, site: Site, warned: list[bool]) -> SparseWeight:
        """The weight to install: packed, unless another process shares the one that is there.

        `warned` is for its `PatternWatch`.
        """
        watch = PatternWatch(had_mask=stock.has_masked_weight(site.layer), warned=warned)
        use = kinds.use_of(site.layer)
        with unwatched():
            if site.is_in_shared_memory and not self.options.frozen:
                return parameter(stock.held_weight(site.layer).data, self.options, use, watch)
            planned = PlannedWeight(self.source, self.estimator, self.selection, self.options)
        return parameter(planned, self.options, use, watch)


@dataclass(frozen=True)
class Unplanned:
    """A layer that is to stay as it is: for a reason, or since it is converted as asked already."""

    refusal: str | None = None


Decision = LayerPlan | Unplanned


def decide(site: Site, request: Request, options: Options) -> Decision:
    """The decision for a layer with the values that it has."""
    if refusal := request.refusal_for(site, options):
        return Unplanned(refusal)
    if site.packed_weight is not None and is_settled(site, options):
        return Unplanned()
    values = stock.current_weight(site.layer)
    if options.quantize and site.name in request.input_sizes:
        early = dead_channels.rounded_early(values, request.input_sizes[site.name])
        if not (plan := plan_layer(site, early, options)).erasure:
            return plan
    return plan_layer(site, values, options)


def plan_layer(site: Site, values: Tensor | Matrix, options: Options) -> LayerPlan:
    """Plan a layer. `values` is its weight with any mask applied, and is only read.

    As a tensor it has the layer's own shape, and as a `Matrix` it is (out, in).
    """
    if site.stays_in_place(options):
        assert isinstance(values, Tensor)
        return _plan_in_place(site, values, options)
    with unwatched(), naming(site.name or "the layer"):
        matrix = values
        if not isinstance(matrix, Matrix):
            use = kinds.use_of(site.layer)
            codes = codes_of(matrix) if getattr(matrix, "use", use)[1:] == use[1:] else None
            matrix = codes or matrix_for(_plain(matrix).resolve_neg(), use)
        matrix, options, erased = rounded(matrix, options)
        source = Source(matrix)
        problem = problem_of(source.matrix, options.working_set)
        if unfit := unfit_backend(problem, options):
            options = dataclasses.replace(options, backend=None)
        estimator, selection = choose_layouts(source, options, problem)
    is_due = (
        isinstance(values, SparseWeight)
        or isinstance(site.layer, SparseLayer)
        or stock.is_masked(site.layer)  # folding a mask in saves its memory and a product
    )
    if erased and (site.tied_to or not is_due):
        refusal: str | None = erased
    else:
        refusal = None if is_due else unfit or refusal_by_plan(estimator, selection, options)
    return LayerPlan(source, estimator, selection, options, refusal, erasure=erased)


def unfit_backend(problem: Problem, options: Options) -> str | None:
    """Why a forced backend cannot take a convolution. For a linear layer, that is an error."""
    if problem.filter is None or options.backend is None:
        return None
    try:
        candidates(problem, options.backend)
    except UnsupportedError as error:
        why = "; ".join(dict.fromkeys(error.reasons.values()))
        return f"the backend {options.backend!r} cannot take it: {why}"
    return None


def _plan_in_place(site: Site, values: Tensor, options: Options) -> LayerPlan:
    """Plan a layer that is not packed. A tied one's zeros are the embedding's, and so may train."""
    options = dataclasses.replace(options, keep_pattern=False)
    with unwatched(), naming(site.name):
        first_use.probe_floats(values, options)
        planned = unanalysed(values.detach(), options)
        source = Source(DenseMatrix(values.detach()))
    estimator, selection = planned.estimator, planned.selection
    is_due = selection.backends != (DENSE,) or isinstance(site.layer, SparseLayer)
    refusal = None if is_due or site.tied_to is None else discovery.needed_dense(site.tied_to)
    return LayerPlan(source, estimator, selection, options, refusal, stays_in_place=True)


def check_quantizable(sites: list[Site], request: Request) -> None:
    """Raise any error of rounding while the model is whole, since rounding cannot be undone."""
    for site in sites:
        options = request.for_site(site, 0)
        is_new = not is_quantized(stock.source(site.layer, "weight"))
        if options.quantize and is_new and request.refusal_for(site, options) is None:
            with unwatched(), naming(site.name or "the layer"):
                values = _plain(stock.current_weight(site.layer))
                check_supported(options.quantize, values.dtype, values.device)
                check_finite(options.quantize, values)


def _plain(values: Tensor) -> Tensor:
    return values.backing.read() if isinstance(values, SparseWeight) else values.detach()


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Start an error's message with a layer's name."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}", error.reasons) from None
    except InvalidValueError as error:
        raise InvalidValueError(f"{name}: {error}") from None


def refusal_by_plan(estimator: Estimator, selection: Selection, options: Options) -> str | None:
    """Why a stock layer with this plan is not worth converting, or None if it is."""
    problem = estimator.problem
    if options.keep_pattern and problem.structure.nnz == 0:
        return "it is all zeros, as a new adapter is, and keep_pattern would never let it train"
    if problem.filter and problem.quantize and options.backend is None:
        # By shape and not by prices, so that the answers do not depend on the profile.
        channels = problem.structure.shape[1] // problem.filter.taps
        if channels < FEWEST_INT8_CHANNELS:
            return "with so few input channels, it would be slower in int8"
    has_pattern = options.keep_pattern and problem.structure.nnz < problem.weights
    if selection.backends != (DENSE,) or options.backend is not None or has_pattern:
        return None
    if problem.quantize:
        return lacking_int8(problem)
    if not estimator.knows(DENSE, options.rows[0]):
        return f"it would run dense {until_calibrated(problem)}"
    return f"it would gain neither speed nor memory{remedy(estimator, options)}"


def is_settled(site: Site, options: Options) -> bool:
    """Whether a site's layers are converted already, with these options."""
    if site.stays_in_place(options):
        own = dataclasses.replace(options, keep_pattern=False)
        return all(isinstance(each, SparseLayer) and each._options == own for each in site.modules)
    weight: Any = shards.local(site.layer._parameters.get("weight"))
    return (
        all(isinstance(each, SparseLayer) and not stock.is_masked(each) for each in site.modules)
        and isinstance(weight, SparseWeight)
        and weight.backing.options == options
        and all(options_of(each) == options for each in site.modules)
    )
