"""Whole models, frozen and compiled, beside llama.cpp, OpenVINO and ONNX Runtime.

    python experiments/frozen_models.py decoder [--model ID]    a SmolLM, writing and reading
    python experiments/frozen_models.py embedder resnet         MiniLM-L6; ResNet-50
    python experiments/frozen_models.py others                  T5, Whisper and ViT

Variants take turns. A ratio is the median of those within each round. The decoder is pruned by
Wanda on half of Python's help topics and judged on the rest; ResNet is pruned by magnitude. Loss is
the KL divergence from stock float32, or for MiniLM one less the cosine of each token's state.
"first s" is the time of a variant's first calls, in which it compiles. Set TORCHINDUCTOR_CACHE_DIR
to an empty folder for the time without a cache. `int8_peers.py` says what the peers need.
"""

import argparse
import copy
import functools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

os.environ["THP_MEM_ALLOC_ENABLE"] = "0"  # as users run

import common
import int8_models
import int8_peers
import llm_latency
import numpy as np
import texts
import torch
import torch.nn.functional as F
import transformers
from whole_models import by_magnitude, photographs

import sparsekit as sk
from sparsekit.report.compare.comparison import bytes_of

SHORT, LONG, WRITTEN = 128, 2048, 32  # tokens
COMPILED = "compiled int8"


def ours(model, label="int8", **options):
    return {
        f"converted {label}": sk.convert(copy.deepcopy(model), **options),
        f"frozen {label}": sk.freeze(copy.deepcopy(model), **options),
        f"compiled {label}": sk.freeze(copy.deepcopy(model), compile=True, **options),
    }


def seconds(call, *args, **kwargs):
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def in_turns(work, timers, rounds, baseline):
    """Columns for each variant: its milliseconds, and its speed over the baseline's.

    A timer returns the seconds of each kind of `work`.
    """
    samples = np.array([[timer() for timer in timers.values()] for _ in range(rounds)])
    samples = samples.reshape(rounds, len(timers), len(work))
    ratios = np.median(samples[:, [list(timers).index(baseline)]] / samples, axis=0)
    return {
        name: {f"{kind} ms": float(1e3 * t) for kind, t in zip(work, times, strict=True)}
        | {f"{kind} ratio": float(ratio) for kind, ratio in zip(work, own, strict=True)}
        for name, times, own in zip(timers, np.median(samples, axis=0), ratios, strict=True)
    }


def races(made, cases, baseline, rounds):
    """Each variant's columns for these tuples of arguments. Small ones are called many times."""
    rows = {
        name: {"variant": name, "first s": sum(seconds(call, *args) for args in cases.values())}
        for name, call in made.items()
    }

    def timer(call, args, count):
        return min(seconds(call, *args) for _ in range(count))

    for work, args in cases.items():
        count = int(np.clip(0.2 / seconds(made[baseline], *args), 1, 10))
        timers = {name: functools.partial(timer, call, args, count) for name, call in made.items()}
        for name, columns in in_turns([work], timers, rounds, baseline).items():
            rows[name] |= columns
    return rows


def written(model, prompt):
    """Seconds for the prompt, for each later token of `generate`, and for its forward pass."""
    kind, marks, watch = type(model), [], llm_latency.Stopwatch()

    def marking(name, is_after):
        method = getattr(kind, name)

        @functools.wraps(method)
        def marked(*args, **kwargs):
            before = time.perf_counter()
            result = method(*args, **kwargs)
            marks.append(time.perf_counter() if is_after else before)
            return result

        return mock.patch.object(kind, name, marked)

    settings = {"max_new_tokens": WRITTEN + 1, "eos_token_id": None, "do_sample": False}
    with (
        marking("prepare_inputs_for_generation", is_after=True),
        marking("_update_model_kwargs_for_generation", is_after=False),
    ):
        model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=watch, **settings)
    assert len(marks) == 2 * (WRITTEN + 1)
    passes = np.diff(marks)[2::2]
    return watch.times[1] - watch.start, np.diff(watch.times[1:]).mean(), passes.mean()


def by_llama_cpp(peer, length):
    token = peer.seconds_for_a_token(length, WRITTEN)  # it samples nothing
    return peer.seconds_for_a_prompt(length), token, token


