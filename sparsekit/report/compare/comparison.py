"""`compare`: two whole models' measured speed and memory, and how far their outputs differ."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...errors import InvalidValueError
from ...host.timing import Timer
from ...nn.convert.request import check_model
from ...nn.example.batches import LOGITS, Batch, Call, calls_of, main_output
from ...nn.example.sandbox import sandbox
from ...nn.layers import kinds, shards, stock
from ...nn.tensor.weight import SparseWeight
from ...weights.memory import is_plain
from .. import text
from ..explain.explanation import Report
from .distances import Distance

MOST_TIMED = 4  # batches, evenly spread through the data


def compare(reference: nn.Module, model: nn.Module, data: Iterable[Batch]) -> Report:
    """Measure what a change to a model brings in time and memory, and what it does to the outputs.

    Both run in eval mode, and are left as they were. No labels are used, so this tells how far the
    outputs moved, and not whether they are right.

    Args:
        reference: The model as it was.
        model: The model as it is now: pruned, quantised or converted.
        data: Batches that played no part in pruning. Each is a tensor, a tuple of arguments or a
            mapping of keywords.
    """
    models = [reference, model]
    for each in models:
        check_model("compare", each)
    _check_apart(reference, model)
    calls = calls_of(reference, data)
    with evaluating(models, calls[0]):
        output, (distance,) = distances(reference, [model], calls)
        before, after = seconds_for_a_batch(models, calls)
    facts = {
        "batches": len(calls),
        "rows": distance.rows,
        "threads": torch.get_num_threads(),
        "reference": {"seconds": before, "nbytes": bytes_of(reference)},
        "model": {"seconds": after, "nbytes": bytes_of(model)},
        "speedup": before / after,
        "output": output,
        "output_varies": distance.can_tell,
        **distance.to_dict(),
    }
    return Report(facts, describe(facts))


def _check_apart(reference: nn.Module, model: nn.Module) -> None:
    """Refuse two models that are mostly one, since a change in place has then reached both."""
    one, other = _weights_of(reference), _weights_of(model)
    shared = sum(one[memory] for memory in one.keys() & other.keys())
    if reference is model or 2 * shared > min(sum(one.values()), sum(other.values())):
        raise InvalidValueError(
            "the reference and the model share their weights, so no loss could show. `prune` and "
            "`convert` work in place: give them copy.deepcopy(model), or load the reference again"
        )


def _weights_of(model: nn.Module) -> dict[Any, int]:
    """The size of each layer's weight, by where its values are held."""
    layers = filter(kinds.is_layer, model.modules())
    weights = [stock.held_weight(layer) for layer in layers] or list(model.parameters())
    real = [each for each in weights if not (nn.parameter.is_lazy(each) or each.is_meta)]
    return {_memory_of(each): each.numel() for each in real}


def _memory_of(weight: torch.Tensor) -> Any:
    if isinstance(weight, SparseWeight):
        return weight.backing
    return (weight.device, weight.data_ptr()) if is_plain(weight) else id(weight)


@contextlib.contextmanager
def evaluating(models: Sequence[nn.Module], first: Call) -> Iterator[None]:
    """Put the models in eval mode for a while. Those that are compiled stay so.

    Each is called once beforehand, to learn of any weights that it writes to.
    """
    with contextlib.ExitStack() as stack:
        for model in models:
            journal = stack.enter_context(sandbox(model, is_eager=False))
            with sandbox(model.eval()), journal:
                first.on(model)
        yield


def distances(
    reference: nn.Module, models: Sequence[nn.Module], calls: Sequence[Call]
) -> tuple[str, list[Distance]]:
    """The name of the output that is compared, and each model's distance from the reference."""
    found, name = [Distance() for _ in models], ""
    for call in calls:
        name, expected = _named_outputs(reference, call)
        for model, distance in zip(models, found, strict=True):
            for pair in zip(_outputs(call.on(model))[1], expected, strict=True):
                distance.add(pair[0], pair[1], call.output_masks, name)
    return name, found


