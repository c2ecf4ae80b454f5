"""Time `generate`: the first token, and each later one."""

import time

import numpy as np
import torch

from sparsekit.host.timing import summarise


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
