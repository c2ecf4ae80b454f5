"""Whole models in floats: measured speed, what `explain` said, and what pruning cost.

    python experiments/whole_models.py resnet encoder decoder predictions

Text models are pruned by ADMM on one half of Python's help topics, and judged on the other. The
rest are pruned by magnitude, and ResNet is judged on crops of matplotlib's one sample photograph.
Loss is the KL divergence from the unpruned model, or for the encoder one less the cosine of its
states. The three timed models are converted with no example, though `explain` is given one.
"""

import argparse
import copy
import functools
import os
import time
import warnings

os.environ["THP_MEM_ALLOC_ENABLE"] = "0"  # as users run: a model's own tensors get no huge pages

import common
import llm_latency
import models
import numpy as np
import texts
import torch
import transformers
from matplotlib import cbook, image

import sparsekit as sk
from sparsekit.nn.example.batches import arguments_of, calls_of
from sparsekit.report.compare import comparison

STOCK, INT8 = "stock", "dense int8"
ROUNDS = 9

warnings.filterwarnings("ignore", category=sk.SparsekitWarning)
warnings.filterwarnings("ignore", category=FutureWarning)


def converted(model, **options):
    sk.warm_up(twin := sk.convert(copy.deepcopy(model), **options))
    return twin


def seconds_of(model, batch):
    """The second of two calls, as in a loop that serves one model."""
    args, kwargs = arguments_of("the batch", batch)
    model(*args, **kwargs)
    start = time.perf_counter()
    model(*args, **kwargs)
    return time.perf_counter() - start


def in_turns(timers, rounds):
    """Each one's speed-up over the first, as the median ratio within a round, and its seconds."""
    samples = np.array([[timer() for timer in timers.values()] for _ in range(rounds + 1)])[1:]
    gains, seconds = np.median(samples[:, :1] / samples, axis=0), np.median(samples, axis=0)
    return dict(zip(timers, zip(gains.tolist(), seconds.tolist(), strict=True), strict=True))


def table(case, dense, pruned, rival, judging, example, timer=seconds_of, rounds=ROUNDS):
    """One row for each variant. `rival` is a name, a model, and its form of the example."""
    made = {STOCK: dense, rival[0]: rival[1], INT8: converted(dense, quantize="int8")}
    made |= {f"converted, {share:.0%} zeros": converted(each) for share, each in pruned.items()}
    sources = dict(zip(list(made)[3:], pruned.values(), strict=True))
    timers = {
        name: functools.partial(timer, model, rival[2] if name == rival[0] else example)
        for name, model in made.items()
    }
    measured = in_turns(timers, rounds)
    calls = calls_of(dense, judging)
    with comparison.evaluating([dense], calls[0]):
        distances = comparison.distances(dense, list(made.values()), calls)[1]
    for (name, model), distance in zip(made.items(), distances, strict=True):
        figures, (gain, seconds) = distance.to_dict(), measured[name]
        told = name in sources and sk.explain(sources[name], example=example).to_dict()
        yield {
            "case": case,
            "variant": name,
            "ms": seconds * 1e3,
            "over stock": gain,
            "over rival": gain / measured[rival[0]][0],
            "explain said": told["whole_model"]["speedup"] if told else None,
            "loss": figures["kl_divergence"] if distance.has_logits else 1 - figures["cosine"],
            "top-1 agreement": figures["top1_agreement"],
            "MB": None if name == models.ONEDNN else comparison.bytes_of(model) / 1e6,
        }


def photographs(count):
    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = (photograph.permute(2, 0, 1) / 255 - 0.45) / 0.225
    corners = torch.randint(128, (count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = torch.stack([pixels[:, top : top + 384, left : left + 384] for top, left in corners])
    return torch.nn.functional.interpolate(crops, 224, mode="bilinear", antialias=True).contiguous()


def by_magnitude(model, share):
    return sk.prune(copy.deepcopy(model), share, method="magnitude")


def resnet():
    dense = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pruned, images = {share: by_magnitude(dense, share) for share in (0, 0.7, 0.9)}, photographs(8)
    last = copy.deepcopy(dense).to(memory_format=torch.channels_last)
    for batch in (1, 8):
        x = images[:batch]
        rival = "channels-last", last, x.contiguous(memory_format=torch.channels_last)
        yield from table(f"batch {batch}", dense, pruned, rival, [images], x, rounds=15)


def with_onednn(dense, example):
    return models.ONEDNN, models.make(models.ONEDNN, copy.deepcopy(dense), 1), example


def encoder():
    dense = transformers.AutoModel.from_pretrained(texts.ENCODER)
    data, judging = texts.halves(texts.ENCODER)
    pruned = {share: sk.prune(copy.deepcopy(dense), share, data) for share in (0, 0.5, 0.9)}
    x = judging[0][:, :128]
    yield from table("128 tokens", dense, pruned, with_onednn(dense, x), judging, x, rounds=25)


def decoder():
    whole = transformers.AutoModelForCausalLM.from_pretrained(texts.DECODER, dtype=torch.float32)
    data, judging = texts.halves(texts.DECODER)
    half = sk.prune(copy.deepcopy(whole), 0.5, data)
    prompt = judging[0][:, :32]

    def seconds_for_a_token(model, _):
        return llm_latency.generate(model, prompt, 12)[1]

    for dtype in (torch.float32, torch.bfloat16):
        dense, pruned = (copy.deepcopy(each).to(dtype) for each in (whole, half))
        step = {"input_ids": prompt[:, :1], "past_key_values": dense(prompt).past_key_values}
        shares, rival = {0: dense, 0.5: pruned}, with_onednn(dense, step)
        case = f"decoding, {str(dtype).removeprefix('torch.')}"
        yield from table(case, dense, shares, rival, judging[::2], step, seconds_for_a_token, 7)


def predictions():
    """How near `explain` comes to a stopwatch that follows it at once. No quality is judged."""
    sound = {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.ones(1, 4).long(),
    }
    auto, causal = transformers.AutoModel, transformers.AutoModelForCausalLM
    for name, kind, rows, example in [
        ("microsoft/resnet-50", auto, "1 image", photographs(1)),
        ("microsoft/resnet-50", auto, "8 images", photographs(8)),
        (texts.ENCODER, auto, "128 tokens", torch.arange(128)[None]),
        (texts.DECODER, causal, "1 token", torch.ones(1, 1).long()),
        ("google/vit-base-patch16-224", auto, "1 image", photographs(1)),
        ("openai/whisper-tiny", auto, "30 seconds", sound),
    ]:
        dense = kind.from_pretrained(name, dtype=torch.float32)
        for share in (0.5, 0.9):
            pruned = by_magnitude(dense, share)
            pair = {STOCK: pruned, "converted": converted(pruned, example=example)}
            timers = {k: functools.partial(seconds_of, each, example) for k, each in pair.items()}
            told = sk.explain(pruned, example=example).to_dict()["whole_model"]["speedup"]
            ratio = told / in_turns(timers, ROUNDS)["converted"][0]
            yield {"model": name, "input": rows, "zeros": share, "explain over stopwatch": ratio}


def main() -> None:
    parts = {part.__name__: part for part in (resnet, encoder, decoder, predictions)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        common.publish(f"whole_{name}", list(parts[name]()))


if __name__ == "__main__":
    main()
