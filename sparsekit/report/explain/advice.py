"""How a report on many layers starts: a plain sentence, a small table, and what to run."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ...nn.convert.request import FEWEST_POSITIONS
from .. import gpu, text
from .layers import NOTICEABLE, range_of

LABEL_WIDTH = 12

Facts = Mapping[str, Any]


def headline(facts: Facts) -> str:
    """The sentence, for a model that was not timed. Its first words say what to do."""
    totals, counts = facts["totals"], Counter(layer["status"] for layer in facts["layers"])
    if not totals:
        return "No time can be predicted for any of these layers."
    layers = "linear layers" if not _has_convolutions(facts) else "layers"
    span = text.span(end for total in totals for end in _range(total))
    speed = f"{span} the speed of stock PyTorch"
    gains = any(total["speedup"] >= NOTICEABLE for total in totals)
    if counts["dense for now"]:
        return f"Some converted layers run dense for now (the end says why), so expect {speed}."
    if advice := _freezing(facts):
        gain, rows, quantize = advice
        return (
            f"Freeze this model{' in int8' * bool(quantize)}: in a CUDA graph its {layers} should "
            f"run at about {gain:.1f}x the speed of stock PyTorch, for {text.rows_of(rows)}."
        )
    if _advises_int8(facts):
        as_it_is = f", and {span} without" * gains
        ends = (end for gain in _dense_int8(totals) for end in range_of(gain))
        return (
            f"This model is not pruned, so try int8: its {layers} should run at "
            f"{text.span(ends)} the speed of stock PyTorch with that{as_it_is}."
        )
    if not gains and "supposed_pruning" in facts:
        return f"Do not prune this model to {facts['supposed_pruning']}: it would be no faster."
    if not gains:
        return f"Leave this model as it is, or prune it further: its {layers} would be no faster."
    verdict = "Convert this model" if counts["to convert"] else "This model is converted"
    if "supposed_pruning" in facts:
        verdict = f"Prune this model to {facts['supposed_pruning']} and convert it"
    return f"{verdict}: its {layers} should run at {speed}, and hold {text.saving(facts)}."


def _range(total: Facts) -> list[float]:
    """The least and the most of a gain. Reports that 0.2.0 pickled have one figure."""
    return [total.get(end, total["speedup"]) for end in ("least_speedup", "most_speedup")]


def _freezing(facts: Facts) -> tuple[float, int | None, str | None] | None:
    """The gain, rows and `quantize` with which to freeze a model on a GPU, if that would pay."""
    if any(layer.get("is_frozen") for layer in facts["layers"]):
        return None
    for figure, quantize in [("seconds", None), ("dense_int8_seconds", "int8")]:
        gain, rows = gpu.best_in_graph(facts["totals"], figure)
        if gain >= NOTICEABLE:
            return gain, rows, "int8" if _is_rounded(facts) else quantize
    return None


def _advises_int8(facts: Facts) -> bool:
    totals = facts["totals"]
    is_open = facts.get("if_pruned") and not is_timed(facts) and "gpu" not in totals[0]
    return bool(is_open and _dense_int8(totals))


def _has_convolutions(facts: Facts) -> bool:
    return any(layer.get("kind") == "convolution" and layer["plans"] for layer in facts["layers"])


def _is_rounded(facts: Facts) -> bool:
    return any(layer.get("quantize") for layer in facts["layers"])


def _dense_int8(totals: Sequence[Facts]) -> list[float]:
    """Its speed-up over stock at each row count; nothing, if some layer cannot be rounded."""
    if any(total.get("speedup_over_dense_int8") is None for total in totals):
        return []
    return [total["speedup"] / total["speedup_over_dense_int8"] for total in totals]


def table(facts: Facts) -> str:
    """The gain over stock at each row count, beside those of the alternatives."""
    totals = facts["totals"]

    def ranges(gains: Sequence[float]) -> list[str]:
        return [text.span(range_of(gain)) for gain in gains]

    is_due = "to convert" in _statuses(facts)
    columns = {
        "rows": text.column(totals, "rows", text.number),
        "layers' time,\nconverted": text.column(totals, "seconds", text.duration),
        f"gain\n{'converted' if is_due else 'as it is'}": [text.span(_range(t)) for t in totals],
    }
    if not facts.get("if_pruned"):
        columns["factor that\nzeros add"] = text.column(totals, "from_sparsity", text.about)
    if in_int8 := _dense_int8(totals):
        columns["gain in\ndense int8"] = ranges(in_int8)
    for supposed in facts.get("if_pruned", ()):
        columns[f"gain with\n{supposed['sparsity']:.0%} zeros"] = ranges(supposed["speedups"])
    columns["zeros\npay from"] = text.column(totals, "break_even_sparsity", text.threshold)
    return text.table(columns, left=())


def _statuses(facts: Facts) -> set[str]:
    return {layer["status"] for layer in [*facts["layers"], *facts.get("graph_layers", ())]}


def is_due(facts: Facts) -> bool:
    """Whether converting would change any layer."""
    return "to convert" in _statuses(facts)


def _is_worth_it(facts: Facts) -> bool:
    """Whether the first sentence does not advise against converting."""
    is_predicted = facts["totals"] and not (is_timed(facts) or facts.get("graph_layers"))
    return not is_predicted or any(total["speedup"] >= NOTICEABLE for total in facts["totals"])


def steps(facts: Facts) -> list[str]:
    """The code for what the first sentence advises, and then for the table's other columns.

    It is not wrapped, so that it can be copied.
    """
    found = {"To convert": facts["code"]} if is_due(facts) and _is_worth_it(facts) else {}
    if advice := _freezing(facts):
        _, rows, quantize = advice
        given = f"rows={rows}" if rows else "example=batch"
        given += f", quantize={quantize!r}" if quantize else ""
        found = {"To freeze": f"model = sparsekit.freeze(model, {given})"} | found
    elif "int8_code" in facts and not _is_rounded(facts) and _dense_int8(facts["totals"]):
        in_int8 = {"For int8": facts["int8_code"]}
        if _advises_int8(facts):
            found = in_int8 | ({"Without": facts["code"]} if found else {})
        else:
            found |= in_int8
    if found and "supposed_pruning" in facts:
        found = {"To prune": facts["pruning_code"]} | found
    elif facts.get("if_pruned"):
        found["To prune"] = facts["pruning_code"]
    lines = []
    for label, code in found.items():
        gap = (
            "\n  " if LABEL_WIDTH + len(code) > text.WIDTH else " " * (LABEL_WIDTH - len(label) - 1)
        )
        lines.append(f"{label}:{gap}{text.printable(code)}")
    return lines


def remarks(facts: Facts) -> list[str]:
    """What the table leaves unsaid."""
    totals, lines = facts["totals"], list[str]()
    if not totals:
        return lines
    if facts.get("if_pruned"):
        lines.append(
            "int8 changes the answers a little, and pruning more: check them on your data."
        )
    elif _is_rounded(facts):
        lines.append("int8 changes the answers a little, and this says nothing of accuracy.")
    gains = [gpu.best_in_graph(totals)[0], *(total["from_sparsity"] for total in totals)]
    if not (facts.get("if_pruned") or max(gains) >= NOTICEABLE):
        lines.append(f"The zeros bring nothing here{_why_not(facts)}")
    if totals[0]["rows"] is not None:
        lines.append(text.ROWS)
    if totals[0]["rows"] is not None and _has_convolutions(facts):
        lines.append(
            "A convolution's rows are the positions of its output. With no example, each is taken "
            f"to have as many as the others, and {FEWEST_POSITIONS} at least."
        )
    return lines


def _why_not(facts: Facts) -> str:
    known = [layer for layer in facts["layers"] if layer["plans"]]

    def seconds(layer: Facts) -> float:
        return layer["plans"][0]["seconds"] * layer["uses"]

    costliest = max(known, key=seconds)
    sparser = [layer for layer in known if layer["sparsity"] > costliest["sparsity"] + 0.3]
    if sparser and 2 * sum(map(seconds, sparser)) < sum(map(seconds, known)):
        name, zeros = costliest["name"], text.percent(costliest["sparsity"])
        return f": the time goes to layers such as {name}, which has {zeros} zeros."
    return "."


def timed_headline(facts: Facts) -> str:
    """The first sentence, for a model that was timed on an example."""
    whole = facts["whole_model"]
    before, after = (_milliseconds(whole[name]) for name in ("stock_seconds", "seconds"))
    verdict = "This model is converted"
    if _statuses(facts) <= {"left"}:
        verdict = "Leave this model as it is"
    elif is_due(facts):
        verdict = "Convert this model" if whole["speedup"] >= NOTICEABLE else "Expect little gain"
    return (
        f"{verdict}: the whole of it runs at {text.ratio(whole['speedup'])} the speed of stock "
        f"PyTorch on this example, {after} in place of {before}."
    )


def coverage(facts: Facts) -> list[str]:
    """How much of the model gains. A lone weight has no such lines, nor has 0.1.0's report."""
    whole = facts.get("whole_model")
    if whole is None:
        return []
    share = f"{whole['covered']:.0%} of this model's weights, embeddings aside"
    if not is_timed(facts):
        if whole["covered"] == 0:
            return [f"Converting covers {share}, so the whole model gains nothing."]
        return [
            f"Converting covers {share}. The whole model gains less than these layers do; to time "
            "it, call sparsekit.explain(model, example=batch)."
        ]
    layers = [each for each in facts["layers"] if each["status"] != "left"]
    how = "Both forms were timed just now."
    if whole["basis"] != "measured":
        how = "One form was timed just now, and the other is predicted from it, layer by layer."
    return [
        f"Converting covers {share}, and {sum(each['time_share'] for each in layers):.0%} of its "
        f"time in stock PyTorch. {how}"
    ]


def is_timed(facts: Facts) -> bool:
    return "seconds" in (facts.get("whole_model") or {})


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{max(0, 2 - int(math.log10(seconds * 1e3) // 1))}f} ms"
