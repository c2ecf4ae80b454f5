"""The gains that `explain` states for ten models, beside a stopwatch.

    python experiments/promises.py [--examples] [--only WORD]

Without an example, `explain` speaks of the layers alone. The stopwatch then times the very calls
that one pass makes of them, in order. With `--examples`, it times the whole model. Zeros are by
magnitude, and no quality is judged. The profile in force is used, so run it with and without one.
"""

import argparse
import copy
import functools
import warnings

import common
import texts
import torch
import transformers
from whole_models import by_magnitude, converted, in_turns, seconds_of

import sparsekit as sk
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


def measure(name, kind, dtype, inputs, has_examples):
    dense = kind.from_pretrained(name, dtype=dtype)
    for variant, (zeros, options) in VARIANTS.items():
        stock = by_magnitude(dense, zeros) if zeros else copy.deepcopy(dense)
        ours = None if has_examples else converted(stock, **options)
        for rows, batch in inputs.items():
            if has_examples:
                said = sk.explain(stock, example=batch, **options).to_dict()["whole_model"]
                pair, given = (stock, converted(stock, example=batch, **options)), batch
                low = high = said["speedup"]
            else:
                pair, given = [layers_alone(each, batch) for each in (stock, ours)], ()
                low, high, said = stated(stock, rows, options)
            timers = {i: functools.partial(seconds_of, each, given) for i, each in enumerate(pair)}
            gain, seconds = in_turns(timers, 5)[1]
            yield {
                "model": name.split("/")[1],
                "variant": variant,
                "rows": rows,
                "said": said["speedup"],
                "from": low,
                "to": high,
                "stopwatch": gain,
                "ms over said": seconds / said["seconds"],
                "holds": abs(said["speedup"] / gain - 1) <= 0.2 or low <= gain <= high,
            }


def stated(model, rows, options):
    """The ends of the range that the report gives for these rows, and its figures."""
    planned = {} if rows in (None, 1, 16, 128) else {"rows": [1, 16, 128, rows, 1024]}
    totals = sk.explain(model, **options, **planned).to_dict()["totals"]
    totals = [each for each in totals if rows in (None, each["rows"])]
    ends = [end for each in totals for end in each.get("speedup_range", [each["speedup"]])]
    return min(ends), max(ends), totals[-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--examples", action="store_true")
    parser.add_argument("--only", default="", help="the models with this in their names")
    parser.add_argument("--publish", metavar="NAME", help="write the results to data/NAME_CPU.csv")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    chosen = [each for each in models() if arguments.only in each[0]]
    found = [row for each in chosen for row in measure(*each, arguments.examples)]
    common.publish(arguments.publish, found)


if __name__ == "__main__":
    main()
