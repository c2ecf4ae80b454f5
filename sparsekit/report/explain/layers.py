"""The facts about many layers: each one's plans, and what they come to together."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backends.registry import BACKENDS, DENSE
from ...files.roles import EMBEDDINGS
from ...nn.convert.request import Request
from ...options import Options
from ...planning import choice
from ...planning.estimator import Estimator
from ...planning.planner import Selection
from ...planning.prices import UNKNOWN
from ...weights.matrix import dtype_name
from .. import crossover, gpu

NOTICEABLE = 1.1  # a smaller speed-up is within the model's error
UNPRUNED = 0.02  # a model with fewer zeros is told what pruning would bring
# How far our time beside stock's may be from a prediction, by experiments/promises.py. The second
# is for products that wait on memory, whose speed varies most: in 16 bits or int8, or of few rows.
# It is also for convolutions, whose sizes are not known without an example.
SLOWER, MUCH_SLOWER, FASTER = 1.6, 2.0, 1.4
MANY_ROWS = 32
SUPPOSED = (0.5, 0.9)


@dataclass(frozen=True)
class Layer:
    """One weight, as the report needs it."""

    name: str
    uses: int  # how many places in the model run it, or how often an example called it
    status: str  # "converted", "dense for now", "to convert" or "left"
    reason: str | None  # why it is left
    estimator: Estimator | None = None  # None if its weight cannot be read
    nbytes: int = 0
    plans: Sequence[dict[str, Any]] = ()
    is_convolution: bool = False
    could_use_zeros: bool = False  # nothing but a plan could keep it dense
    share: float = 1.0  # of the rows, for one of a mixture's experts
    is_output: bool = False  # which `prune` leaves as it is

    @property
    def is_to_be_rounded(self) -> bool:
        is_quantized = self.estimator is not None and self.estimator.problem.format.is_quantized
        return is_quantized and self.status == "to convert"

    def planned(
        self,
        estimator: Estimator,
        selection: Selection,
        options: Options,
        rows: Sequence[int],
        nbytes: int | None = None,
    ) -> "Layer":
        loads = [_load(count, self.share) for count in rows]
        times = [estimator(b, count) for b in (DENSE, *selection.backends) for count, _ in loads]
        is_known = all(time.basis != UNKNOWN for time in times)
        plans = [
            _plan(estimator, selection, options, count)
            | gpu.predicted(estimator, selection, options, count, self.could_use_zeros)
            | {"calls": calls}
            for count, calls in loads
            if is_known
        ]
        held = selection.nbytes if nbytes is None else nbytes
        return dataclasses.replace(self, estimator=estimator, nbytes=held, plans=plans)

    def to_dict(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("name", "uses", "status", "reason")}
        facts["kind"] = "convolution" if self.is_convolution else "linear"
        if self.estimator is None:
            return facts | {"plans": []}
        problem = self.estimator.problem
        return facts | {
            "shape": list(problem.structure.shape),
            "dtype": dtype_name(problem.dtype),
            "quantize": problem.quantize,
            "is_frozen": problem.is_frozen,
            "nnz": problem.structure.nnz,
            "sparsity": problem.structure.sparsity,
            "pattern": problem.structure.pattern,
            "nbytes": self.nbytes,
            "dense_nbytes": problem.dense_bytes,
            "plans": list(self.plans),
        }


def _load(rows: int, share: float) -> tuple[int, float]:
    """The rows of one call, and the mean number of calls, if tokens are routed evenly."""
    own = max(round(rows * share / (1 - (1 - share) ** rows)), 1)
    return own, rows * share / own


def _plan(
    estimator: Estimator, selection: Selection, options: Options, rows: int
) -> dict[str, Any]:
    plan, stock = choice.plan(estimator, selection, options, rows), estimator(DENSE, rows).seconds
    backend = BACKENDS[plan.backend]
    best = plan.seconds if backend is DENSE else crossover.best_float(estimator, rows)
    unpruned = plan.seconds if backend.layout.is_dense else crossover.unpruned(estimator, rows)
    return {
        "rows": rows,
        **dataclasses.asdict(plan),
        "basis": estimator(backend, rows).basis,
        "stock_seconds": stock,
        "best_dense_seconds": best,
        "unpruned_seconds": unpruned,
        "dense_int8_seconds": crossover.dense_int8(estimator, rows),
    }


def untying(name: str) -> str:
    """The note on an output layer that quantising would part from its embedding."""
    return (
        f"{name} gets a weight of its own. The embedding keeps its floats, so those are not saved."
    )


def summary(
    layers: Sequence[Layer],
    rows: Sequence[int] | None,
    left_out: Mapping[str, int],
    request: Request,
    call: str,
) -> dict[str, Any]:
    """The facts about all the layers together.

    `left_out` has the bytes of each kind of weight that is no layer's. Without `rows`, each layer
    has one plan, for the rows that it met in an example. `call` starts the code that converts them.
    """
    facts = [layer.to_dict() for layer in layers]
    known = [each for each in facts if each["plans"]]
    weights = sum(each["shape"][0] * each["shape"][1] for each in known)
    counts = [None] if rows is None else rows
    is_unpruned = any(each.could_use_zeros and each.plans for each in layers) and all(
        each["sparsity"] < UNPRUNED and not each["quantize"] for each in known
    )
    in_int8 = dataclasses.replace(request, given={**request.given, "quantize": "int8"})
    return {
        "whole_model": {"covered": _covered(facts, left_out)},
        "layers": facts,
        "sparsity": 1 - sum(each["nnz"] for each in known) / weights if weights else 0.0,
        "nbytes": sum(each["nbytes"] for each in known),
        "dense_nbytes": sum(each["dense_nbytes"] for each in known),
        "totals": [
            total_of(known, i) | {"rows": count, "break_even_sparsity": _break_even(layers, i)}
            for i, count in enumerate(counts if known else ())
        ],
        "left_out": dict(left_out),
        "if_pruned": [_if_pruned(layers, each) for each in SUPPOSED if is_unpruned],
        "code": request.as_code(call),
        "int8_code": in_int8.as_code(call),
        "pruning_code": f"{pruning_code(0.5)}, and then convert it",
        "notes": [],
        "from_names": False,
    }


def pruning_code(sparsity: float | str) -> str:
    return f"sparsekit.prune(model, {sparsity!r}, batches)"


def _if_pruned(layers: Sequence[Layer], sparsity: float) -> dict[str, Any]:
    """The speed-up over stock at each row count, if `prune` took the model so far."""
    times: dict[Any, list[float]] = {}  # a model has many layers, and few shapes
    before, after = [], []
    for layer in (each for each in layers if each.plans):
        assert layer.estimator is not None
        seconds, problem = [plan["seconds"] for plan in layer.plans], layer.estimator.problem
        if layer.could_use_zeros and not layer.is_output:
            rows = tuple(plan["rows"] for plan in layer.plans)
            estimator = crossover.imagine(problem, layer.estimator.pricing, sparsity)
            if (key := (estimator.problem, rows)) not in times:
                times[key] = crossover.as_planned(estimator, rows)
            seconds = times[key]
        calls = np.array([layer.uses * plan["calls"] for plan in layer.plans])
        before.append(calls * [plan["stock_seconds"] for plan in layer.plans])
        after.append(calls * seconds)
    return {"sparsity": sparsity, "speedups": (np.sum(before, 0) / np.sum(after, 0)).tolist()}


def _covered(layers: Sequence[Mapping[str, Any]], left_out: Mapping[str, int]) -> float:
    """The share of the weights' bytes that is, or would be, converted. Embeddings take no time."""
    sizes = [(each.get("dense_nbytes", 0), each["status"]) for each in layers]
    others = sum(size for kind, size in left_out.items() if kind != EMBEDDINGS)
    covered = sum(size for size, status in sizes if status in ("converted", "to convert"))
    return covered / max(sum(size for size, _ in sizes) + others, 1)


