"""The report on `a @ b` for a matrix that arrived sparse, beside scipy and torch CSR."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...backends.contract import Problem, is_beyond_layers
from ...backends.csr_counting import SCIPY, csr_bytes, csr_work
from ...backends.matmul import MATMUL
from ...backends.registry import BACKENDS, TORCH_CSR
from ...options import Options
from ...planning import choice
from ...planning.estimator import TIMED, Estimate, Estimator
from ...planning.planner import Selection
from ...planning.prices import UNKNOWN
from .. import crossover, text
from .layers import NOTICEABLE

LARGEST_LAYER = 1 << 30  # weights: more than any model's linear layer has


def could_be_a_layer(problem: Problem) -> bool:
    """Whether anyone would run it dense, so that a comparison with `F.linear` means something."""
    return problem.weights <= LARGEST_LAYER and not is_beyond_layers(problem)


def facts(
    estimator: Estimator, selection: Selection, options: Options, columns: Sequence[int]
) -> dict[str, Any]:
    """The predictions for each width of b."""
    estimator = estimator.doing(MATMUL)
    return {
        "csr_nbytes": csr_bytes(estimator.problem),
        "could_be_a_layer": could_be_a_layer(estimator.problem),
        "plans": [_plan(estimator, selection, options, count) for count in columns],
    }


def _plan(
    estimator: Estimator, selection: Selection, options: Options, columns: int
) -> dict[str, Any]:
    problem, plan = estimator.problem, choice.plan(estimator, selection, options, columns)
    own = estimator(BACKENDS[plan.backend], columns)
    peers: dict[str, Estimate | None] = {"scipy": None, "torch_csr": None}
    if problem.hardware == "cpu" and problem.dtype.itemsize > 2:  # scipy has no 16-bit floats
        peers["scipy"] = estimator.priced([(SCIPY, csr_work(problem, max(columns, 1), 1))])
    if TORCH_CSR.refusal(problem) is None:
        peers["torch_csr"] = estimator(TORCH_CSR, columns)
    found = {"columns": columns, "backend": plan.backend, "reason": plan.reason}
    found |= {"seconds": _seconds(own), "basis": own.basis}
    for name, time in peers.items():
        found[f"{name}_basis"] = time.basis if time else UNKNOWN
        found[f"speedup_over_{name}"] = _seconds(own) and crossover.over(
            _seconds(time), own.seconds
        )
    return found


def _seconds(time: Estimate | None) -> float | None:
    return None if time is None or time.basis == UNKNOWN else time.seconds


def summary(shape: Sequence[int], nnz: int, dtype: str) -> str:
    height, width = shape
    return f"{height}x{width} {dtype}, with {nnz:,} non-zeros: {nnz / max(height, 1):.3g} a row."


def holds(nbytes: int, facts: Mapping[str, Any]) -> str:
    return f"Holds {text.size(nbytes)}, {nbytes / facts['csr_nbytes']:.2f} of its size in CSR."


def gains_over_peers(products: Iterable[Mapping[str, Any]]) -> list[float]:
    """Each product's speed-up over the faster of scipy and torch CSR, where either can run it."""
    both = [(each["speedup_over_scipy"], each["speedup_over_torch_csr"]) for each in products]
    return [min(filter(None, pair)) for pair in both if any(pair)]


def headline(facts: Mapping[str, Any]) -> str:
    gains = gains_over_peers(facts["plans"])
    if not gains:
        return "No time can be predicted for products with this matrix."
    verdict = "Prepare this matrix" if min(gains) >= 1 else "Prepare it only for some widths of b"
    if max(gains) < NOTICEABLE:
        verdict = "Keep this matrix as it is"
    return (
        f"{verdict}: with sparsekit, a @ b should run at {text.span(gains)} the speed of the "
        "faster of scipy and torch CSR."
    )


def table(facts: Mapping[str, Any]) -> str:
    """Where one figure was measured and the other was not, their ratio is marked as predicted."""

    def ratio(plan: Mapping[str, Any], peer: str) -> str:
        is_mixed = plan["basis"] in TIMED and plan[f"{peer}_basis"] not in TIMED
        value = plan[f"speedup_over_{peer}"]
        return text.ratio(value) + (" (predicted)" if is_mixed and value else "")

    plans = facts["plans"]
    columns = {
        "columns of b": text.column(plans, "columns", text.number),
        "time": text.column(plans, "seconds", text.duration),
        "vs scipy": [ratio(plan, "scipy") for plan in plans],
        "vs torch CSR": [ratio(plan, "torch_csr") for plan in plans],
        "figure is": text.column(plans, "basis"),
        "backend": text.column(plans, "backend"),
    }
    return text.table(columns, left=(4, 5))
