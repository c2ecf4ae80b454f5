"""The gains that `explain` states for ten models, beside a stopwatch.

    python experiments/promises.py without_examples with_examples

Calibrate first. Without an example, `explain` speaks of the layers alone. The stopwatch then times
the very calls that one pass makes of them, in order, as the calibrated machine converts them. With
an example, it times the whole model. Zeros are by magnitude, and no quality is judged.
"""

import argparse
import functools
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

os.environ["THP_MEM_ALLOC_ENABLE"] = "0"  # as users run

import common
import texts
import torch
import transformers
from whole_models import by_magnitude, converted, in_turns, seconds_of

import sparsekit as sk
from sparsekit.host import disk
from sparsekit.nn.example.batches import arguments_of
from sparsekit.nn.layers import kinds

VARIANTS = {"int8": (0, {"quantize": "int8"}), "50% zeros": (0.5, {}), "90% zeros": (0.9, {})}


def tokens(count):
    return {"input_ids": torch.arange(100, 100 + count)[None]}


def image(count=1):
    return {"pixel_values": torch.randn(count, 3, 224, 224)}


def models():
    """Each one's name, class and dtype, and an input for each row count; None if that varies."""
    auto, causal, single = transformers.AutoModel, transformers.AutoModelForCausalLM, torch.float32
    decoding, reading = {1: tokens(1), 128: tokens(128)}, {16: tokens(16), 128: tokens(128)}
    both = {16: tokens(16) | {"decoder_input_ids": tokens(16)["input_ids"]}}
    return [
        (texts.DECODER, causal, single, decoding),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", causal, torch.bfloat16, decoding),
        ("distilbert/distilgpt2", causal, single, decoding),
        ("sentence-transformers/all-MiniLM-L6-v2", auto, single, reading),
        (texts.ENCODER, auto, single, reading),
        ("google-bert/bert-base-uncased", auto, single, reading),
        ("google-t5/t5-small", auto, single, both),
        ("google/vit-base-patch16-224", auto, single, {197: image()}),
        ("facebook/dinov2-small", auto, single, {257: image()}),
        ("microsoft/resnet-50", auto, single, {None: image()}),
    ]


def layers_alone(model, batch):
    """A function that repeats the calls that a pass makes of its layers."""
    calls, (args, kwargs) = [], arguments_of("the batch", batch)
    hooks = [
        layer.register_forward_pre_hook(lambda own, inputs: calls.append((own, inputs[0].clone())))
        for layer in model.modules()
        if kinds.is_layer(layer)
    ]
    model(*args, **kwargs)
    for hook in hooks:
        hook.remove()

    def repeat():
        for layer, x in calls:
            layer(x)

    return repeat


def caches(folder):
    """The cache in force, one that has only been probed, and one with a quick calibration."""
    made = {"calibrated": disk.cache_folder(), "probed": folder / "a", "quick": folder / "b"}
    for name in ("probed", "quick"):
        shutil.copytree(made["calibrated"] / "kernels", made[name] / "kernels")
    with using(made["quick"]):
        sk.calibrate(effort="quick")
    return made


def using(cache):
    return mock.patch.dict(os.environ, SPARSEKIT_CACHE_DIR=str(cache))


def variants():
    for name, kind, dtype, inputs in models():
        dense = kind.from_pretrained(name, dtype=dtype)
        for variant, (zeros, options) in VARIANTS.items():
            case = {"model": name.split("/")[1], "variant": variant}
            yield case, by_magnitude(dense, zeros) if zeros else dense, inputs, options


def stopwatch(pair, batch):
    timers = {i: functools.partial(seconds_of, each, batch) for i, each in enumerate(pair)}
    return in_turns(timers, 5)[1][0]


def without_examples(folder):
    prices = caches(folder)
    for case, stock, inputs, options in variants():
        ours, said = converted(stock, **options), {}
        counts = sorted({1, 16, 128, 1024, *filter(None, inputs)})
        for name, cache in prices.items():
            with using(cache):
                given = {"rows": counts} if len(counts) > 4 else {}
                said[name] = sk.explain(stock, **options, **given).to_dict()["totals"]
        for rows, batch in inputs.items():
            gain = stopwatch([layers_alone(each, batch) for each in (stock, ours)], ())
            for name, totals in said.items():
                total = next(each for each in totals if each["rows"] == (rows or 1))
                low, high = total["least_speedup"], total["most_speedup"]
                told = {"prices": name, "said": total["speedup"], "from": low, "to": high}
                yield (
                    case | {"rows": rows} | told | {"stopwatch": gain, "holds": low <= gain <= high}
                )


def with_examples(_):
    for case, stock, inputs, options in variants():
        rows, batch = list(inputs.items())[-1]
        said = sk.explain(stock, example=batch, **options).to_dict()["whole_model"]["speedup"]
        gain = stopwatch([stock, converted(stock, example=batch, **options)], batch)
        told = {"rows": rows, "said": said, "stopwatch": gain}
        yield case | told | {"holds": abs(said / gain - 1) <= 0.2}


def main() -> None:
    parts = {part.__name__: part for part in (without_examples, with_examples)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    warnings.simplefilter("ignore")
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            common.publish(f"promises_{name}", list(parts[name](Path(folder))))


if __name__ == "__main__":
    main()
