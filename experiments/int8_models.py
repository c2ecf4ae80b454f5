"""Whole models in int8, pruned or not, beside stock float32 and other people's int8.

    python experiments/int8_models.py encoder    DistilBERT at 128 tokens
    python experiments/int8_models.py quality    what rounding alone costs three language models

Pruning is by Wanda, on the first half of Python's help topics, and loss is measured on the second.
It is the mean KL divergence from the unpruned float32 model, or for the encoder one less the mean
cosine of its final states. "Of rounding" is the loss against the equally pruned float32 model.
`int8_peers.py` says what ONNX Runtime needs; it is left out if that is missing.
"""

import argparse
import copy
import functools
import io
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import common
import int8_peers
import texts
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import sparsekit as sk
from sparsekit.host.timing import Timer
from sparsekit.weights.formats import int8

ENCODER, DECODER = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGE_MODELS = [DECODER, "distilbert/distilgpt2", "openai-community/gpt2"]
STOCK = "stock float32", 0.0
TOKENS, PASSAGES = 128, 8


def load(name, kind):
    """The model, its tokenizer, tokens to prune it with, and passages to judge it on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    first, second = tokenizer(texts.TEXT, return_tensors="pt").input_ids[0].chunk(2)
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    passages = texts.passages(first, 16), texts.passages(second, PASSAGES)
    return model, tokenizer, *passages


def ours(model):
    model = sk.convert(copy.deepcopy(model), quantize="int8")
    sk.warm_up(model)
    return model


def torch_dynamic(model):
    """With a scale for each weight row, which is kinder to it than its default of one in all."""
    with warnings.catch_warnings(action="ignore"):
        settings = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return torch.ao.quantization.quantize_dynamic(model, settings)


def weight_bytes(model):
    layers = [each for each in model.modules() if isinstance(each, sk.SparseLinear)]
    if layers:
        packed = {id(layer.weight): layer.nbytes for layer in layers}
        return sum(packed.get(id(each), each.nbytes) for each in model.parameters())
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


def variants(model, prune, sparsities):
    """Each variant by its name and sparsity, and the float32 model of each sparsity."""
    floats = {0.0: model}
    for sparsity in sparsities:
        floats[sparsity] = copy.deepcopy(model)
        prune(floats[sparsity], sparsity)
    made = {STOCK: model, ("torch dynamic int8", 0.0): torch_dynamic(model)}
    return made | {("sparsekit int8", share): ours(each) for share, each in floats.items()}, floats


def divergence(model, reference, passages):
    total = 0.0
    for ids in passages:
        found, expected = (
            each(ids[None]).logits[0].float().log_softmax(-1) for each in (model, reference)
        )
        total += float(F.kl_div(found, expected, reduction="batchmean", log_target=True))
    return total / len(passages)


def cosine_loss(model, reference, passages):
    cosines = [F.cosine_similarity(model(ids[None]), reference(ids[None]), -1) for ids in passages]
    return 1 - float(torch.cat(cosines).double().mean())


def result(key, seconds, nbytes, loss, of_rounding):
    return {
        "variant": key[0],
        "zeros": key[1],
        "ms": seconds[key] * 1e3,
        "over stock": seconds[STOCK] / seconds[key],
        "weights MB": nbytes / 1e6,
        "loss": loss,
        "of rounding": of_rounding,
    }


def encoder(folder):
    model, _, samples, passages = load(ENCODER, transformers.AutoModel)
    passages = passages[:, :TOKENS]

    def prune(states, sparsity):
        sk.prune(states.model, sparsity, [samples], method="wanda")

    made, floats = variants(int8_peers.States(model).eval(), prune, (0.5, 0.7, 0.9))
    sizes = {key: weight_bytes(each) for key, each in made.items()}
    if int8_peers.has_onnx_runtime():
        key = "ONNX Runtime int8", 0.0
        made[key], sizes[key] = int8_peers.onnx_runtime(made[STOCK], [passages[:1]], folder)
    calls = {key: functools.partial(each, passages[:1]) for key, each in made.items()}
    seconds = {key: timing.seconds for key, timing in Timer(31, 0.15).race(calls).items()}
    for key, each in made.items():
        losses = (cosine_loss(each, floats[share], passages) for share in (0.0, key[1]))
        yield result(key, seconds, sizes[key], *losses)


def quality(_):
    """Each model's divergence with int8 as it is, and with one part of it changed."""
    for name in LANGUAGE_MODELS:
        model, _, _, passages = load(name, transformers.AutoModelForCausalLM)
        loss = functools.partial(divergence, reference=model, passages=passages)
        found = {"model": name, "int8": loss(ours(model))}
        found["x not rounded"] = loss(sk.restore(ours(model)))
        with mock.patch.object(int8, "steady_columns", lambda weight: None):
            found["plain scales"] = loss(ours(model))
        half = copy.deepcopy(model).bfloat16()
        yield found | {"bfloat16 alone": loss(half), "bfloat16 and int8": loss(ours(half))}


def main() -> None:
    parts = {part.__name__: part for part in (encoder, quality)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            common.publish(f"int8_{name}", list(parts[name](Path(folder))))


if __name__ == "__main__":
    main()
