"""A text, by default Python's help topics: one half to prune by, and the other to judge on."""

import functools
import math
from pydoc_data.topics import topics

import torch
import transformers

from sparsekit.integrations.transformers.passages import spread

TEXT = "\n".join(topics.values())
PASSAGE = 256  # tokens
DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def passages(ids, count):
    """Evenly spread, as the rows of a tensor."""
    if len(ids) < PASSAGE:
        raise SystemExit(f"each half of the text needs {PASSAGE} tokens, and has {len(ids)}")
    return torch.stack(spread(ids[: len(ids) // PASSAGE * PASSAGE].view(-1, PASSAGE), count))


@functools.cache
def halves(name, text=TEXT, judged=8):
    """Batches of 4,096 tokens to prune a model by, and some passages to judge it on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    first, second = tokenizer(text, return_tensors="pt").input_ids[0].chunk(2)
    return passages(first, 16).split(1), passages(second, judged).split(1)


def paragraphs(name, text):
    """Padded batches of a text's lines: 96 to prune by, and 128 others to judge on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    every = [" ".join(each.split()) for each in text.splitlines() if len(each.split()) > 12]
    first = every[: len(every) // 2]
    second = [each for each in every[len(every) // 2 :] if each not in first]
    options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
    return [
        [tokenizer(chosen[i : i + 16], **options) for i in range(0, len(chosen), 16)]
        for chosen in (spread(first, 96), spread(second, 128))
    ]


@torch.no_grad()
def perplexity(model, batches):
    return math.exp(sum(model(ids, labels=ids).loss.item() for ids in batches) / len(batches))
