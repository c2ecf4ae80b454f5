"""Run every backend on one weight, check each result, and time them side by side."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F

from ..backends.registry import BACKENDS, DENSE, unavailable
from ..backends.source import Source
from ..errors import KernelError
from ..functional import linear
from ..host.timing import Cold, Timer, Timing
from ..options import Options
from ..packed import PackedWeight
from ..planned import PlannedWeight, decide, pack
from ..planning import planner
from ..planning.measuring import Contest, copies, in_turn, operands
from ..planning.planner import Selection
from ..weights.matrix import DenseMatrix, Matrix, dtype_name
from ..weights.numerics import Reference
from . import crossover, text

SECONDS = 3.0  # to aim at, for each row count
ROUNDS = 15
CONTENDER = 2  # times the fastest
WIDENED = "a float32 copy"
_BASELINES = {WIDENED, *(backend.name for backend in crossover.DENSE_BACKENDS)}


def benchmark(
    matrix: Matrix, options: Options, progress: Callable[[str], object]
) -> dict[str, Any]:
    """Check and time every backend, through the whole public call, `linear(x, prepared, bias)`."""
    source = Source(matrix)
    estimator, selection = decide(source, options)
    problem, dense = estimator.problem, matrix.to_dense()
    reasons = {name: backend.refusal(problem) for name, backend in BACKENDS.items()}
    prepared = {}
    for backend in planner.candidates(problem, None):
        progress(f"packing for {backend.name}")
        backend.load(problem)  # here, a kernel that cannot be compiled is an error
        alone = Selection.only(backend)
        prepared[backend.name] = [
            PlannedWeight(source, estimator, alone, options)
            for _ in range(copies(problem, backend))
        ]
        if prepared[backend.name][0].selection.is_fallback:
            raise KernelError(f"a kernel that packs for {backend.name} could not be compiled")
    widened = _widened(dense, options) if problem.hardware == "cpu" else None
    contest = Contest(source, problem, options.rows)

    results = []
    for rows in options.rows:
        x, bias = operands(problem, rows)
        reference = Reference(x, dense, bias)
        calls = {
            name: in_turn(
                [functools.partial(linear, x, PackedWeight(each), bias) for each in packed]
            )
            for name, packed in prepared.items()
        }
        plain = [each.readable() for each in prepared[DENSE.name]]
        calls[DENSE.name] = in_turn([functools.partial(F.linear, x, each, bias) for each in plain])
        correct = {}
        for name, call in calls.items():
            progress(f"checking {name} at {text.plural(rows, 'row')}")
            correct[name] = reference.accepts(cast(torch.Tensor, call()))
        if widened is not None:
            calls[WIDENED] = functools.partial(_in_float32, x, widened, bias.float())
        progress(f"timing {text.plural(rows, 'row')}")
        plan = planner.plan(estimator, selection, options, rows)
        timings = _race(calls, plan.backend, contest.cold(calls, rows), problem.device)
        best_dense, baseline = min((timings[b].seconds, b) for b in _BASELINES & timings.keys())
        timings.pop(WIDENED, None)
        entries = [
            {
                "backend": name,
                "seconds": timing.seconds,
                "spread": timing.spread,
                "speedup": timings[DENSE.name].seconds / timing.seconds,
                "speedup_over_best_dense": best_dense / timing.seconds,
                "nbytes": prepared[name][0].nbytes,
                "correct": correct[name],
            }
            for name, timing in sorted(timings.items(), key=lambda item: item[1].seconds)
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
                "busy": busy,
                "backends": entries,
            }
        )
    return {
        "structure": problem.structure.to_dict(),
        "dtype": dtype_name(problem.dtype),
        "device": problem.hardware,
        "threads": problem.threads,
        "results": results,
        "refusals": {name: reason for name, reason in reasons.items() if reason},
    }


def _widened(dense: torch.Tensor, options: Options) -> PackedWeight | None:
    """A float32 copy of a 16-bit weight, which is the best dense on many CPUs."""
    if dense.element_size() != 2:
        return None
    name = DENSE.name if unavailable("dense_packed", torch.float32) else "dense_packed"
    return PackedWeight(pack(DenseMatrix(dense.float(), owned=True), Options(options.rows, name)))


def _in_float32(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor) -> torch.Tensor:
    return linear(x.float(), weight, bias).to(x.dtype)


def _race(
    calls: Mapping[str, Callable[[], object]], chosen: str, cold: Cold | None, device: torch.device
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
        if rough[name].seconds <= limit or name == chosen or name in _BASELINES
    }
    exact = Timer(ROUNDS, retries=0).on(device).race(final, cold)
    drift = exact[DENSE.name].seconds / rough[DENSE.name].seconds
    return {
        name: dataclasses.replace(t, seconds=t.seconds * drift) for name, t in rough.items()
    } | exact


def describe(facts: Mapping[str, Any]) -> str:
    head = [
        f"{text.printable(facts['name'])}: "
        f"{text.weight_summary(facts['structure'], facts['dtype'])}",
        f"Timed with {text.place(facts['device'], facts['threads'])}.",
        *text.basis_note(result["basis"] for result in facts["results"]),
    ]
    sections = [_describe_rows(result) for result in facts["results"]]
    return "\n\n".join(
        ["\n".join(map(text.paragraph, head)), *sections, *text.refusals(facts["refusals"])]
    )


def _describe_rows(result: Mapping[str, Any]) -> str:
    rows = [
        [
            each["backend"],
            text.duration(each["seconds"]),
            f"{each['spread']:.0%}",
            text.ratio(each["speedup"]),
            text.ratio(each["speedup_over_best_dense"]),
            text.size(each["nbytes"]),
            "ok" if each["correct"] else "WRONG",
            "chosen" if each["backend"] == result["chosen"] else "",
        ]
        for each in result["backends"]
    ]
    chosen = next(each for each in result["backends"] if each["backend"] == result["chosen"])
    verdict = (
        f"{text.plural(result['rows'], 'row')}: chose {result['chosen']}, which ran at "
        f"{text.ratio(chosen['speedup'])} the speed of F.linear and "
        f"{text.ratio(chosen['speedup_over_best_dense'])} the best dense ({result['best_dense']}). "
        f"Why: {result['reason']}."
    )
    if result["busy"]:
        verdict += " The machine was busy, so these timings are unsteady."
    headers = ["backend", "time", "spread", "vs F.linear", "vs best dense", "bytes", "result", ""]
    return f"{text.paragraph(verdict)}\n{text.table(rows, headers, left=(0, 6, 7))}"
