"""DistilBERT in floats: measured speed, what `explain` said, and what pruning cost.

    python experiments/whole_models.py

It is pruned by ADMM on one half of Python's help topics, and judged on the other. Loss is one less
the cosine of its states. It is converted with no example, though `explain` is given one.
"""

import copy
import functools
import os
import time
import warnings

os.environ["THP_MEM_ALLOC_ENABLE"] = "0"  # as users run: a model's own tensors get no huge pages

import common
import numpy as np
import texts
import torch
import transformers
from matplotlib import cbook, image
from torch import nn

import sparsekit as sk
from sparsekit.backends.registry import unavailable
from sparsekit.nn.example.batches import arguments_of, calls_of
from sparsekit.report.compare import comparison

STOCK, ONEDNN, INT8 = "stock", "oneDNN", "dense int8"
ROUNDS = 9

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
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
            "MB": None if name == ONEDNN else comparison.bytes_of(model) / 1e6,
        }


def photographs(count):
    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = (photograph.permute(2, 0, 1) / 255 - 0.45) / 0.225
    corners = torch.randint(128, (count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = torch.stack([pixels[:, top : top + 384, left : left + 384] for top, left in corners])
    return torch.nn.functional.interpolate(crops, 224, mode="bilinear", antialias=True).contiguous()


def by_magnitude(model, share):
    return sk.prune(copy.deepcopy(model), share, method="magnitude")


class OneDnnLinear(nn.Module):
    """A pre-packed weight: in its own dtype where oneDNN has that, and otherwise in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        dtype = linear.weight.dtype
        self.dtype = torch.float32 if unavailable("dense_packed", dtype) else dtype
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.to(self.dtype), 128)
        self.offset = None if linear.bias is None else linear.bias.to(self.dtype)

    def forward(self, x):
        run = torch.ops.mkldnn._linear_pointwise.default
        if x.dtype == self.dtype:
            return run(x, self.packed, self.offset, "none", [], "")
        return run(x.to(self.dtype), self.packed, self.offset, "none", [], "").to(x.dtype)


def with_onednn(dense, example):
    model = copy.deepcopy(dense)
    for name in [name for name, each in model.named_modules() if type(each) is nn.Linear]:
        model.set_submodule(name, OneDnnLinear(model.get_submodule(name)))
    return ONEDNN, model, example


def encoder():
    dense = transformers.AutoModel.from_pretrained(texts.ENCODER)
    data, judging = texts.halves(texts.ENCODER)
    pruned = {share: sk.prune(copy.deepcopy(dense), share, data) for share in (0, 0.5, 0.9)}
    x = judging[0][:, :128]
    yield from table("128 tokens", dense, pruned, with_onednn(dense, x), judging, x, rounds=25)


if __name__ == "__main__":
    common.publish("whole_encoder", list(encoder()))
