"""The report on many layers: the verdict in plain words, then tables, and a picture."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InvalidValueError
from ..files.roles import without_numbers
from . import advice, gpu, matrix, text, whole_model
from .layers import total_of

MOST_DRAWN = 40  # groups of layers: those that take the most time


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
        *text.basis_note(matrix.bases(products)),
    ]
    parts = [text.paragraph(matrix.headline(products)), matrix.table(products)]
    parts += [f"To prepare it: {text.printable(facts['code'])}", text.lines(about)]
    if products["could_be_a_layer"] and facts["totals"]:
        parts.append(f"As a layer's weight, over F.linear:\n{advice.table(facts)}")
    return text.blocks(parts)


def _describe_layers(facts: Mapping[str, Any]) -> str:
    if not facts["layers"]:
        lines = ["There are no linear layers or convolutions here.", *facts["notes"]]
        return text.lines([*lines, _left_out(facts)])
    groups, steps = _folded(facts["layers"]), "\n".join(advice.steps(facts))
    bases = (plan["basis"] for layer in facts["layers"] for plan in layer["plans"])
    about = [_holding(facts), *whole_model.coverage(facts), _left_out(facts), text.NO_GRAD]
    about += text.basis_note(bases)
    if whole_model.is_timed(facts):
        by_layer = whole_model.table([(_label(*named), named[1]) for named in groups])
        parts = [
            text.paragraph(whole_model.headline(facts)),
            by_layer,
            gpu.table(facts["totals"]),
            steps,
        ]
        parts.append(text.lines([*facts["notes"], *about]))
    else:
        parts = [text.paragraph(advice.headline(facts))]
        parts += [gpu.table(facts["totals"]) or advice.table(facts)] if facts["totals"] else []
        parts += [steps, text.lines([*facts["notes"], *advice.remarks(facts), *about])]
        parts += [_table(groups, facts["totals"])] if facts["totals"] else []
    reasons = defaultdict(list)
    for name, group in groups:
        if reason := group[0]["reason"]:
            heading = "Slower for now" if group[0]["status"] == "converted" else "Left as they are"
            reasons[heading].append(text.paragraph(f"{_label(name, group)}: {reason}", "  "))
    parts += ["\n".join([f"{heading}:", *lines]) for heading, lines in reasons.items()]
    return text.blocks(parts)


def _holding(facts: Mapping[str, Any]) -> str:
    """How many layers there are, and what they hold."""
    kinds = Counter(layer.get("kind", "linear") for layer in facts["layers"])
    nouns = {"linear": "linear layer", "convolution": "convolution"}
    counts = Counter(layer["status"] for layer in facts["layers"])
    line = " and ".join(text.plural(kinds[kind], nouns[kind]) for kind in nouns if kinds[kind])
    line += f" ({', '.join(f'{count:,} {status}' for status, count in counts.items())})"
    if not facts["totals"]:
        return f"{line}."
    return (
        f"{line}, with {text.percent(facts['sparsity'])} zeros, hold "
        f"{text.size(facts['nbytes'])} in place of {text.size(facts['dense_nbytes'])}."
    )


def _left_out(facts: Mapping[str, Any]) -> str:
    kinds = [f"{kind} ({text.size(size)})" for kind, size in facts["left_out"].items()]
    named = ", ".join([*kinds, "attention itself and all other operations"])
    guessed = " Which is which was told from the tensors' names." if facts["from_names"] else ""
    return f"Not sped up: {named}.{guessed}"


_Groups = list[tuple[str, list[Mapping[str, Any]]]]


def _folded(layers: Sequence[Mapping[str, Any]]) -> _Groups:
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
            *(text.ratio(total_of(group, i)["speedup"]) for i in shown),
        ]
        for name, group in groups
        if group[0]["plans"]
    ]
    counts = [text.rows_of(totals[i]["rows"]) for i in shown]
    return text.narrow_table(rows, ["layer", "shape", "zeros", "holds", *counts])


def plot(facts: Mapping[str, Any], path: Path) -> None:
    """Each group's speed-up over F.linear: a mark for each row count."""
    from matplotlib.figure import Figure

    known = [layer for layer in facts["layers"] if layer["plans"]]
    if not known:
        raise InvalidValueError(f"cannot draw {path}: there is no layer with a predicted time")
    groups = sorted(_folded(known), key=lambda named: -total_of(named[1], 0)["seconds"])[
        :MOST_DRAWN
    ]
    labels = [*(_label(*named)[-60:] for named in groups), "all these layers"]
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for i, total in enumerate(facts["totals"]):
        gains = [*(total_of(group, i)["speedup"] for _, group in groups), total["speedup"]]
        axes.scatter(gains, range(len(labels)), label=text.rows_of(total["rows"]))
    axes.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlabel="expected speed-up over F.linear", xlim=(0, None), ylim=(len(labels) - 0.5, -0.5)
    )
    axes.grid(axis="y", linewidth=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)
