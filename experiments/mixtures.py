"""Mixtures of experts in int8, beside each of transformers' own implementations.

    python experiments/mixtures.py [--model FOLDER_OR_HUB_ID]

By default they are a few blocks of three shapes, with random weights, so their loss says little of
a trained model's. Loss is the KL divergence from the float32 model, on Python's help topics if the
model has a tokenizer, and else on random tokens.
"""

import argparse
import copy
import os

os.environ["THP_MEM_ALLOC_ENABLE"] = "0"  # as users run: a model's own tensors get no huge pages

import common
import llm_latency
import texts
import torch
import transformers

import sparsekit as sk
from sparsekit.nn.example.batches import calls_of
from sparsekit.report.compare import comparison

PROMPT, WRITTEN, ROUNDS = 128, 16, 7
IMPLEMENTATIONS = "auto", "eager", "grouped_mm"
SHAPES = {  # the class, the width, an expert's width, how many there are, and how many a token uses
    "32 of 3.1M, 4 used": ("Mixtral", 1024, 1024, 32, 4),
    "64 of 6.3M, 8 used": ("Olmoe", 2048, 1024, 64, 8),
    "128 of 4.7M, 8 used": ("Qwen3Moe", 2048, 768, 128, 8),
}
WEIGHTS = 1.2e9  # of all the experts, about


def random_model(kind, width, inner, experts, used):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=16_000,
        hidden_size=width,
        intermediate_size=inner,
        moe_intermediate_size=inner,
        num_hidden_layers=round(WEIGHTS / (3 * width * inner * experts)),
        num_attention_heads=width // 128,
        num_key_value_heads=width // 128,
        num_local_experts=experts,
        num_experts_per_tok=used,
        eos_token_id=2,
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def sharing_weights(model):
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def bytes_of_experts(model):
    named = model.named_modules()
    return sum(comparison.bytes_of(each) for name, each in named if name.endswith(".experts"))


def table(case, stock, judging):
    models = {}
    for name in IMPLEMENTATIONS:
        models[name] = sharing_weights(stock)
        models[name].set_experts_implementation(name)
    models["int8"] = sk.convert(sharing_weights(stock), quantize="int8")
    sk.warm_up(models["int8"])
    prompts, tokens = llm_latency.race(models, judging[0][:, :PROMPT], WRITTEN, ROUNDS)
    distance = comparison.distances(stock, [models["int8"]], calls_of(stock, judging))[1][0]
    facts = {"model": case}
    for work, seconds in [("decoding", tokens), ("prompt", prompts)]:
        facts[f"{work}, stock ms"] = seconds["auto"] * 1e3
        facts[f"{work}, over stock"] = seconds["auto"] / seconds["int8"]
        facts[f"{work}, over the best"] = min(map(seconds.get, IMPLEMENTATIONS)) / seconds["int8"]
    facts["experts' bytes"] = bytes_of_experts(models["int8"]) / bytes_of_experts(stock)
    return facts | {"loss": distance.to_dict()["kl_divergence"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model")
    if name := parser.parse_args().model:
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return common.publish("mixture_trained", [table(name, stock, texts.halves(name)[1])])
    judging = [torch.randint(3, 16_000, (1, PROMPT))]
    rows = [table(case, random_model(*shape), judging) for case, shape in SHAPES.items()]
    common.publish("mixtures", rows)


if __name__ == "__main__":
    main()
