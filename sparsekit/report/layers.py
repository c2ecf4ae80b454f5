"""The report on many layers: the verdict in plain words, and then a table."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import planner
from ..backends.registry import BACKENDS, DENSE
from ..cost.pricing import UNKNOWN
from ..errors import InvalidValueError
from ..matrix import dtype_name
from ..options import Options
from ..planner import Estimator, Selection
from . import crossover, text

MOST_DRAWN = 40  # groups of layers: those that take the most time
NOTICEABLE = 1.1  # a smaller speed-up is within the model's error


@dataclass(frozen=True)
class Layer:
    """One weight, as the report needs it."""

    name: str
    uses: int  # how many places in the model run it
    status: str  # "converted", "dense for now", "to convert" or "left"
    reason: str | None  # why it is left
    estimate: Estimator | None = None  # None if its weight cannot be read
    nbytes: int = 0
    plans: Sequence[dict[str, Any]] = ()

    def planned(
        self,
        estimate: Estimator,
        selection: Selection,
        options: Options,
        rows: Sequence[int],
        nbytes: int | None = None,
    ) -> "Layer":
        times = [estimate(b, count) for b in (DENSE, *selection.backends) for count in rows]
        is_known = all(time.basis != UNKNOWN for time in times)
        plans = [_plan(estimate, selection, options, count) for count in rows if is_known]
        held = selection.nbytes if nbytes is None else nbytes
        return dataclasses.replace(self, estimate=estimate, nbytes=held, plans=plans)

    def to_dict(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("name", "uses", "status", "reason")}
        if self.estimate is None:
            return facts | {"plans": []}
        problem = self.estimate.problem
        return facts | {
            "shape": list(problem.structure.shape),
            "dtype": dtype_name(problem.dtype),
            "nnz": problem.structure.nnz,
            "sparsity": problem.structure.sparsity,
            "pattern": problem.structure.pattern,
            "nbytes": self.nbytes,
            "dense_nbytes": problem.dense_bytes,
            "plans": list(self.plans),
        }


def _plan(estimate: Estimator, selection: Selection, options: Options, rows: int) -> dict[str, Any]:
    plan, stock = planner.plan(estimate, selection, options, rows), estimate(DENSE, rows).seconds
    backend = BACKENDS[plan.backend]
    best = plan.seconds if backend is DENSE else crossover.best_dense(estimate, rows)
    unpruned = plan.seconds if backend.layout.is_dense else crossover.unpruned(estimate, rows)
    return {
        "rows": rows,
        **dataclasses.asdict(plan),
        "basis": estimate(backend, rows).basis,
        "stock_seconds": stock,
        "best_dense_seconds": best,
        "unpruned_seconds": unpruned,
    }


def summary(
    layers: Sequence[Layer], rows: Sequence[int], left_out: Mapping[str, int], code: str
) -> dict[str, Any]:
    """`left_out` has the bytes of each kind of weight that is no linear layer's."""
    facts = [layer.to_dict() for layer in layers]
    known = [each for each in facts if each["plans"]]
    weights = sum(each["shape"][0] * each["shape"][1] for each in known)
    return {
        "layers": facts,
        "sparsity": 1 - sum(each["nnz"] for each in known) / weights if weights else 0.0,
        "nbytes": sum(each["nbytes"] for each in known),
        "dense_nbytes": sum(each["dense_nbytes"] for each in known),
        "totals": [
            _total(known, i) | {"rows": count, "break_even_sparsity": _break_even(layers, i)}
            for i, count in enumerate(rows if known else ())
        ],
        "left_out": dict(left_out),
        "code": code,
        "notes": [],
        "from_names": False,
    }


