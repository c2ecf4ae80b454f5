"""What reports add on a GPU: figures for eager calls and for CUDA graphs, beside dense int8."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.registry import DENSE
from ..options import Options
from ..planning import planner
from ..planning.estimator import Estimator
from ..planning.planner import Selection
from . import crossover, text

MODES = {"eager": "eager", "graph": "in a graph"}  # each key, and its header in a table
FIGURES = "seconds", "stock_seconds", "dense_int8_seconds"
LEGEND = (
    "Each figure is over stock PyTorch, run in the same way. An eager call waits for the host too. "
    "A CUDA graph does not, and needs sparsekit.freeze."
)

Times = Mapping[str, Mapping[str, Any]]  # for each of MODES, the FIGURES


def predicted(
    estimator: Estimator, selection: Selection, options: Options, rows: int, may_change: bool = True
) -> dict[str, Times]:
    """A plan's key "gpu", if it is on one that has prices.

    Unless the weight is frozen or may not change, the graph's is as `freeze(rows=rows)` plans it.
    """
    eager, graph = estimator.frozen(False), estimator.frozen()
    if estimator.problem.gpu is None or not graph.knows(DENSE, rows):
        return {}
    in_graph = selection
    if may_change and not estimator.problem.is_frozen:
        in_graph = planner.select(graph, dataclasses.replace(options, rows=(rows,)))
    times = {}
    for mode, own, held in zip(MODES, (eager, graph), (selection, in_graph), strict=True):
        if (best := crossover.fastest(own, held.backends, rows)) is None:
            return {}
        figures = best[0], own(DENSE, rows).seconds, crossover.dense_int8(own, rows)
        times[mode] = {"backend": best[1], **dict(zip(FIGURES, figures, strict=True))}
    return {"gpu": times}


def total(plans: Sequence[tuple[Mapping[str, Any], float]]) -> dict[str, Times]:
    """The key "gpu" for some plans together, if they all have it. Each comes with its uses."""
    if not all("gpu" in plan for plan, _ in plans):
        return {}
    times = {}
    for mode in MODES:
        own = [(plan["gpu"][mode], uses) for plan, uses in plans]
        times[mode] = {figure: summed(own, figure) for figure in FIGURES}
    return {"gpu": times}


def summed(plans: Sequence[tuple[Mapping[str, Any], float]], figure: str) -> float | None:
    """One figure of some plans, each times its uses; None if any of them lacks it."""
    if any(plan.get(figure) is None for plan, _ in plans):
        return None
    return sum(plan[figure] * uses for plan, uses in plans)


def gain(times: Times, mode: str, figure: str = "seconds") -> float | None:
    seconds = times[mode][figure]
    return None if seconds is None else times[mode]["stock_seconds"] / seconds


def table(plans: Sequence[Mapping[str, Any]]) -> str:
    """The speed-ups at each row count; nothing, unless the plans are for a GPU."""
    if not (plans := [plan for plan in plans if "gpu" in plan]):
        return ""
    columns = {"rows": text.column(plans, "rows", text.number)}
    for label, figure in [("", "seconds"), ("dense int8, ", "dense_int8_seconds")]:
        for mode, words in MODES.items():
            columns[label + words] = [text.ratio(gain(plan["gpu"], mode, figure)) for plan in plans]
    return f"{text.table(columns, left=())}\n{text.paragraph(LEGEND)}"


def best_in_graph(
    plans: Sequence[Mapping[str, Any]], figure: str = "seconds"
) -> tuple[float, int | None]:
    """The greatest speed-up in a graph, and its row count."""
    found = [(gain(p["gpu"], "graph", figure) or 0.0, p["rows"]) for p in plans if "gpu" in p]
    return max(found, key=lambda pair: pair[0], default=(0.0, None))
