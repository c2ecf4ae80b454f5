"""`sparsekit prune`: make some variants of a text model, measure them, and write the best."""

import copy
import math
import os
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import InvalidValueError
from ..files.archive import first_line
from ..integrations.transformers import pairs, passages, saving, sentence_files
from ..integrations.transformers.loading import dense_model
from ..integrations.transformers.passages import Passages
from ..nn.convert.run import convert
from ..nn.convert.warm_up import warm_up
from ..nn.example.batches import calls_of
from ..pruning.patterns import Sparsity, checked_sparsity
from ..pruning.run import prune
from ..report.compare import comparison
from ..report.compare.tradeoff import TIE
from ..weights.formats import INT8

ROUNDING = 1e-9  # a loss this small is only another order of summing


class Variant(NamedTuple):
    name: str
    model: Any
    sparsity: Sparsity = 0.0
    quantize: str | None = None


def run(arguments: Namespace) -> dict[str, Any]:
    sparsities = list(dict.fromkeys(map(checked_sparsity, arguments.sparsity)))
    out = arguments.out and arguments.out.expanduser()
    if out and len(sparsities) > 1 and arguments.max_loss is None:
        raise InvalidValueError("to choose among several sparsities, it needs --max-loss")
    _check_places(out, arguments)
    given = arguments.pairs and pairs.read_pairs(arguments.pairs.expanduser())
    text = "" if given else passages.read_text(arguments.text.expanduser())
    model = dense_model(arguments.model, arguments.dtype and getattr(torch, arguments.dtype))
    if model.main_input_name != "input_ids":
        raise InvalidValueError(
            f"{type(model).__name__} takes no text; call sparsekit.prune with your own batches"
        )
    tokenizer = passages.tokenizer_of(os.path.expanduser(arguments.model))
    if given or pairs.are_scored_by(model):
        queries = given or pairs.made_from(text)
        parts = pairs.passages_of(queries, tokenizer, model, arguments.tokens)
    else:
        parts = passages.passages_of(text, tokenizer, model, arguments.tokens)
    _try_out(model, parts)

    variants = _variants(model, parts, sparsities, arguments.quantize)
    measure, measured = _measured(variants, parts)
    chosen = _choice(measured, arguments.max_loss, is_alone=len(sparsities) == 1)
    if out and chosen:
        _check_places(out, arguments)  # that may have taken minutes
        saving.save_pretrained(variants[measured.index(chosen)].model, out)
        tokenizer.save_pretrained(out)
        sentence_files.copy(os.path.expanduser(arguments.model), out)
    return {
        "variants": measured,
        "loss_measure": measure,
        "max_loss": arguments.max_loss,
        "chosen": chosen and chosen["name"],
        "bettered_by": chosen and _unpruned_rival(measured, chosen),
        "path": str(out) if out and chosen else None,
        "data": "pairs" if given else "made pairs" if pairs.are_scored_by(model) else "text",
        "calibration_tokens": sum(map(passages.count_tokens, parts.calibrating)),
        "judging_tokens": sum(map(passages.count_tokens, parts.judging)),
        "passage_tokens": parts.judging[0]["input_ids"].numel(),
        "threads": torch.get_num_threads(),
    }


