"""`generate` on a GPU with a static cache: a Llama of 7 billion random weights, stock and frozen.

    python experiments/gpu_generate.py [--compile]

Each variant has a process of its own, so that they compile side by side, and then they take turns.
Together they need about 70 GB. Random weights tell speed, and nothing about quality.
"""

import multiprocessing
import statistics
import sys
import time
import warnings

import common
import torch
import transformers

import sparsekit as sk
from sparsekit.weights import synthetic

VARIANTS = [(0.0, None), (0.5, None), ("2:4", None), ("2:4", "int8"), (0.0, "int8")]
PROMPT, TOKENS, ROUNDS = 32, 256, 3
COMPILES = "--compile" in sys.argv


def build(zeros, quantize):
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            values = synthetic.pruned_on(model.device, layer.weight.shape, zeros)
            layer.weight.copy_(values / 10)
    model = sk.freeze(model, quantize=quantize, compile=COMPILES) if zeros or quantize else model
    torch.cuda.empty_cache()
    return model, {"GB": torch.cuda.memory_allocated() / 1e9}


def serve(variant, pipe, building):
    """Answer each message: the first by building the model, and the rest by generating."""
    warnings.simplefilter("ignore")
    torch.cuda.init()
    pipe.recv()
    with building:
        model, facts = build(*variant)
    pipe.send(facts)
    prompt = torch.randint(1000, (1, PROMPT), device="cuda")
    while tokens := pipe.recv():
        start = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        cache = {} if "generate" in vars(model) else {"cache_implementation": "static"}
        model.generate(prompt, do_sample=False, **cache, **lengths).cpu()
        pipe.send(time.perf_counter() - start)


def ask(pipe, message):
    pipe.send(message)
    return pipe.recv()


def main():
    context, pipes = multiprocessing.get_context("spawn"), []
    building = context.Semaphore(3)  # at a time, since each is dense at first
    for variant in VARIANTS:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(variant, theirs, building), daemon=True).start()
        theirs.close()  # so that a process's death is noticed
        pipes.append(ours)
    for quantize in (None, "int8"):  # the card is probed now, while it is idle
        sk.prepare(
            synthetic.pruned_on(torch.device("cuda"), (4096, 4096), 0.5).bfloat16(),
            quantize=quantize,
        )
    torch.cuda.empty_cache()
    for pipe in pipes:
        pipe.send("build"), pipe.send(TOKENS)
    facts = [pipe.recv() | {"first_call_s": pipe.recv()} for pipe in pipes]
    rounds = [[ask(pipe, TOKENS) for pipe in pipes] for _ in range(ROUNDS)]
    prompts = [[ask(pipe, 1) for pipe in pipes] for _ in range(ROUNDS)]
    for pipe in pipes:
        pipe.send(None)
    results = []
    for i, (zeros, quantize) in enumerate(VARIANTS):
        whole, prompt = (statistics.median(each[i] for each in own) for own in (rounds, prompts))
        speedup = statistics.median(each[0] / each[i] for each in rounds)
        times = {"tokens_per_s": TOKENS / whole, "speedup": speedup, "prompt_ms": prompt * 1e3}
        case = {"zeros": zeros, "format": quantize or "bfloat16"}
        results.append(case | times | facts[i])
    common.publish_for_a_gpu("gpu_generate" + "_compiled" * COMPILES, results)


if __name__ == "__main__":
    main()
