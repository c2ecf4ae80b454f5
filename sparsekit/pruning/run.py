"""`prune`: go through a model's layers in the order in which it calls them."""

import contextlib
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InvalidValueError, warn
from ..files.archive import some
from ..host import pages
from ..host.modes import unwatched
from ..host.progress import Bar
from ..nn.convert import split_experts
from ..nn.convert.discovery import Globs, checked_globs
from ..nn.convert.request import Model, check_model
from ..nn.example.batches import Batch, Call, calls_of
from ..nn.example.sandbox import sandbox
from ..nn.layers import kinds
from ..nn.layers.encoders import without_nesting
from . import admm, passes, patterns, targets
from .blocks import Stage
from .inputs import Moments, rows_of
from .patterns import Sparsity
from .sweeps import Inputs, Sweeps, sweeps_for
from .targets import Target
from .trace import Run, Scopes, Trace

_ByBatch = dict[int, Tensor]
_Context = Callable[[], contextlib.AbstractContextManager[Any]]

MAGNITUDE, WANDA, ADMM = METHODS = ("magnitude", "wanda", "admm")
NOTABLE = 0.25  # times the weights that are pruned: so many others are worth a warning
LEAST_LIKENESS = 0.3  # a cosine below which two passes are taken to have brought different rows


def prune(
    model: Model,
    sparsity: float | str,
    data: Iterable[Batch] | None = None,
    *,
    method: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
) -> Model:
    """Set weights of a model's linear layers and convolutions to zero, in place, and return it.

    The weights stay ordinary tensors, and `convert` then makes their zeros pay. Pruning costs
    quality, which `compare` measures.

    Args:
        sparsity: The share of each layer's weights to set to zero, or "2:4".
        data: Batches like those that the model will meet. Each is a tensor, a tuple of arguments or
            a mapping of keywords. Together they should have some thousands of tokens.
        method: "admm", "wanda" or "magnitude". By default the first, or with no data the last.
        include: Globs for the names of the layers to prune, or of modules around them. Embeddings,
            tied layers and output layers are pruned only if a glob matches their own name.
        exclude: Globs for those to leave.
    """
    check_model("prune", model)
    sparsity, chosen = patterns.checked_sparsity(sparsity), _checked_method(method, data)
    globs = checked_globs("include", include), checked_globs("exclude", exclude)
    calls = [] if chosen == MAGNITUDE else calls_of(model, data)
    autocast = _autocast_of(model)
    with unwatched(), split_experts.split(model):
        found, refusals = targets.find(model, sparsity, *globs)
        pruning = _Pruning(found, sparsity, chosen, autocast)
        for name, refusal in refusals.items():
            pruning.notes[f"were not pruned, since for each {refusal}"].append(name)
        pruning.run(model, calls)
        for target in found:
            target.refresh()
        others = targets.others(model, *globs)
    if method is None and data is None:
        warn(
            "with no data, weights are pruned by magnitude, which ruins most models by 50%. Pass "
            "`data`, or method='magnitude' if that is what you want."
        )
    for note, names in pruning.notes.items():
        warn(f"{len(names):,} of the layers ({some([n or 'itself' for n in names], 2)}) {note}.")
    if sum(others.values()) > NOTABLE * sum(target.weight.numel() for target in found):
        largest = max(others, key=others.__getitem__)
        warn(
            f"{sum(others.values()):,} weights, such as those of {largest!r}, belong to no linear "
            "layer or convolution. They were not pruned, since sparsekit could not speed them up."
        )
    if not (found or refusals):
        warn("no layer was pruned. Embeddings, tied and output layers must be named in `include`.")
    return model


def _checked_method(method: Any, data: Any) -> str:
    if method is None:
        return MAGNITUDE if data is None else ADMM
    if not (isinstance(method, str) and method in METHODS):
        raise InvalidValueError(f"method is {method!r}; choose from {', '.join(METHODS)}")
    if method != MAGNITUDE and data is None:
        raise InvalidValueError(f"method={method!r} needs data; pass some batches of inputs")
    return method


def _autocast_of(model: nn.Module) -> _Context:
    """A way to turn the caller's autocast on again, for the passes."""
    kind = next((each.device.type for each in model.parameters()), "cpu")
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return contextlib.nullcontext
    dtype = torch.get_autocast_dtype(kind)
    return functools.partial(torch.autocast, kind, dtype, cache_enabled=False)


