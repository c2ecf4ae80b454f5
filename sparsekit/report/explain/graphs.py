"""What a report says of a model's graph layers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ...files.roles import without_numbers
from .. import text


def headline(layers: Sequence[Mapping[str, Any]]) -> str | None:
    """The first sentence, for a model that was not timed, if any of them is or would be taken."""
    counts = Counter(layer["status"] for layer in layers)
    if counts["left"] == len(layers):
        return None
    verdict = "Convert this model" if counts["to convert"] else "This model is converted"
    return (
        f"{verdict}: sparse products pass the messages of {len(layers) - counts['left']:,} of its "
        f"{text.plural(len(layers), 'graph layer')}. The gain depends on the graph; to time it, "
        "call sparsekit.explain(model, example=(x, edge_index))."
    )


def listing(layers: Sequence[Mapping[str, Any]]) -> list[str]:
    """A block with a line for each group of them, or nothing if there are none."""
    groups = Counter(
        (
            without_numbers(each["name"]) or "the model",
            each["class"],
            each["status"],
            each["reason"],
        )
        for each in layers
    )
    lines = [
        f"{name} ({kind if count == 1 else f'{count:,} {kind}'}): {status}"
        + (f", since {reason}" if reason else "")
        for (name, kind, status, reason), count in groups.items()
    ]
    wrapped = (text.paragraph(text.printable(line), "  ") for line in lines)
    return ["\n".join(["Graph layers:", *wrapped])] if lines else []
