"""The report on one weight: every backend's time or refusal, at each row count."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ...api.packed import PackedWeight
from ...api.prepare import matrix_of, planned_of
from ...backends.contract import Problem
from ...backends.registry import BACKENDS, DENSE
from ...backends.source import Source
from ...host.modes import unwatched
from ...nn.convert.request import Request
from ...nn.layers import kinds, stock
from ...nn.layers.mixins import SparseLayer, options_of, running
from ...nn.tensor.weight import codes_of
from ...ops.packing import rounded
from ...options import Options
from ...planning import choice, planner
from ...planning.analysis import choose_layouts, estimator_for, problem_of
from ...planning.estimator import Estimator
from ...planning.planner import Selection
from ...planning.prices import UNKNOWN
from ...planning.probes import first_use
from ...weights.matrix import as_matrix, dtype_name
from .. import crossover, gpu, text
from . import matrix
from .layers import NOTICEABLE


def describe(facts: Mapping[str, Any]) -> str:
    """The facts in words. Those of a report that 0.1.0 pickled have nothing on int8."""
    products, structure = facts.get("matmul"), facts["structure"]
    place = f"Planned for {text.place(facts['device'], facts['threads'])}."
    if products:
        parts = [text.paragraph(matrix.headline(products)), matrix.table(products)]
    else:
        parts = [
            text.paragraph(_headline(facts)),
            _table(facts["plans"]),
            gpu.table(facts["plans"]),
        ]
    if products and not products["could_be_a_layer"]:
        about = [
            matrix.summary(structure["shape"], structure["nnz"], facts["dtype"]),
            f"{matrix.holds(facts['nbytes'], products)} {place}",
        ]
        plans, details = products["plans"], []
    else:
        share = facts["nbytes"] / max(facts["dense_nbytes"], 1)
        about = [
            text.weight_summary(structure, facts["dtype"], facts.get("quantize")),
            f"Holds {text.size(facts['nbytes'])}, {share:.2f} of dense. {place}",
        ]
        plans = facts["plans"]
        details = [f"As a layer's weight:\n{_table(facts['plans'])}"] if products else []
        details.append(f"The backends, on the layout {' + '.join(facts['layouts'])}:")
        details += [*map(_describe_plan, facts["plans"]), *text.refusals(facts["refusals"])]
    about += [*facts["notes"], text.NO_GRAD, *text.basis_note(plan["basis"] for plan in plans)]
    return text.blocks([*parts, text.lines(about), *details])


def _headline(facts: Mapping[str, Any]) -> str:
    gains = [plan["speedup"] for plan in facts["plans"] if plan["seconds"] is not None]
    if not gains:
        return "No time can be predicted for this weight here; the end says why."
    sizes = text.saving(facts)
    if max(gains) < NOTICEABLE <= (best := gpu.best_in_graph(facts["plans"]))[0]:
        return (
            f"Expect no gain unless it is frozen for {text.plural(best[1] or 0, 'row')}: in a CUDA "
            f"graph it should then run at {best[0]:.1f}x the speed of F.linear."
        )
    verdict = "Use sparsekit for this weight" if max(gains) >= NOTICEABLE else "Expect no gain"
    return f"{verdict}: it should run at {text.span(gains)} the speed of F.linear, in {sizes}."


def _table(plans: Sequence[Mapping[str, Any]]) -> str:
    plans = [plan for plan in plans if plan["seconds"] is not None]
    columns = {
        "rows": text.column(plans, "rows", text.number),
        "time": text.column(plans, "seconds", text.duration),
        "vs F.linear": text.column(plans, "speedup", text.ratio),
        "vs best dense": text.column(plans, "speedup_over_best_dense", text.ratio),
        "vs dense int8": [text.ratio(plan.get("speedup_over_dense_int8")) for plan in plans],
        "beats dense from": text.column(plans, "break_even_sparsity", text.threshold),
    }
    return text.table(columns, left=()) if plans else ""


def _describe_plan(plan: Mapping[str, Any]) -> str:
    verdict = f"{text.plural(plan['rows'], 'row')}: {plan['backend']}: {plan['reason']}."
    if plan["seconds"] is None:
        return text.paragraph(verdict)
    entries = plan["candidates"]
    columns = {
        "backend": text.column(entries, "backend"),
        "time": text.column(entries, "seconds", text.duration),
        "+/-": text.column(entries, "error", "{:.0%}".format),
        "vs F.linear": text.column(entries, "speedup", text.ratio),
        "bytes": text.column(entries, "nbytes", text.size),
        "figure is": text.column(entries, "basis"),
        "": [
            "chosen" if each["backend"] == plan["backend"] else "held" if each["held"] else ""
            for each in entries
        ],
    }
    return f"{text.paragraph(verdict)}\n{text.table(columns, left=(0, 5, 6))}"


def facts(subject: Any, request: Request) -> dict[str, Any]:
    """The facts about a weight, prepared or not, or a linear layer."""
    if isinstance(subject, SparseLayer | PackedWeight) and request.is_only_rows:
        estimator, selection, options, refusal = in_force(subject)
        rows = options.updated(request.given).rows
        state = "is slower" if estimator.problem.format.is_quantized else "runs dense"
        notes = [f"It {state} for now: {refusal}."] if refusal else []
        return _facts(estimator, selection, options, rows, subject.nbytes, notes)
    own = planned_of(subject).options if isinstance(subject, PackedWeight) else Options()
    if isinstance(subject, nn.Module):
        own, weight = options_of(subject), stock.current_weight(subject)
        subject = weight.detach().clone().T if kinds.kind_of(subject).is_transposed else weight
    options = own.updated(request.given)
    with unwatched():
        matrix, options, erased = rounded(codes_of(subject) or matrix_of(subject), options)
        if options.quantize:
            first_use.probe_floats(matrix, options)
        estimator, selection = choose_layouts(Source(matrix), options)
    notes = [f"It would stay in floats, since {erased}."] if erased else []
    return _facts(estimator, selection, options, options.rows, selection.nbytes, notes)


def in_force(
    subject: SparseLayer | PackedWeight,
) -> tuple[Estimator, Selection, Options, str | None]:
    """The plan that a call would follow now, and why that is not the intended one, if it is not."""
    if isinstance(subject, PackedWeight):
        planned, refusal = planned_of(subject), None
    else:
        planned, refusal = running(subject)
    estimator = planned.current_estimator()
    runs_dense = refusal is not None and not estimator.problem.format.is_quantized
    if runs_dense:  # on values that were not analysed
        values = as_matrix(planned.to_tensor())
        values.filter = estimator.problem.filter
        estimator = estimator_for(problem_of(values, planned.options.working_set))
    return estimator, planned.selection, planned.options, refusal


def _facts(
    estimator: Estimator,
    selection: Selection,
    options: Options,
    rows: tuple[int, ...],
    nbytes: int,
    notes: list[str],
) -> dict[str, Any]:
    problem = estimator.problem
    if selection.over_budget:
        notes = [
            *notes,
            f"No layout fits memory_budget={options.memory_budget:g}; this is the smallest.",
        ]
    found = problem_facts(problem) | {
        "layouts": [layout.name for layout in selection.layouts],
        "nbytes": nbytes,
        "dense_nbytes": problem.dense_bytes,
        "notes": notes,
        "plans": [_plan(estimator, selection, options, count) for count in rows],
        "refusals": refusals(problem),
    }
    if problem.is_matrix:
        found["matmul"] = matrix.facts(estimator, selection, options, rows)
    return found


def problem_facts(problem: Problem) -> dict[str, Any]:
    structure = problem.structure.to_dict()
    return {
        "structure": {k: list(v) if isinstance(v, tuple) else v for k, v in structure.items()},
        "dtype": dtype_name(problem.dtype),
        "quantize": problem.quantize,
        "device": problem.hardware,
        "threads": problem.threads,
    }


def refusals(problem: Problem) -> dict[str, str]:
    return {name: why for name, backend in BACKENDS.items() if (why := backend.refusal(problem))}


def _plan(
    estimator: Estimator, selection: Selection, options: Options, rows: int
) -> dict[str, Any]:
    problem, plan = estimator.problem, choice.plan(estimator, selection, options, rows)
    times = {backend: estimator(backend, rows) for backend in planner.contenders(problem)}
    times = {backend: time for backend, time in times.items() if time.basis != UNKNOWN}
    if not {DENSE, BACKENDS[plan.backend]} <= times.keys():
        blank: dict[str, Any] = {"seconds": None, "basis": UNKNOWN, "candidates": []}
        return {"rows": rows, **dataclasses.asdict(plan), **blank}
    return {
        "rows": rows,
        **dataclasses.asdict(plan),
        "basis": times[BACKENDS[plan.backend]].basis,
        "speedup": times[DENSE].seconds / plan.seconds,
        "speedup_over_best_dense": crossover.best_float(estimator, rows) / plan.seconds,
        "speedup_over_dense_int8": crossover.over(
            crossover.dense_int8(estimator, rows), plan.seconds
        ),
        **gpu.predicted(estimator, selection, options, rows),
        "break_even_sparsity": crossover.break_even(problem, estimator.pricing, rows),
        "candidates": [
            {
                "backend": backend.name,
                **time._asdict(),
                "speedup": times[DENSE].seconds / time.seconds,
                "nbytes": backend.layout.nbytes(problem),
                "held": backend in selection.backends,
            }
            for backend, time in sorted(times.items(), key=lambda item: item[1].seconds)
        ],
    }
