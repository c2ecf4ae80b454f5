"""The report on many layers: the verdict in plain words, then tables, and a picture."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InvalidValueError
from ...files.roles import without_numbers
from .. import gpu, text
from . import advice, graphs, matrix
from .layers import UNPRUNED, total_of

MOST_DRAWN = 40  # groups of layers: those that take the most time


class _Group(NamedTuple):
    """Layers that share a line of a table."""

    label: str
    layers: list[Mapping[str, Any]]

    def total(self, key: str) -> float:
        return sum(layer[key] for layer in self.layers)


def describe(facts: Mapping[str, Any]) -> str:
    """The facts in words. Those of a report that 0.1.0 pickled have nothing on int8."""
    if "matmul" not in facts:
        return _describe_layers(facts)
    products, (layer,) = facts["matmul"], facts["layers"]
    about = [
        f"{matrix.summary(layer['shape'], layer['nnz'], layer['dtype'])} "
        + matrix.holds(layer["nbytes"], products),
        *facts["notes"],
        text.NO_GRAD,
        *text.basis_note(plan["basis"] for plan in products["plans"]),
    ]
    parts = [text.paragraph(matrix.headline(products)), matrix.table(products)]
    parts += [f"To prepare it: {text.printable(facts['code'])}", text.lines(about)]
    if products["could_be_a_layer"] and facts["totals"]:
        parts.append(f"As a layer's weight, over F.linear:\n{advice.table(facts)}")
    return text.blocks(parts)


def _describe_layers(facts: Mapping[str, Any]) -> str:
    graph_layers = facts.get("graph_layers", ())
    if (verdict := graphs.headline(graph_layers)) and not (
        facts["layers"] and facts["sparsity"] > UNPRUNED
    ):
        verdict = advice.timed_headline(facts) if advice.is_timed(facts) else verdict
        code = [f"To convert: {text.printable(facts['code'])}"] if advice.is_due(facts) else []
        return text.blocks([text.paragraph(verdict), *code, *graphs.listing(graph_layers)])
    if not facts["layers"]:
        lines = ["There are no linear layers or convolutions here.", *facts["notes"]]
        return text.blocks([text.lines([*lines, _left_out(facts)]), *graphs.listing(graph_layers)])
    groups, steps = _folded(facts["layers"]), "\n".join(advice.steps(facts))
    planned = [group for group in groups if any(layer["plans"] for layer in group.layers)]
    bases = (plan["basis"] for layer in facts["layers"] for plan in layer["plans"])
    about = [_holding(facts), *advice.coverage(facts), _left_out(facts), text.NO_GRAD]
    about += text.basis_note(bases)
    if advice.is_timed(facts):
        parts = [text.paragraph(advice.timed_headline(facts)), _timed_table(planned)]
        parts += [gpu.table(facts["totals"]), steps]
        parts.append(text.lines([*facts["notes"], *about]))
    else:
        parts = [text.paragraph(each) for each in (verdict, advice.headline(facts)) if each]
        parts += [gpu.table(facts["totals"]) or advice.table(facts)] if facts["totals"] else []
        parts += [steps, text.lines([*facts["notes"], *advice.remarks(facts), *about])]
        parts += [_predicted_table(planned, facts["totals"])] if facts["totals"] else []
    reasons = defaultdict(list)
    for label, (first, *_) in groups:
        if first["reason"]:
            heading = "Slower for now" if first["status"] == "converted" else "Left as they are"
            reasons[heading].append(text.paragraph(f"{label}: {first['reason']}", "  "))
    parts += ["\n".join([f"{heading}:", *lines]) for heading, lines in reasons.items()]
    return text.blocks([*parts, *graphs.listing(graph_layers)])


def _holding(facts: Mapping[str, Any]) -> str:
    """How many layers there are, and what they hold."""
    kinds = Counter(layer.get("kind", "linear") for layer in facts["layers"])
    nouns = {"linear": "linear layer", "convolution": "convolution"}
    counts = Counter(layer["status"] for layer in facts["layers"])
    line = " and ".join(text.plural(kinds[kind], nouns[kind]) for kind in nouns if kinds[kind])
    line += f" ({', '.join(f'{count:,} {status}' for status, count in counts.items())})"
    if not facts["totals"]:
        return f"{line}."
    return f"{line}, with {text.percent(facts['sparsity'])} zeros, hold {text.saving(facts)}."


def _left_out(facts: Mapping[str, Any]) -> str:
    kinds = [f"{kind} ({text.size(size)})" for kind, size in facts["left_out"].items()]
    named = ", ".join([*kinds, "attention itself and all other operations"])
    guessed = " Which is which was told from the tensors' names." if facts["from_names"] else ""
    return f"Not counted: {named}.{guessed}"


def _folded(layers: Sequence[Mapping[str, Any]]) -> list[_Group]:
    """Group the layers that differ only in the numbers in their names, and little in sparsity."""
    groups = defaultdict(list)
    for layer in layers:
        name = without_numbers(layer["name"])
        kind = (
            *layer.get("shape", ()),
            layer.get("dtype"),
            round(layer.get("sparsity", 0) * 4 + 0.05),
        )
        groups[name, kind, layer["status"], layer["reason"]].append(layer)
    return [
        _Group(text.printable(f"{name} ({len(own):,})" if len(own) > 1 else own[0]["name"]), own)
        for (name, *_), own in groups.items()
    ]


def _table(groups: Sequence[_Group], figures: text.Columns) -> str:
    columns = {
        "layer": [group.label for group in groups],
        "shape": ["{}x{}".format(*group.layers[0]["shape"]) for group in groups],
        "zeros": [text.percent(group.total("sparsity") / len(group.layers)) for group in groups],
    }
    return text.table({**columns, **figures}, cuts_names=True)


def _predicted_table(groups: Sequence[_Group], totals: Sequence[Mapping[str, Any]]) -> str:
    """Each group's speed-up over F.linear, at as many of the row counts as there is room for."""
    columns = {"holds": [text.size(group.total("nbytes")) for group in groups]}
    for i in sorted({round(i * (len(totals) - 1) / 3) for i in range(4)}):
        gains = [text.about(total_of(group.layers, i)["speedup"]) for group in groups]
        columns[text.rows_of(totals[i]["rows"])] = gains
    return f"What each would hold, and roughly gain over stock:\n{_table(groups, columns)}"