class _Pruning:
    def __init__(
        self, found: Sequence[Target], sparsity: Sparsity, method: str, autocast: _Context
    ) -> None:
        self.autocast = autocast
        self.sparsity, self.method, self.count = sparsity, method, len(found)
        self.waiting = {target.layer: target for target in found}
        self.notes: dict[str, list[str]] = defaultdict(list)  # the layers of which each is true
        self.bar = Bar(desc="pruning", total=self.count, file=sys.stderr, disable=None, leave=False)

    def run(self, model: nn.Module, calls: Sequence[Call]) -> None:
        try:
            if calls:
                with sandbox(model), without_nesting(model):
                    self._prune_by_data(model.eval(), calls)
            for target in list(self.waiting.values()):
                if calls and target.has_inputs:
                    self.notes["were never called, so they were pruned by magnitude"].append(
                        target.name
                    )
                self._finish(target, self._pruned(target, None))
        except Exception as error:
            done = self.count - len(self.waiting)
            error.add_note(f"sparsekit had pruned {done} of {self.count} layers. The model works.")
            raise
        finally:
            self.bar.close()

    def _finish(self, target: Target, matrix: Tensor) -> None:
        target.write(matrix)
        del self.waiting[target.layer]
        self.bar.update()

    def _prune_by_data(self, model: nn.Module, calls: Sequence[Call]) -> None:
        """Prune each layer on what the pruned ones before it give."""
        # A language model's logits may be larger than all of its weights.
        heads = [head for head in targets.named_heads(model) if head not in self.waiting]

        mixtures = [each for each in model.modules() if split_experts.is_split(each)]

        def run(call: Call) -> None:
            with self.autocast(), passes.ending_at(heads), passes.routing(mixtures, call.masks):
                call.on(model)

        with sandbox(model):
            traces = [Trace(model, call, run) for call in calls]
        self._prune_repeated(model, traces, run)
        called = {layer for trace in traces for layer in trace.scopes}
        if needed := set(self._with_inputs(called)):
            sweeps = sweeps_for(model, traces, run, needed)
            for stage in sweeps.stages:
                self._prune_stage(stage, sweeps, traces)

    def _with_inputs(self, layers: Iterable[nn.Module]) -> list[nn.Module]:
        return [each for each in layers if each in self.waiting and self.waiting[each].has_inputs]

    def _prune_repeated(self, model: nn.Module, traces: Sequence[Trace], run: Run) -> None:
        """Prune the layers that a pass calls more than once, on the inputs of all their calls."""
        repeated = [layer for trace in traces for layer, n in trace.counts.items() if n > 1]
        layers = dict.fromkeys(self._with_inputs(repeated))
        sums = {layer: self._blank(self.waiting[layer]) for layer in layers}

        def add(trace: Trace, layer: nn.Module, x: Tensor) -> None:
            with unwatched():
                _add(sums[layer], self.waiting[layer], x, x, trace.scopes.get(layer, ()))

        with sandbox(model):
            for trace in traces if sums else ():
                with passes.watching(sums, functools.partial(add, trace)):
                    run(trace.call)
        for layer, moments in sums.items():
            self._finish(self.waiting[layer], self._pruned(self.waiting[layer], moments))

    def _blank(self, target: Target) -> Moments:
        return Moments(target.read(), has_products=self.method == ADMM)

    def _prune_stage(self, stage: Stage, sweeps: Sweeps, traces: Sequence[Trace]) -> None:
        """ADMM also takes the dense model's inputs, to make up for the errors of earlier layers."""
        steps = list(filter(None, map(self._with_inputs, stage.steps)))
        dense: Inputs = {}
        if steps and self.method == ADMM:
            dense = sweeps.inputs(stage, itertools.chain(*steps), is_dense=True)
        for step in steps:
            own = sweeps.inputs(stage, step, is_dense=False)
            for layer in step:
                target, inputs = self.waiting[layer], (own.pop(layer, {}), dense.pop(layer, {}))
                matrix = self._pruned(target, self._moments(target, *inputs, traces))
                if self.method == ADMM:
                    sweeps.remember(target)
                self._finish(target, matrix)
                del inputs, matrix
                pages.release_freed_memory()

    def _moments(
        self, target: Target, own: _ByBatch, dense: _ByBatch, traces: Sequence[Trace]
    ) -> Moments:
        moments = self._blank(target)
        for batch, x in (dense | own).items():
            reference = dense[batch] if batch in dense and _are_alike(x, dense[batch]) else x
            trace = traces[batch]
            _add(moments, target, x, reference, trace.scopes.get(target.layer, trace.root.scopes))
        return moments

    def _pruned(self, target: Target, moments: Moments | None) -> Tensor:
        weight = target.read()
        if patterns.is_met(weight, self.sparsity):
            return weight
        if moments is None or not self._is_telling(target, moments):
            return weight.masked_fill_(patterns.dropped(weight.abs(), self.sparsity), 0)
        if self.method == WANDA:
            scores = weight.abs().mul_(moments.sizes())
            return weight.masked_fill_(patterns.dropped_by_rows(scores, self.sparsity), 0)
        return admm.pruned(weight, moments, self.sparsity)

    def _is_telling(self, target: Target, moments: Moments) -> bool:
        """Whether a layer's inputs say anything of its weights. Their faults are noted."""
        name = target.name
        if not moments.is_finite:
            raise InvalidValueError(
                f"{name or 'the layer'}: its inputs hold NaN or Inf, or overflow; check the data, "
                "or prune the model in float32"
            )
        if moments.dead == target.width:
            self.notes["got no input but zeros, so they were pruned by magnitude"].append(name)
            return False
        if moments.dead:
            self.notes["have inputs that were always zero, whose weights went first"].append(name)
        if moments.rows < target.width:
            self.notes["saw fewer rows than they have inputs; more data would do better"].append(
                name
            )
        return True


def _add(moments: Moments, target: Target, x: Tensor, reference: Tensor, scopes: Scopes) -> None:
    if _fits(target, x):
        parts = (rows_of(target.layer, each, scopes) for each in (x, reference))
        for rows, dense_rows in zip(*parts, strict=True):
            moments.add(rows, dense_rows)


def _are_alike(x: Tensor, reference: Tensor) -> bool:
    """Whether they are the same rows. A mixture of experts may route the two passes differently."""
    if x is reference or x.shape != reference.shape:
        return False
    return bool(
        F.cosine_similarity(x.flatten().float(), reference.flatten().float(), 0) > LEAST_LIKENESS
    )


def _fits(target: Target, x: Tensor) -> bool:
    """Whether the layer could multiply x as it stands. One with its own `forward` may not."""
    dimensions = kinds.kind_of(target.layer).dimensions
    channels = target.width if dimensions == 2 else target.weight.shape[1]
    is_usual = x.is_floating_point() and x.layout is torch.strided and x.numel() > 0
    return is_usual and x.ndim >= dimensions - 1 and x.shape[1 - dimensions] == channels
