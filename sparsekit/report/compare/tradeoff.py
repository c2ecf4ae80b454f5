"""The table and the picture of speed against loss, for `sparsekit prune`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import text

TIE = 1.05  # a timing of whole models cannot tell closer speeds apart
_DATA = {"text": "the text", "pairs": "the pairs", "made pairs": "the text, made into pairs"}
LOSS = (
    "The loss is the greatest of the columns after it. Variance lost is the squared error over the "
    "variance between samples, so at 1 the model is no better than a constant."
)


def describe(facts: Mapping[str, Any]) -> str:
    variants = facts["variants"]
    decodes = variants[0]["decoding_speedup"] is not None

    def column(key: str, show: text.Show) -> list[str]:
        return ["not finite" if each[key] is None else show(each[key]) for each in variants]

    columns = {
        "variant": column("name", str),
        "time": column("seconds", text.duration),
        "speed": column("speedup", text.ratio),
        **({"decoding": column("decoding_speedup", text.ratio)} if decodes else {}),
        "size": column("nbytes", text.size),
        "loss": column("loss", _figure),
    }
    if facts["loss_measure"] == "kl_divergence":
        columns["KL"] = column("kl_divergence", _figure)
    else:
        columns["1 - cosine"] = column("cosine", lambda cosine: _figure(1 - cosine))
    columns["variance lost"] = column("variance_lost", _figure)
    if variants[0]["rank_correlation"] is not None:
        columns["1 - rank corr."] = column("rank_correlation", lambda each: _figure(1 - each))
    columns[""] = ["<-" if each["name"] == facts["chosen"] else "" for each in variants]
    method = (
        f"Pruned by ADMM on {text.plural(facts['calibration_tokens'], 'token')} from one half of "
        f"{_DATA[facts['data']]}, and judged on {facts['judging_tokens']:,} from the other. Times "
        f"are for {facts['passage_tokens']:,} tokens at once, on "
        f"{text.place('cpu', facts['threads'])}."
    )
    if facts["data"] == "made pairs":
        method += " To judge on pairs of your own, give --pairs."
    if decodes:
        method += " Decoding is one token at a time, and counts as much in the choice."
    if facts["max_loss"] is not None:
        method += f" Speeds within {TIE - 1:.0%} count as equal, and the smaller loss then wins."
    first, *others = _verdict(facts)
    table = text.table(columns)
    code = facts["path"] and f"Wrote it. Load it with sparsekit.from_pretrained({facts['path']!r})."
    notes = text.lines([*others, LOSS, method, text.NO_LABELS])
    return text.blocks([text.paragraph(first), table, code, notes])


def _figure(loss: float | None) -> str:
    return "not finite" if loss is None else f"{max(loss, 0):.4f}"


def _verdict(facts: Mapping[str, Any]) -> list[str]:
    chosen = next((each for each in facts["variants"] if each["name"] == facts["chosen"]), None)
    if chosen is None:
        return ["Give --max-loss and a folder, to have the fastest within that loss written."]
    figures = f"{text.ratio(chosen['speedup'])} the speed, at a loss of {_figure(chosen['loss'])}"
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
    return lines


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
    axes.set(xlabel="loss", ylabel="speed over stock", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=110)
