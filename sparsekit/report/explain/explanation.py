"""`explain`: what would run, how fast, and why."""

import copy
import os
from typing import Any, Unpack

from torch import nn

from ...api.packed import PackedWeight
from ...errors import InvalidValueError
from ...nn.convert.discovery import Globs
from ...nn.convert.request import Request
from ...nn.example.batches import Batch
from ...nn.layers import kinds
from ...options import LayerArguments, takes_options
from ...weights.matrix import Weight
from . import checkpoint, model, overview, weight


class Report:
    """Print it, or take `to_dict()` for the same facts as JSON-ready data."""

    def __init__(self, facts: dict[str, Any], text: str) -> None:
        self._facts, self._text = facts, text

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Versions 0.1.0 and 0.2.0 pickled a function of the facts in place of the text."""
        self._facts = state["_facts"]
        self._text = state["_text"] if "_text" in state else state["_describe"](self._facts)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._facts)

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


@takes_options
def explain(
    subject: Weight | PackedWeight | nn.Module | str | os.PathLike[str],
    /,
    *,
    include: Globs = None,
    exclude: Globs = None,
    example: Batch | None = None,
    **options: Unpack[LayerArguments],
) -> Report:
    """Describe the plan that `prepare` or `convert` makes with the same options.

    `subject` is a weight, a layer, a model, or anything that `read_weights` reads.
    For what is already prepared or converted, with no option but `rows`, it describes the plan
    that is in force.

    Args:
        example: A batch for a model, as `convert` takes it. The whole model is then timed on it,
            in stock form and converted, for a few seconds. It is left as it was.
    """
    request = Request.checked(options, include, exclude)
    if example is not None and not isinstance(subject, nn.Module):
        raise InvalidValueError("an example needs a model to run it; load the model, and pass that")
    if isinstance(subject, str | os.PathLike):
        facts = checkpoint.facts(subject, request, checkpoint.Supposing())
        return Report(facts, overview.describe(facts))
    if isinstance(subject, nn.Module) and (example is not None or not _is_linear(subject)):
        facts = model.facts(subject, request, example)
        return Report(facts, overview.describe(facts))
    if include is not None or exclude is not None:
        raise InvalidValueError("include and exclude choose among a model's layers; leave them out")
    facts = weight.facts(subject, request)
    return Report(facts, weight.describe(facts))


def _is_linear(module: nn.Module) -> bool:
    return kinds.is_layer(module) and not kinds.kind_of(module).is_convolution
