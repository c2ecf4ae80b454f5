"""`explain`: what would run, how fast, and why."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import planner
from ..backends.registry import BACKENDS, DENSE
from ..backends.source import Source
from ..errors import InvalidTypeError
from ..matrix import Weight, dtype_name
from ..nn.layer import SparseLinear
from ..nn.stock import current_parameter
from ..options import Options, checked_flag, checked_options
from ..packed import PackedWeight, decide, matrix_of
from ..planner import Estimator, Selection
from . import crossover, text


class Report:
    """Print it, or take `to_dict()` for the same facts as JSON-ready data."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._facts)

    def __str__(self) -> str:
        facts = self._facts
        share = facts["nbytes"] / max(facts["dense_nbytes"], 1)
        lines = [
            text.weight_summary(facts["structure"], facts["dtype"]),
            f"Holds {text.size(facts['nbytes'])}, {share:.2f} of dense, "
            f"as {' + '.join(facts['layouts'])}. "
            f"Planned for {text.plural(facts['threads'], 'thread')} on {facts['device']}.",
            *facts["notes"],
            *text.basis_note(plan["basis"] for plan in facts["plans"]),
        ]
        sections = [self._plan(plan) for plan in facts["plans"]]
        head = "\n".join(map(text.paragraph, lines))
        return "\n\n".join([head, *sections, *text.refusals(facts["refusals"])])

    __repr__ = __str__

    @staticmethod
    def _plan(plan: dict[str, Any]) -> str:
        verdict = (
            f"{text.plural(plan['rows'], 'row')}: {plan['backend']}, "
            f"{text.ratio(plan['speedup'])} the "
            f"speed of F.linear and {text.ratio(plan['speedup_over_best_dense'])} the best dense. "
            + _break_even(plan["break_even_sparsity"])
        )
        rows = [
            [
                each["backend"],
                text.duration(each["seconds"]),
                f"{each['error']:.0%}",
                text.ratio(each["speedup"]),
                text.size(each["nbytes"]),
                each["basis"],
                "chosen" if each["backend"] == plan["backend"] else "held" if each["held"] else "",
            ]
            for each in plan["candidates"]
        ]
        headers = ["backend", "time", "+/-", "vs F.linear", "bytes", "figure is", ""]
        return f"{text.paragraph(verdict)}\n{text.table(rows, headers, left=(0, 5, 6))}"


def _break_even(sparsity: float | None) -> str:
    if sparsity is None:
        return "No sparsity pays at this size."
    if sparsity == 0:
        return "The numba kernels would win here with no zeros too: not all of this is sparsity's."
    return f"Unstructured sparsity pays from {sparsity * 100:g}%."


def explain(
    weight: Weight | PackedWeight | nn.Linear,
    *,
    rows: int | Iterable[int] | None = None,
    backend: str | None = None,
    memory_budget: float = 1.0,
    working_set: int | None = None,
    measure: bool = False,
    keep_pattern: bool = False,
) -> Report:
    """Describe the plan that `prepare` makes for a weight or a layer, with the same options.

    For a prepared weight or a SparseLinear, with no option but `rows`, it describes the plan that
    is in force. `keep_pattern` has no bearing on a plan.
    """
    options = checked_options(rows, backend, memory_budget, working_set, measure)
    checked_flag("keep_pattern", keep_pattern)
    as_it_is, notes = options == Options(options.rows), []
    subject: Any = weight
    if isinstance(weight, SparseLinear) and as_it_is:
        subject, obstacle = weight._running()
        if obstacle is not None:
            notes.append(f"It runs dense for now: {obstacle}.")
            source = Source(matrix_of(subject))
            estimate, _ = decide(source, Options())
            counts = subject._options.rows if rows is None else options.rows
            return _report(
                estimate, subject._selection, subject._options, counts, subject.nbytes, notes
            )
    elif isinstance(weight, nn.Linear):
        subject = current_parameter(weight, "weight")
    elif isinstance(weight, nn.Module):
        raise InvalidTypeError(
            f"explain got a {type(weight).__name__}; pass one of its linear layers"
        )
    if isinstance(subject, PackedWeight) and as_it_is:
        counts = subject._options.rows if rows is None else options.rows
        return _report(
            subject._estimator(),
            subject._selection,
            subject._options,
            counts,
            subject.nbytes,
            notes,
        )
    estimate, selection = decide(Source(matrix_of(subject)), options)
    return _report(estimate, selection, options, options.rows, selection.nbytes, notes)


def _report(
    estimate: Estimator,
    selection: Selection,
    options: Options,
    rows: tuple[int, ...],
    nbytes: int,
    notes: list[str],
) -> Report:
    problem = estimate.problem
    reasons = {name: backend.refusal(problem) for name, backend in BACKENDS.items()}
    if selection.over_budget:
        notes = [
            *notes,
            f"No layout fits memory_budget={options.memory_budget:g}; this is the smallest.",
        ]
    structure = problem.structure.to_dict()
    return Report(
        {
            "structure": {k: list(v) if isinstance(v, tuple) else v for k, v in structure.items()},
            "dtype": dtype_name(problem.dtype),
            "device": str(problem.device),
            "threads": problem.threads,
            "layouts": [layout.name for layout in selection.layouts],
            "nbytes": nbytes,
            "dense_nbytes": problem.dense_bytes,
            "notes": notes,
            "plans": [_plan(estimate, selection, options, count) for count in rows],
            "refusals": {name: reason for name, reason in reasons.items() if reason},
        }
    )


def _plan(estimate: Estimator, selection: Selection, options: Options, rows: int) -> dict[str, Any]:
    problem, plan = estimate.problem, planner.plan(estimate, selection, options, rows)
    times = {backend: estimate(backend, rows) for backend in planner.candidates(problem, None)}
    return {
        "rows": rows,
        **dataclasses.asdict(plan),
        "basis": times[BACKENDS[plan.backend]].basis,
        "speedup": times[DENSE].seconds / plan.seconds,
        "speedup_over_best_dense": crossover.best_dense(estimate, rows) / plan.seconds,
        "break_even_sparsity": crossover.break_even(problem, estimate.pricing, rows),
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