def _check_places(out: Path | None, arguments: Namespace) -> None:
    if arguments.plot and os.path.lexists(arguments.plot) and not arguments.force:
        raise InvalidValueError(f"{arguments.plot} exists; name another file, or add --force")
    if out is None:
        return
    saving.check_folder(out)
    if out.is_dir() and any(out.iterdir()) and not arguments.force:
        raise InvalidValueError(f"{out} is not empty; name another folder, or add --force")
    nearest = next(each for each in [out.absolute(), *out.absolute().parents] if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InvalidValueError(f"cannot write {out}; name a folder in one that can be written to")


def _try_out(model: Any, parts: Passages) -> None:
    """Before the long work: check that the model runs, and that its outputs vary on this data."""
    calls = calls_of(model, parts.judging)
    try:
        with torch.no_grad():
            (distance,) = comparison.distances(model, [model], calls)[1]
    except Exception as error:  # a model may raise anything
        raise InvalidValueError(
            f"{type(model).__name__} does not run on its tokenizer's text alone "
            f"({first_line(error)}); call sparsekit.prune on it with your own batches"
        ) from None
    if distance.to_dict()["relative_error"] is None:
        raise InvalidValueError("the dense model's outputs are not finite; try --dtype float32")
    if not distance.can_tell:
        raise InvalidValueError(
            f"the model gives one and the same output throughout this text, {passages.CANNOT_TELL}"
            "; give text like that which it will meet"
        )


def _variants(
    model: Any, parts: Passages, sparsities: list[Sparsity], quantize: str | None
) -> list[Variant]:
    def converted(own: Any, format: str | None) -> Any:
        with warnings.catch_warnings():  # the table shows what converting brought
            warnings.filterwarnings("ignore", "no layer was converted|most of the pruned")
            warm_up(convert(own, quantize=format))
        return own

    variants = [
        Variant("dense", model),
        Variant("dense, converted", converted(copy.deepcopy(model), None)),
        Variant("dense int8", converted(copy.deepcopy(model), INT8.name), quantize=INT8.name),
    ]
    for sparsity in sparsities:
        pruned = converted(prune(copy.deepcopy(model), sparsity, parts.calibrating), quantize)
        name = sparsity if isinstance(sparsity, str) else f"{sparsity * 100:g}% zeros"
        variants.append(
            Variant(f"{name}, {quantize}" if quantize else name, pruned, sparsity, quantize)
        )
    return variants


def _measured(variants: list[Variant], parts: Passages) -> tuple[str, list[dict[str, Any]]]:
    """The usual measure for such a model, and each variant's facts. The first is the reference."""
    models = [variant.model for variant in variants]
    dense, calls = models[0], calls_of(models[0], parts.judging)
    decoding: list[float | None] = [None] * len(models)
    with comparison.evaluating(models, calls[0]):
        distances = comparison.distances(dense, models, calls)[1]
        seconds = comparison.seconds_for_a_batch(models, calls[:1])
        if dense.can_generate() and not dense.config.is_encoder_decoder:
            one_token = calls_of(dense, [parts.judging[0]["input_ids"][:, :1]])
            steps = comparison.seconds_for_a_batch(models, one_token)
            decoding = [steps[0] / step for step in steps]
    measure, measured = "kl_divergence" if distances[0].has_logits else "cosine", []
    for variant, distance, own, gain in zip(variants, distances, seconds, decoding, strict=True):
        measured.append(
            {
                "name": variant.name,
                "sparsity": variant.sparsity,
                "quantize": variant.quantize,
                "seconds": own,
                "speedup": seconds[0] / own,
                "decoding_speedup": gain,
                "nbytes": comparison.bytes_of(variant.model),
                **distance.to_dict(),
            }
        )
    return measure, measured


def _speed(variant: dict[str, Any]) -> float:
    return math.sqrt(variant["speedup"] * (variant["decoding_speedup"] or variant["speedup"]))


def _within(measured: list[dict[str, Any]], loss: float) -> list[dict[str, Any]]:
    return [v for v in measured if v["loss"] is not None and v["loss"] <= max(loss, ROUNDING)]


def _choice(
    measured: list[dict[str, Any]], max_loss: float | None, is_alone: bool
) -> dict[str, Any] | None:
    if max_loss is None:
        return measured[-1] if is_alone else None
    within = _within(measured, max_loss) or [measured[0]]
    enough = max(map(_speed, within)) / TIE
    tied = [each for each in within if _speed(each) >= enough]
    return min(tied, key=lambda each: (each["loss"], -_speed(each)))


def _unpruned_rival(measured: list[dict[str, Any]], chosen: dict[str, Any]) -> str | None:
    """The name of a variant with no zeros that is faster than the chosen one, and no worse."""
    as_good = _within(measured, math.inf if chosen["loss"] is None else chosen["loss"])
    faster = _speed(chosen) * TIE
    rivals = [each for each in as_good if not each["sparsity"] and _speed(each) > faster]
    return max(rivals, key=_speed)["name"] if rivals else None
