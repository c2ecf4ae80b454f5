"""End-to-end latency of an encoder, pruned by magnitude: stock, with oneDNN layers, and converted.

    python experiments/encoder_latency.py --sparsity 0.9 --tokens 128

The last column is the relative difference of the final hidden states from the stock model's.
"""

import copy
import functools

import common
import models
import pruning
import torch
import transformers

from sparsekit.host.timing import Timer


def measure(model, arguments):
    variants = models.variants(model, arguments.memory_budget)
    ids = torch.randint(model.config.vocab_size, (1, arguments.tokens), device=model.device)
    calls = {name: functools.partial(variant, ids) for name, variant in variants.items()}
    timings = Timer(3 * arguments.rounds, 0.2).on(model.device).race(calls)
    seconds = {name: timing.seconds for name, timing in timings.items()}
    states = {name: call().last_hidden_state.double() for name, call in calls.items()}
    memory = models.memory(model, variants, arguments.memory_budget, arguments.tokens)
    for name, state in states.items():
        yield {
            "dtype": str(model.dtype).removeprefix("torch."),
            "variant": name,
            "ms": seconds[name] * 1e3,
            **models.gains(seconds, name, "speed"),
            **memory[name],
            "difference": float((state - states[models.STOCK]).norm() / state.norm()),
        }


def main() -> None:
    parser = models.parser(__doc__, "distilbert/distilbert-base-uncased")
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    model = transformers.AutoModel.from_pretrained(arguments.model).eval().to(arguments.device)
    pruning.by_magnitude(model, arguments.sparsity)
    results = []
    for dtype in arguments.dtype:
        results += measure(copy.deepcopy(model).to(getattr(torch, dtype)), arguments)
    common.publish(arguments.publish, results)


if __name__ == "__main__":
    main()