def decoder(arguments, folder):
    model, tokenizer, samples, passages = int8_models.load(
        arguments.model, transformers.AutoModelForCausalLM
    )
    half = sk.prune(copy.deepcopy(model), 0.5, [samples], method="wanda")
    made = ours(model, quantize="int8")
    made[f"{COMPILED}, 50% zeros"] = sk.freeze(half, compile=True, quantize="int8")
    if arguments.model == texts.DECODER:
        made["converted int8, torch.compile"] = sk.convert(copy.deepcopy(model), quantize="int8")
        made["converted int8, torch.compile"].compile(dynamic=True)
        made[f"{COMPILED}, from the cache"] = sk.freeze(
            copy.deepcopy(model), compile=True, quantize="int8"
        )
    formats = ("Q8_0", "Q4_0") if int8_peers.has_llama_cpp() else ()
    peers = {f"llama.cpp {f}": int8_peers.LlamaCpp(model, tokenizer, folder, f) for f in formats}
    text, rows = passages.view(1, -1), {}
    for name, each in made.items():
        with torch.compiler.set_stance("force_eager"):  # which saves compiling a third graph
            loss = int8_models.divergence(each, model, passages)
        first = seconds(written, each, text[:, :SHORT])
        rows[name] = {"variant": name, "first s": first, "MB": bytes_of(each) / 1e6, "loss": loss}
    for name, peer in peers.items():
        loss = peer.divergence("".join(tokenizer.batch_decode(passages)), texts.PASSAGE, 7)
        rows[name] = {"variant": name, "first s": None, "MB": peer.nbytes / 1e6, "loss": loss}
    baseline = next(iter(peers), COMPILED)
    for length, rounds in [(SHORT, arguments.rounds), (LONG, max(arguments.rounds // 4, 1))]:
        timers = {n: functools.partial(written, m, text[:, :length]) for n, m in made.items()}
        timers |= {n: functools.partial(by_llama_cpp, peer, length) for n, peer in peers.items()}
        if length == LONG:
            timers = {name: timers[name] for name in (baseline, COMPILED)}
        work = [f"{kind} {length}" for kind in ("prompt", "generate", "forward")]
        found = in_turns(work, timers, rounds, baseline)
        for name, row in rows.items():
            row |= found.get(name) or dict.fromkeys(found[baseline])
    return rows.values()


def embedder(arguments, folder):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = int8_peers.States(transformers.AutoModel.from_pretrained(name)).eval()
    words = texts.TEXT.split()

    def batch(start, counts):
        chosen = [" ".join(words[start + 100 * i :][:count]) for i, count in enumerate(counts)]
        tokens = tokenizer(
            chosen, padding=True, truncation=True, max_length=144, return_tensors="pt"
        )
        return tokens.input_ids, tokens.attention_mask

    cases = {"batch": batch(0, torch.randint(10, 100, (32,)).tolist()), "query": batch(5000, [8])}
    made = {"stock": model}
    if int8_peers.has_openvino():
        data = [batch(9000 + 900 * i, [20, 50, 80, 100]) for i in range(8)]
        made["OpenVINO int8"], made["OpenVINO float32"] = int8_peers.openvino(
            model, data, folder, True
        )
    if int8_peers.has_onnx_runtime():
        made["ONNX Runtime int8"] = int8_peers.onnx_runtime(model, cases["batch"], folder, True)[0]
    made |= ours(model, quantize="int8")
    rows, (ids, mask) = races(made, cases, COMPILED, arguments.rounds), cases["batch"]
    for name, each in made.items():
        cosines = F.cosine_similarity(each(ids, mask), model(ids, mask), -1)[mask.bool()]
        yield rows[name] | {"loss": 1 - float(cosines.double().mean())}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).logits


def divergence(found, expected):
    found, expected = (each.flatten(0, -2).log_softmax(-1) for each in (found, expected))
    return float(F.kl_div(found, expected, reduction="batchmean", log_target=True))


def resnet(arguments, folder):
    kind, images = transformers.AutoModelForImageClassification, photographs(8)
    model = Logits(kind.from_pretrained("microsoft/resnet-50")).eval()
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    made = {"stock, channels last": last}
    if int8_peers.has_openvino():  # whose graphs are for one batch size
        one, eight = (
            int8_peers.openvino(model, [(x,) for x in photographs(16).split(size)], folder, False)[
                0
            ]
            for size in (1, 8)
        )
        made["OpenVINO int8"] = lambda x: (one if len(x) == 1 else eight)(x)
    made |= ours(model, quantize="int8") | ours(by_magnitude(model, 0.9), "90% zeros")
    cases = {"one": (images[:1],), "eight": (images,)}
    rows = races(made, cases, "stock, channels last", arguments.rounds)
    for name, each in made.items():
        yield rows[name] | {"loss": divergence(each(images), model(images))}


def others(arguments, _):
    tokens = texts.halves("google-t5/t5-small")[1][0][:, :64]
    sound = torch.randn(1, 80, 3000) / 2
    writing = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    for name, kind, x in [
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, tokens),
        ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq, sound),
        (
            "google/vit-base-patch16-224",
            transformers.AutoModelForImageClassification,
            photographs(1),
        ),
    ]:
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        made, writes = {"stock": model} | ours(model, quantize="int8"), model.can_generate()
        calls = {
            k: functools.partial(m.generate, **writing) if writes else m for k, m in made.items()
        }
        rows = races(calls, {"call": (x,)}, "stock", arguments.rounds)
        more = {"decoder_input_ids": calls["stock"](x)} if writes else {}
        for variant, each in made.items():
            with torch.compiler.set_stance("force_eager" if writes else "default"):
                loss = divergence(each(x, **more).logits, model(x, **more).logits)
            yield {"model": name} | rows[variant] | {"loss": loss}


def main() -> None:
    parts = {part.__name__: part for part in (decoder, embedder, resnet, others)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default=texts.DECODER, help="the decoder")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    for name in arguments.parts:
        label = arguments.model.split("/")[-1].lower() if name == "decoder" else name
        with tempfile.TemporaryDirectory() as folder:
            common.publish(f"frozen_{label}", list(parts[name](arguments, Path(folder))))


if __name__ == "__main__":
    main()