def _timed_table(groups: Sequence[_Group]) -> str:
    """Each group's rows, share of the stock time, and gain, on the example."""
    columns = defaultdict(list)
    for group in groups:
        counts = sorted(plan["rows"] for layer in group.layers for plan in layer["plans"])
        before, after = group.total("stock_seconds"), group.total("seconds")
        is_left = group.layers[0]["status"] == "left"
        columns["rows"].append(" to ".join(f"{n:,}" for n in sorted({counts[0], counts[-1]})))
        columns["of stock's time"].append(f"{group.total('time_share'):.1%}")
        columns["gain"].append(text.ratio(before / after if after and not is_left else None))
    return _table(groups, columns) if groups else "No layer was called."


def plot(facts: Mapping[str, Any], path: Path) -> None:
    """Each group's speed-up over F.linear: a mark for each row count."""
    from matplotlib.figure import Figure

    known = [layer for layer in facts["layers"] if layer["plans"]]
    if not known:
        raise InvalidValueError(f"cannot draw {path}: there is no layer with a predicted time")
    groups = sorted(_folded(known), key=lambda group: -total_of(group.layers, 0)["seconds"])
    groups = groups[:MOST_DRAWN]
    labels = [*(group.label[-60:] for group in groups), "all these layers"]
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for i, total in enumerate(facts["totals"]):
        gains = [*(total_of(group.layers, i)["speedup"] for group in groups), total["speedup"]]
        axes.scatter(gains, range(len(labels)), label=text.rows_of(total["rows"]))
    axes.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlabel="expected speed-up over F.linear", xlim=(0, None), ylim=(len(labels) - 0.5, -0.5)
    )
    axes.grid(axis="y", linewidth=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)
