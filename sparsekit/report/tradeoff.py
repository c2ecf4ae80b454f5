"""The table and the picture of speed against loss, for `sparsekit prune`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import text

TIE = 1.05  # a timing of whole models cannot tell closer speeds apart
_LOSSES = {"kl_divergence": "KL divergence", "cosine": "1 - cosine"}


def describe(facts: Mapping[str, Any]) -> str:
    variants, loss = facts["variants"], _LOSSES[facts["loss_measure"]]
    decodes = variants[0]["decoding_speedup"] is not None
    rows = [
        [
            each["name"],
            text.duration(each["seconds"]),
            text.ratio(each["speedup"]),
            *([text.ratio(each["decoding_speedup"])] if decodes else []),
            text.size(each["nbytes"]),
            _loss(each),
            *([f"{each['top1_agreement']:.1%}"] if each["top1_agreement"] is not None else []),
            "<-" if each["name"] == facts["chosen"] else "",
        ]
        for each in variants
    ]
    headers = ["variant", "time", "speed", *(["decoding"] if decodes else []), "size", loss]
    headers += ["top-1"] * (variants[0]["top1_agreement"] is not None) + [""]
    method = (
        f"Pruned by ADMM on {text.plural(facts['calibration_tokens'], 'token')} from the first "
        f"half of the text, and judged on {facts['judging_tokens']:,} from the second. Times are "
        f"for {facts['passage_tokens']:,} tokens at once, on {text.place('cpu', facts['threads'])}."
    )
    if decodes:
        method += " Decoding is one token at a time, and counts as much in the choice."
    if facts["max_loss"] is not None:
        method += f" Speeds within {TIE - 1:.0%} count as equal, and the smaller loss then wins."
    first, *others = _verdict(facts)
    notes = text.lines([*others, method, text.NO_LABELS])
    return text.blocks([text.paragraph(first), text.table(rows, headers), notes])


def _loss(variant: Mapping[str, Any]) -> str:
    return "not finite" if variant["loss"] is None else f"{variant['loss']:.4f}"


def _verdict(facts: Mapping[str, Any]) -> list[str]:
    chosen = next((each for each in facts["variants"] if each["name"] == facts["chosen"]), None)
    if chosen is None:
        return ["Give --max-loss and a folder, to have the fastest within that loss written."]
    figures = f"{text.ratio(chosen['speedup'])} the speed, at a loss of {_loss(chosen)}"
    if facts["max_loss"] is None:
        lines = [f"As asked: {chosen['name']}, with {figures}."]
        if rival := facts["bettered_by"]:
            lines.append(f"Not pruning is better here: {rival} is faster, and loses no more.")
    else:
        start = "The" if chosen["sparsity"] else "Do not prune: the"
        limit = f"a loss of {facts['max_loss']:g}"
        lines = [f"{start} fastest within {limit} is {chosen['name']}, with {figures}."]
    if facts["path"] is None:
        return [*lines, "Nothing was written, since no folder was named."]
    return [*lines, f"Wrote it. Load it with sparsekit.from_pretrained({facts['path']!r})."]


def plot(facts: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    variants = [each for each in facts["variants"] if each["loss"] is not None]
    for key, label in [("speedup", "reading text"), ("decoding_speedup", "decoding")]:
        shown = [each for each in variants if each[key] is not None]
        if shown:
            axes.scatter(
                [each["loss"] for each in shown], [each[key] for each in shown], label=label
            )
        for each in shown:
            place = each["loss"], each[key]
            axes.annotate(each["name"], place, (5, 3), textcoords="offset points", fontsize=8)
    if facts["max_loss"] is not None:
        axes.axvline(facts["max_loss"], color="black", linestyle="--", label="--max-loss")
    axes.margins(x=0.2, y=0.15)
    axes.set(xlabel=_LOSSES[facts["loss_measure"]], ylabel="speed over stock", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=110)
