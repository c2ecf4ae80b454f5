"""End-to-end latency of a Llama-family model: stock, with oneDNN layers, and converted.

    python experiments/llm_latency.py --prune admm --dtype float32 bfloat16
    python experiments/llm_latency.py --blocks 2 --prune magnitude --dtype bfloat16 --prompt 32
    python experiments/llm_latency.py --blocks 32 --prune magnitude --sparsity 2:4 --device cuda

The variants take turns at `generate`. All are in memory at once. Pruning reads the first half of
the text, and perplexity is measured on the second. On a GPU, the variants are stock, converted, and
converted with the 2:4 backend forced.
"""

import copy
import time
from pathlib import Path

import common
import models
import numpy as np
import texts
import torch
import transformers

import sparsekit as sk
from sparsekit.backends.registry import unavailable
from sparsekit.host.timing import summarise

FOR_PRUNING, FOR_PERPLEXITY = 16, 8  # passages


class Stopwatch:
    """A streamer. `generate` hands it the prompt, and then each token once it is on the host."""

    def __init__(self):
        self.start, self.times = time.perf_counter(), []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def generate(model, prompt, tokens):
    """Seconds to the first token, and for each later one."""
    watch = Stopwatch()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=tokens + 1,
        max_new_tokens=tokens + 1,
        do_sample=False,
        streamer=watch,
    )
    return watch.times[1] - watch.start, (watch.times[-1] - watch.times[1]) / tokens


def race(variants, prompt, tokens, rounds):
    turns = [[generate(m, prompt, tokens) for m in variants.values()] for _ in range(rounds + 1)]
    return [
        {name: timing.seconds for name, timing in zip(variants, summarise(part), strict=True)}
        for part in np.array(turns[1:]).transpose(2, 0, 1)
    ]


def load(arguments):
    """The model, and tokens of text."""
    if arguments.blocks:
        config = transformers.LlamaConfig(num_hidden_layers=arguments.blocks, vocab_size=256)
        with arguments.device:
            model = transformers.LlamaForCausalLM(config)
        return model, torch.randint(256, (2 * max(texts.PASSAGE, arguments.prompt),))
    text = arguments.text.read_text("utf-8") if arguments.text else texts.TEXT
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    # Pruned in float32 on a CPU, where 16-bit products can take ten times as long.
    dtype = torch.float32 if arguments.device.type == "cpu" else "auto"
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    return model, tokenizer(text, return_tensors="pt").input_ids[0]


def gpu_options(model, arguments):
    options = {"rows": [1, arguments.prompt], "memory_budget": arguments.memory_budget}
    ways = {models.CONVERTED: options}
    for backend in ("cutlass", "cusparselt"):
        is_2_4 = arguments.prune and arguments.sparsity == "2:4"
        if is_2_4 and not unavailable(backend, model.dtype, model.device):
            ways[f"{backend} forced"] = options | {"backend": backend, "exclude": "lm_head"}
    return ways


def measure(model, text, arguments):
    if model.device.type == "cuda":
        variants, memory = models.gpu_variants(model, gpu_options(model, arguments))
    else:
        variants = models.variants(model, arguments.memory_budget)
        memory = models.memory(model, variants, arguments.memory_budget, 1)
    prompt = text[None, : arguments.prompt]
    first, later = race(variants, prompt, arguments.tokens, arguments.rounds)
    judging = texts.passages(text, FOR_PERPLEXITY).split(1)
    expected = model(prompt).logits.double()
    for name, variant in variants.items():
        score = None if arguments.blocks else texts.perplexity(variant, judging)
        yield {
            "dtype": str(model.dtype).removeprefix("torch."),
            "variant": name,
            "first token ms": first[name] * 1e3,
            **models.gains(first, name, "prefill"),
            "tokens per second": 1 / later[name],
            **models.gains(later, name, "decode"),
            **memory[name],
            "layers converted": sum(isinstance(m, sk.SparseLinear) for m in variant.modules()),
            "logit error": float((variant(prompt).logits - expected).norm() / expected.norm()),
            "perplexity": score and f"{score:.4f}",
        }


def main() -> None:
    parser = models.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prune", choices=["magnitude", "wanda", "admm"])
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--blocks", type=int, help="this many of Llama-7B's, with random weights")
    parser.add_argument("--prompt", type=int, default=128, help="tokens to read")
    parser.add_argument("--tokens", type=int, default=24, help="tokens to write")
    arguments = parser.parse_args()
    model, text = load(arguments)
    model, halves = model.eval().to(arguments.device), text.to(arguments.device).chunk(2)
    if arguments.prune:
        data = texts.passages(halves[0], FOR_PRUNING).split(1)
        sk.prune(model, arguments.sparsity, data, method=arguments.prune)
    results = []
    for dtype in arguments.dtype:
        results += measure(copy.deepcopy(model).to(getattr(torch, dtype)), halves[1], arguments)
    common.publish(arguments.publish, results)


if __name__ == "__main__":
    main()
