"""What the whole-model experiments share: their options, the three variants, and real memory."""

import argparse
import copy
import multiprocessing
import tempfile

import common
import torch
import transformers
from torch import nn

import sparsekit as sk
from sparsekit.backends.registry import unavailable
from sparsekit.cli.arguments import DTYPES, parse_dtype, parse_sparsity
from sparsekit.host import pages

STOCK, ONEDNN, CONVERTED = "stock", "oneDNN", "converted"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def parser(description: str, model: str) -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    top.add_argument("model", nargs="?", default=model, help=f"an id or a folder ({model})")
    top.add_argument("--sparsity", type=parse_sparsity, default=0.5, help="a share, or 2:4")
    top.add_argument("--dtype", type=parse_dtype, choices=DTYPES, nargs="+", default=["float32"])
    top.add_argument("--device", type=torch.device, default="cpu")
    top.add_argument("--rounds", type=int, default=7)
    top.add_argument("--memory-budget", type=float, default=1.0)
    top.add_argument("--publish", metavar="NAME", help="write the results to data/NAME_CPU.csv")
    return top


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


def make(variant: str, model: nn.Module, memory_budget: float) -> nn.Module:
    """In place. oneDNN takes every linear layer, and a copy of a weight that is tied."""
    if variant == CONVERTED:
        sk.warm_up(sk.convert(model, memory_budget=memory_budget))
    elif variant == ONEDNN:
        table = model.get_input_embeddings().weight
        for name in [n for n, m in model.named_modules() if type(m) is nn.Linear]:
            linear = model.get_submodule(name)
            model.set_submodule(name, OneDnnLinear(linear))
            if linear.weight is not table:
                pages.release_mapped_pages(linear.weight.data_ptr(), linear.weight.nbytes)
    return model


def variants(model: nn.Module, memory_budget: float) -> dict[str, nn.Module]:
    has_onednn = model.device.type == "cpu" and not unavailable("dense_packed", torch.float32)
    others = [ONEDNN, CONVERTED] if has_onednn else [CONVERTED]
    return {STOCK: model} | {v: make(v, copy.deepcopy(model), memory_budget) for v in others}


def memory(model: nn.Module, names, memory_budget: float, tokens: int) -> dict[str, dict]:
    """For each variant, a fresh process loads the pruned model, makes the variant, and runs it."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        jobs = [(type(model), folder, model.device, name, memory_budget, tokens) for name in names]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            found = pool.starmap(_memory, jobs, chunksize=1)
            pool.close()
            pool.join()
    return dict(zip(names, found, strict=True))


def _memory(kind, folder, device, variant, memory_budget, tokens):
    sk.warm_up(sk.prepare(torch.eye(64), backend="numba"))  # the libraries are not the model's
    start = common.resident_bytes()
    model = make(variant, kind.from_pretrained(folder).to(device), memory_budget)
    with torch.no_grad():
        model(torch.ones(1, tokens, dtype=torch.int64, device=device))
    pages.release_freed_memory()
    if device.type != "cpu":
        peak, held = torch.accelerator.max_memory_allocated(), torch.accelerator.memory_allocated()
    else:
        peak, held = common.peak_resident_bytes() - start, common.resident_bytes() - start
    return {"peak MB": peak / 1e6, "held MB": held / 1e6}


def gpu_variants(model: nn.Module, ways: dict[str, dict]) -> tuple[dict, dict[str, dict]]:
    """The model, a copy converted with each set of options, and the GPU memory that each takes."""
    size = sum(each.nbytes for each in [*model.parameters(), *model.buffers()]) / 1e6
    made, sizes = {STOCK: model}, {STOCK: {"peak MB": size, "held MB": size}}
    for name, options in ways.items():
        torch.cuda.reset_peak_memory_stats(model.device)
        start = torch.cuda.memory_allocated(model.device)
        made[name] = sk.convert(copy.deepcopy(model), **options)
        sk.warm_up(made[name])
        sizes[name] = {
            "peak MB": (torch.cuda.max_memory_allocated(model.device) - start) / 1e6,
            "held MB": (torch.cuda.memory_allocated(model.device) - start) / 1e6,
        }
    return made, sizes


def gains(seconds: dict[str, float], name: str, what: str) -> dict[str, float | None]:
    return {
        f"{what} over {other}": seconds[other] / seconds[name] if other in seconds else None
        for other in (STOCK, ONEDNN)
    }