def _outputs(result: Any) -> tuple[str, list[torch.Tensor]]:
    """The main output. Where an answer starts counts together with where it ends."""
    name, output = main_output(result)
    return name, [output, result["end_logits"]] if name == "start_logits" else [output]


def _named_outputs(model: nn.Module, call: Call) -> tuple[str, list[torch.Tensor]]:
    """An output with no name is taken for logits if it is the very result of a linear layer."""
    last: list[Any] = [None]
    with contextlib.ExitStack() as stack:
        for layer in filter(kinds.is_layer, model.modules()):
            if not kinds.kind_of(layer).is_convolution:
                hook = layer.register_forward_hook(lambda _, __, y: last.__setitem__(0, y))
                stack.enter_context(hook)
        name, outputs = _outputs(call.on(model))
    return LOGITS if name == "output" and outputs[0] is last[0] else name, outputs


def seconds_for_a_batch(models: Sequence[nn.Module], calls: Sequence[Call]) -> list[float]:
    """Each model's mean time on a few of the batches. They take turns."""
    timed = calls[:: max(len(calls) // MOST_TIMED, 1)][:MOST_TIMED]

    def set_up(model: nn.Module) -> Callable[[], None]:
        batches = [call.arguments_for(model) for call in timed]

        def run() -> None:
            for args, kwargs in batches:
                model(*args, **kwargs)

        return run

    timer = Timer().on(*(each.device for model in models for each in model.parameters()))
    totals = timer.race_models([functools.partial(set_up, model) for model in models])
    return [total / len(timed) for total in totals]


def bytes_of(model: nn.Module) -> int:
    """What its parameters and buffers hold now."""
    tensors = map(shards.local, [*model.parameters(), *model.buffers()])
    return sum(
        each.backing.nbytes if isinstance(each, SparseWeight) else _plain_bytes(each)
        for each in tensors
    )


def _plain_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout is torch.strided:
        return tensor.nbytes
    entries = tensor.to_sparse().coalesce()
    return entries.values().nbytes + entries.indices().nbytes


def _verdict(facts: Mapping[str, Any]) -> str:
    if facts["relative_error"] is None:
        return "Its output is not finite."
    if not facts.get("output_varies", True):
        return (
            "The reference gives one and the same output throughout this data, which so cannot "
            "tell a good model from a broken one. Give it more samples, or more varied ones."
        )
    if facts.get("loss") is None:
        return f"Its output moves by {facts['relative_error']:.1%}."
    return f"Its loss is {facts['loss']:.3g}, where 0 is none, and at 1 nothing of use is left."


def describe(facts: Mapping[str, Any]) -> str:
    """The facts in words. Those of a report that 0.2.0 pickled have no loss, variance or ranks."""
    before, after = facts["reference"], facts["model"]
    share = after["nbytes"] / max(before["nbytes"], 1)
    head = (
        f"The model runs at {text.ratio(facts['speedup'])} the speed of the reference, in "
        f"{share:.2f} of its memory. {_verdict(facts)}"
    )
    costs = {
        "": ["reference", "model"],
        "time for a batch": text.column([before, after], "seconds", text.duration),
        "weights and buffers": text.column([before, after], "nbytes", text.size),
    }
    moved = (
        f"How far the output ({facts['output']}) moved, over {text.plural(facts['rows'], 'row')}:"
    )
    figures = {"relative error": ("relative_error", ".3g"), "cosine": ("cosine", ".4f")}
    if facts["top1_agreement"] is not None:
        figures["KL divergence"] = "kl_divergence", ".3g"
        figures["top-1 agreement"] = "top1_agreement", ".1%"
    if facts.get("variance_lost") is not None:
        figures["variance lost"] = "variance_lost", ".3g"
    if facts.get("rank_correlation") is not None:
        figures["rank correlation"] = "rank_correlation", ".4f"
    values = [
        "not finite" if facts[key] is None else format(facts[key], style)
        for key, style in figures.values()
    ]
    measures = f"{text.paragraph(moved)}\n{text.table({'measure': list(figures), 'value': values})}"
    notes = f"Both were timed just now, in turns.\n{text.NO_LABELS}"
    return text.blocks([text.paragraph(head), text.table(costs), measures, notes])
