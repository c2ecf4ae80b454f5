"""Run every backend on one weight, check each result, and time them side by side."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F

from ...api.functional import linear
from ...api.packed import PackedWeight, public
from ...backends import registry
from ...backends.contract import Problem
from ...backends.cpu.numba_base import too_empty
from ...backends.registry import BACKENDS, DENSE, DENSE_INT8, DENSE_SIMD, TORCH_CSR, unavailable
from ...backends.source import Source
from ...errors import KernelError
from ...host.timing import Cold, Timer, Timing
from ...ops.packing import pack
from ...ops.planned import PlannedWeight
from ...options import Options
from ...planning import choice, planner
from ...planning.analysis import choose_layouts
from ...planning.measuring import Contest, in_turn, operands, with_copies
from ...planning.planner import Selection
from ...planning.probes import first_use
from ...weights.formats import INT8, quantized
from ...weights.matrix import DenseMatrix, Matrix, format_of
from ...weights.numerics import Reference
from .. import crossover, gpu, text
from ..explain.weight import problem_facts, refusals
from .gpu import OnAGpu, call_in_turn

SECONDS = 3.0  # to aim at, for each row count
ROUNDS = 15
CONTENDER = 2  # times the fastest
WIDENED = "a float32 copy"
PACKED = "dense_packed"
_FLOAT_BASELINES = {WIDENED, DENSE.name, PACKED, DENSE_SIMD.name}


def benchmark(
    matrix: Matrix, options: Options, progress: Callable[[str], object]
) -> dict[str, Any]:
    """Check and time every backend, through the whole public call, `linear(x, prepared, bias)`."""
    matrix = quantized.quantized(matrix, options.quantize)
    source = Source(matrix)
    first_use.probe_floats(matrix, options)
    estimator, selection = choose_layouts(source, options)
    problem, dense = estimator.problem, matrix.to_dense()
    prepared = {}
    for backend in planner.contenders(problem):
        progress(f"packing for {backend.name}")
        backend.load(problem)  # here, a kernel that cannot be compiled is an error
        alone = Selection.only(backend)
        prepared[backend.name] = _with_copies(PlannedWeight(source, estimator, alone, options))
    alternatives = _alternatives(dense, problem, options)
    contest = Contest(source, problem, options.rows)
    on_a_gpu = OnAGpu(contest, estimator, options) if problem.gpu else None
    int8_names = {backend.name for backend in registry.dense_int8(problem)}

    results = []
    for rows in options.rows:
        x, bias = operands(problem, rows)
        reference = Reference(x, dense, bias, problem.format.is_quantized)
        calls = {name: call_in_turn(packed, x, bias) for name, packed in prepared.items()}
        plain = [each.readable() for each in prepared[DENSE.name]]
        calls[DENSE.name] = in_turn([functools.partial(F.linear, x, each, bias) for each in plain])
        correct = {}
        for name, call in calls.items():
            progress(f"checking {name} at {text.plural(rows, 'row')}")
            correct[name] = reference.accepts(cast(torch.Tensor, call()))
        for name, packed in alternatives.items():
            is_wide = name == WIDENED
            run, offset = (_in_float32, bias.float()) if is_wide else (linear, bias)
            calls[name] = functools.partial(run, x, packed, offset)
        calls |= on_a_gpu.int8_calls(x, bias) if on_a_gpu else {}
        progress(f"timing {text.plural(rows, 'row')}")
        plan = choice.plan(estimator, selection, options, rows)
        timings = _race(
            calls, {plan.backend, *int8_names}, contest.cold(calls, rows), problem.device
        )
        best_dense, baseline = min(
            (timings[b].seconds, b) for b in _FLOAT_BASELINES & timings.keys()
        )
        int8 = min((timings[name].seconds for name in int8_names & timings.keys()), default=None)
        entries = [
            {
                "backend": name,
                "seconds": timing.seconds,
                "spread": timing.spread,
                "speedup": timings[DENSE.name].seconds / timing.seconds,
                "speedup_over_best_dense": best_dense / timing.seconds,
                "speedup_over_dense_int8": crossover.over(int8, timing.seconds),
                "nbytes": prepared[name][0].nbytes,
                "correct": correct[name],
            }
            for name, timing in sorted(timings.items(), key=lambda item: item[1].seconds)
            if name in prepared
        ]
        basis = estimator(BACKENDS[plan.backend], rows).basis
        busy = timings[DENSE.name].busy
        results.append(
            {
                "rows": rows,
                "chosen": plan.backend,
                "reason": plan.reason,
                "basis": basis,
                "best_dense": baseline,
                "dense_int8_seconds": int8,
                "busy": busy,
                "backends": entries,
            }
        )
        if on_a_gpu:
            on_a_gpu.add_to(results[-1], timings)
    return problem_facts(problem) | {"results": results, "refusals": refusals(problem)}


def _with_copies(planned: PlannedWeight) -> list[PlannedWeight]:
    """A weight on one backend, and on a GPU, the copies with which it takes turns."""
    estimator, selection = planned.estimator, planned.selection
    if selection.is_fallback:
        raise KernelError(
            "a kernel that packs the weight could not be compiled, or failed its trial"
        )
    (backend,) = selection.backends
    return [
        PlannedWeight({backend.layout: each}, estimator, selection, planned.options)
        for each in with_copies(planned.stored[backend.layout], backend, estimator.problem)
    ]


def _alternatives(
    dense: torch.Tensor, problem: Problem, options: Options
) -> dict[str, PackedWeight]:
    """The dense products that people could use instead, and that are not of the weight's format.

    For a 16-bit weight, a float32 copy is the best dense on many CPUs.
    """

    def prepared(values: torch.Tensor, backend: str, quantize: str | None = None) -> PackedWeight:
        forced = Options(options.rows, backend, quantize=quantize)
        return public(pack(DenseMatrix(values, owned=True), forced))

    found: dict[str, PackedWeight] = {}
    if problem.hardware != "cpu" or quantized.refusal(problem.dtype, problem.device):
        return found
    if dense.element_size() == 2:
        name = DENSE.name if unavailable(PACKED, torch.float32) else PACKED
        found[WIDENED] = prepared(dense.float(), name)
    if not problem.format.is_quantized:
        if not too_empty(problem):
            found[DENSE_INT8.name] = prepared(dense, DENSE_INT8.name, INT8.name)
    elif not BACKENDS[PACKED].refusal(dataclasses.replace(problem, format=format_of(dense.dtype))):
        found[PACKED] = prepared(dense, PACKED)
    return found


def _in_float32(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor) -> torch.Tensor:
    return linear(x.float(), weight, bias).to(x.dtype)


def _race(
    calls: Mapping[str, Callable[[], object]],
    wanted: set[str],
    cold: Cold | None,
    device: torch.device,
) -> dict[str, Timing]:
    """Time the calls. If they are long, only the contenders get the full number of rounds."""
    start = time.perf_counter()
    rough = Timer(rounds=2, retries=0, warms_up=False).on(device).race(calls, cold)
    if (time.perf_counter() - start) / 2 * ROUNDS <= SECONDS:
        return Timer(ROUNDS).on(device).race(calls, cold)
    limit = CONTENDER * min(timing.seconds for timing in rough.values())
    final = {
        name: call
        for name, call in calls.items()
        if rough[name].seconds <= limit or name in wanted | _FLOAT_BASELINES
    }
    exact = Timer(ROUNDS, retries=0).on(device).race(final, cold)
    drift = exact[DENSE.name].seconds / rough[DENSE.name].seconds
    return {
        name: dataclasses.replace(t, seconds=t.seconds * drift) for name, t in rough.items()
    } | exact


def headline(facts: Mapping[str, Any]) -> str:
    chosen = [_entry(result, result["chosen"]) for result in facts["results"]]
    over_stock, over_best = (
        text.span(each[name] for each in chosen) for name in ("speedup", "speedup_over_best_dense")
    )
    if in_graph := [
        gpu.gain(each["gpu"], "graph") or 0 for each in facts["results"] if "gpu" in each
    ]:
        return (
            f"sparsekit ran this weight at {over_stock} the speed of F.linear in eager calls, and "
            f"at {text.span(in_graph)} in a CUDA graph, frozen for each row count."
        )
    return (
        f"sparsekit ran this weight at {over_stock} the speed of F.linear, and {over_best} that of "
        "the best dense product."
    )


def _entry(result: Mapping[str, Any], backend: str) -> Any:
    return next((each for each in result["backends"] if each["backend"] == backend), None)


def table(facts: Mapping[str, Any]) -> str:
    """The chosen backend at each row count, beside what one could use instead."""
    results = facts["results"]
    chosen = [_entry(result, result["chosen"]) for result in results]
    csr = [_entry(result, TORCH_CSR.name) for result in results]
    columns = {
        "rows": text.column(results, "rows", text.number),
        "time": text.column(chosen, "seconds", text.duration),
        "vs F.linear": text.column(chosen, "speedup", text.ratio),
        "vs best dense": text.column(chosen, "speedup_over_best_dense", text.ratio),
        "vs dense int8": text.column(chosen, "speedup_over_dense_int8", text.ratio),
        "vs torch CSR": [
            text.ratio(theirs and theirs["seconds"] / ours["seconds"])
            for theirs, ours in zip(csr, chosen, strict=True)
        ],
    }
    return text.blocks([text.table(columns, left=()), gpu.table(results)])


def about(facts: Mapping[str, Any]) -> list[str]:
    return [
        f"{text.printable(facts['name'])}: "
        f"{text.weight_summary(facts['structure'], facts['dtype'], facts['quantize'])}",
        f"Timed with {text.place(facts['device'], facts['threads'])}.",
        text.NO_GRAD,
        *text.basis_note(result["basis"] for result in facts["results"]),
    ]


def details(facts: Mapping[str, Any]) -> list[str]:
    """Every backend at each row count, and the refusals."""
    return [*map(_describe_rows, facts["results"]), *text.refusals(facts["refusals"])]


def _describe_rows(result: Mapping[str, Any]) -> str:
    entries = result["backends"]
    columns = {
        "backend": text.column(entries, "backend"),
        "time": text.column(entries, "seconds", text.duration),
        "+/-": text.column(entries, "spread", "{:.0%}".format),
        "vs F.linear": text.column(entries, "speedup", text.ratio),
        "vs best": text.column(entries, "speedup_over_best_dense", text.ratio),
        "vs int8": text.column(entries, "speedup_over_dense_int8", text.ratio),
        "bytes": text.column(entries, "nbytes", text.size),
        "check": ["ok" if each["correct"] else "WRONG" for each in entries],
        "": ["chosen" if each["backend"] == result["chosen"] else "" for each in entries],
    }
    if "gpu" in result:
        columns["in a graph"] = text.column(entries, "graph_seconds", text.duration)
    verdict = (
        f"{text.plural(result['rows'], 'row')}: chose {result['chosen']}. Why: {result['reason']}. "
        f"The best dense was {result['best_dense']}."
    )
    return f"{text.paragraph(verdict)}\n{text.table(columns, left=(0, 7, 8))}"