def _total(layers: Sequence[Mapping[str, Any]], i: int) -> dict[str, Any]:
    seconds, stock, best, unpruned = (
        sum(each["plans"][i][f"{kind}seconds"] * each["uses"] for each in layers)
        for kind in ("", "stock_", "best_dense_", "unpruned_")
    )
    return {
        "seconds": seconds,
        "speedup": stock / seconds,
        "speedup_over_best_dense": best / seconds,
        "from_sparsity": unpruned / seconds,
        "from_kernels": stock / unpruned,
    }


def _break_even(layers: Sequence[Layer], i: int) -> float | None:
    """For the shape that takes the most time."""
    times: Counter[Any] = Counter()
    examples = {}
    for layer in layers:
        if layer.estimate is not None and layer.plans:
            key = layer.estimate.problem.structure.shape
            times[key] += layer.plans[i]["stock_seconds"] * layer.uses
            examples[key] = layer.estimate, layer.plans[i]["rows"]
    estimate, rows = examples[times.most_common(1)[0][0]]
    return crossover.break_even(estimate.problem, estimate.pricing, rows, margin=NOTICEABLE)


def describe(facts: Mapping[str, Any]) -> str:
    if not facts["layers"]:
        return "\n".join(
            map(
                text.paragraph,
                ["There are no linear layers here.", *facts["notes"], _left_out(facts)],
            )
        )
    bases = (plan["basis"] for layer in facts["layers"] for plan in layer["plans"])
    head = [*_verdict(facts), *facts["notes"], _left_out(facts), *text.basis_note(bases)]
    groups = _folded(facts["layers"])
    parts = ["\n".join(map(text.paragraph, head))]
    if facts["totals"]:
        parts += [_totals(facts["totals"]), _table(groups, facts["totals"])]
    reasons = [
        text.paragraph(f"{_label(name, group)}: {group[0]['reason']}", "  ")
        for name, group in groups
        if group[0]["reason"]
    ]
    return "\n\n".join(parts + (["Left as they are:\n" + "\n".join(reasons)] if reasons else []))


def _verdict(facts: Mapping[str, Any]) -> list[str]:
    counts, totals = Counter(layer["status"] for layer in facts["layers"]), facts["totals"]
    status = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    lines = [f"{text.plural(len(facts['layers']), 'linear layer')} ({status})."]
    if not totals:
        return [*lines, "No time can be predicted for any of them."]
    lines[0] = (
        f"{lines[0][:-1]}, with {text.percent(facts['sparsity'])} zeros, hold "
        f"{text.size(facts['nbytes'])} in place of {text.size(facts['dense_nbytes'])}."
    )
    gains = ", ".join(
        f"{total['speedup']:.1f}x at {text.plural(total['rows'], 'row')}" for total in totals
    )
    if counts["dense for now"]:
        lines.insert(
            0, f"Some converted layers run dense for now (see the end), so expect {gains}."
        )
    elif any(total["from_sparsity"] >= NOTICEABLE for total in totals):
        lines.insert(0, f"Expect the linear layers to run faster than stock PyTorch's by {gains}.")
    else:
        verdict = f"No gain from sparsity here{_need(facts)}"
        if any(total["speedup"] >= NOTICEABLE for total in totals):
            verdict += f" Better kernels alone should give {gains}."
        lines.insert(0, verdict)
    if counts["to convert"]:
        lines.append(f"To get this: {facts['code']}")
    return lines


def _need(facts: Mapping[str, Any]) -> str:
    """The end of the verdict: what it would take."""
    known = [layer for layer in facts["layers"] if layer["plans"]]
    costliest = max(known, key=lambda layer: layer["plans"][0]["seconds"] * layer["uses"])
    if any(layer["sparsity"] > costliest["sparsity"] + 0.3 for layer in known):
        name, zeros = costliest["name"], text.percent(costliest["sparsity"])
        return f": the time goes to layers such as {name}, which has {zeros} zeros."
    needs = sorted(even for total in facts["totals"] if (even := total["break_even_sparsity"]))
    if not needs or needs[0] <= facts["sparsity"]:
        return "."
    span = f"{needs[0]:.0%}" if needs[0] == needs[-1] else f"{needs[0]:.0%} to {needs[-1]:.0%}"
    by_rows = ", depending on the rows," * (needs[0] != needs[-1])
    return f"; these layers would need {span} sparsity{by_rows} to gain a tenth."