def total_of(layers: Sequence[Mapping[str, Any]], i: int) -> dict[str, Any]:
    plans = [(each["plans"][i], each["uses"] * each["plans"][i].get("calls", 1)) for each in layers]
    seconds, stock, best, unpruned = (
        sum(plan[f"{kind}seconds"] * calls for plan, calls in plans)
        for kind in ("", "stock_", "best_dense_", "unpruned_")
    )
    slowest, fastest = (
        sum(
            plan["seconds"] * calls * _doubts(layer, plan)[end]
            for layer, (plan, calls) in zip(layers, plans, strict=True)
        )
        for end in (0, 1)
    )
    int8 = gpu.summed(plans, "dense_int8_seconds")
    return {
        "seconds": seconds,
        "speedup": stock / seconds,
        "least_speedup": stock / slowest,
        "most_speedup": stock / fastest,
        "speedup_over_best_dense": best / seconds,
        "speedup_over_dense_int8": crossover.over(int8, seconds),
        "from_sparsity": unpruned / seconds,
        "from_kernels": stock / unpruned,
        **gpu.total(plans),
    }


def _doubts(layer: Mapping[str, Any], plan: Mapping[str, Any]) -> tuple[float, float]:
    """The most and the least that a plan's time may be, beside stock's, over what is predicted."""
    if plan["backend"] == DENSE.name:
        return 1.0, 1.0
    is_float32 = layer.get("dtype") == "float32" and not layer.get("quantize")
    is_steady = is_float32 and layer.get("kind") != "convolution" and plan["rows"] >= MANY_ROWS
    return SLOWER if is_steady else MUCH_SLOWER, 1 / FASTER


def range_of(gain: float) -> list[float]:
    """The least and the most of a gain that is predicted for rounding or pruning a model."""
    return [gain / MUCH_SLOWER, gain * FASTER]


def _break_even(layers: Sequence[Layer], i: int) -> float | None:
    """The sparsity from which zeros pay, for the shape that takes the most time."""
    times: Counter[Any] = Counter()
    examples = {}
    for layer in layers:
        if layer.estimator is not None and layer.plans:
            key = layer.estimator.problem.structure.shape
            times[key] += layer.plans[i]["stock_seconds"] * layer.uses * layer.plans[i]["calls"]
            examples[key] = layer.estimator, layer.plans[i]["rows"]
    estimator, rows = examples[times.most_common(1)[0][0]]
    return crossover.break_even(estimator.problem, estimator.pricing, rows, margin=NOTICEABLE)
