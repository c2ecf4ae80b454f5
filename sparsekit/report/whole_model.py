"""What a report says of the whole model, and not only of its layers."""

import math
from collections.abc import Mapping
from typing import Any

from . import text
from .layers import NOTICEABLE


def headline(facts: Mapping[str, Any]) -> str:
    """The first sentence, for a model that was timed on an example."""
    whole = facts["whole_model"]
    before, after = (_milliseconds(whole[name]) for name in ("stock_seconds", "seconds"))
    verdict = "This model is converted"
    if not any(layer["status"] != "left" for layer in facts["layers"]):
        verdict = "Leave this model as it is"
    elif any(layer["status"] == "to convert" for layer in facts["layers"]):
        verdict = "Convert this model" if whole["speedup"] >= NOTICEABLE else "Expect little gain"
    return (
        f"{verdict}: the whole of it runs at {text.ratio(whole['speedup'])} the speed of stock "
        f"PyTorch on this example, {after} in place of {before}."
    )


def coverage(facts: Mapping[str, Any]) -> list[str]:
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


def is_timed(facts: Mapping[str, Any]) -> bool:
    return "seconds" in (facts.get("whole_model") or {})


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{max(0, 2 - int(math.log10(seconds * 1e3) // 1))}f} ms"