def _left_out(facts: Mapping[str, Any]) -> str:
    kinds = [f"{kind} ({text.size(size)})" for kind, size in facts["left_out"].items()]
    named = ", ".join([*kinds, "attention itself and all other operations"])
    guessed = " Which is which was told from the tensors' names." * facts["from_names"]
    return f"Not sped up or counted: {named}.{guessed}"


def _totals(totals: Sequence[Mapping[str, Any]]) -> str:
    ratios = ("speedup", "from_sparsity", "from_kernels", "speedup_over_best_dense")
    rows = [
        [
            f"{total['rows']:,}",
            text.duration(total["seconds"]),
            *(text.ratio(total[name]) for name in ratios),
            "never" if (even := total["break_even_sparsity"]) is None else f"{even * 100:g}%",
        ]
        for total in totals
    ]
    headers = ["vs F.linear", "= sparsity", "x kernels", "vs best dense", "pays from"]
    return text.table(rows, ["rows", "time", *headers], left=())


_Groups = list[tuple[str, list[Mapping[str, Any]]]]


def _folded(layers: Sequence[Mapping[str, Any]]) -> _Groups:
    """Layers that differ only in the numbers in their names, and little in sparsity."""
    groups = defaultdict(list)
    for layer in layers:
        name = re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", layer["name"])
        kind = (
            *layer.get("shape", ()),
            layer.get("dtype"),
            round(layer.get("sparsity", 0) * 4 + 0.05),
        )
        groups[name, kind, layer["status"], layer["reason"]].append(layer)
    return [
        (key[0] if len(group) > 1 else group[0]["name"], group) for key, group in groups.items()
    ]


def _label(name: str, group: Sequence[Mapping[str, Any]]) -> str:
    return text.printable(name) + (f" ({len(group):,})" if len(group) > 1 else "")


def _table(groups: _Groups, totals: Sequence[Mapping[str, Any]]) -> str:
    """Each group's speed-up over F.linear, at as many of the row counts as there is room for."""
    shown = sorted({round(i * (len(totals) - 1) / 3) for i in range(4)})
    rows = [
        [
            _label(name, group),
            "{}x{}".format(*group[0]["shape"]),
            text.percent(sum(layer["sparsity"] for layer in group) / len(group)),
            text.size(sum(layer["nbytes"] for layer in group)),
            *(text.ratio(_total(group, i)["speedup"]) for i in shown),
        ]
        for name, group in groups
        if group[0]["plans"]
    ]
    counts = [text.plural(totals[i]["rows"], "row") for i in shown]
    return text.narrow_table(rows, ["layer", "shape", "zeros", "holds", *counts])


def plot(facts: Mapping[str, Any], path: Path) -> None:
    """Each group's speed-up over F.linear: a mark for each row count."""
    from matplotlib.figure import Figure

    known = [layer for layer in facts["layers"] if layer["plans"]]
    if not known:
        raise InvalidValueError(f"cannot draw {path}: there is no layer with a predicted time")
    groups = sorted(_folded(known), key=lambda named: -_total(named[1], 0)["seconds"])[:MOST_DRAWN]
    labels = [*(_label(*named)[-60:] for named in groups), "all linear layers"]
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for i, total in enumerate(facts["totals"]):
        gains = [*(_total(group, i)["speedup"] for _, group in groups), total["speedup"]]
        axes.scatter(gains, range(len(labels)), label=text.plural(total["rows"], "row"))
    axes.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlabel="expected speed-up over F.linear", xlim=(0, None), ylim=(len(labels) - 0.5, -0.5)
    )
    axes.grid(axis="y", linewidth=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)
