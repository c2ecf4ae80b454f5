"""What the experiments share: layers, dense baselines, checked races, and the results folder."""

import csv
import importlib.metadata
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for dense too: a level field

import psutil
import torch
from tabulate import tabulate
from torch import Tensor, nn

import sparsekit as sk
from sparsekit.host.timing import Timer
from sparsekit.kernels.cpu.jit.target import host_target
from sparsekit.report.environment import environment
from sparsekit.weights import synthetic
from sparsekit.weights.numerics import Reference

DATA = Path(__file__).parents[1] / "data"
Call = Callable[[], Any]

torch.set_grad_enabled(False)
torch.manual_seed(0)


def pruned(
    shape: tuple[int, int], sparsity: float | str, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`sparsity` is a share of zeros, or "2:4"."""
    if isinstance(sparsity, str):
        return synthetic.pruned(shape, 0.5, sparsity).to(dtype)
    return synthetic.pruned(shape, sparsity).to(dtype)


def bias_for(weight: Tensor) -> Tensor:
    return torch.linspace(1, 2, len(weight)).to(weight)


def inputs(weight: Tensor, rows: int) -> Tensor:
    return torch.randn(rows, weight.shape[1]).to(weight)


def stock_layer(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    linear.bias = nn.Parameter(bias_for(weight), requires_grad=False)
    return linear


def sparse_layer(weight: Tensor, **options: Any) -> sk.SparseLinear:
    return sk.SparseLinear.from_linear(stock_layer(weight), **options)


def dense_calls(weight: Tensor, x: Tensor, copies: int = 1) -> dict[str, Call]:
    """`F.linear`, and pre-packed oneDNN in the weight's dtype and in float32, where they exist."""
    bias, weights = bias_for(weight), [weight.clone() for _ in range(copies)]
    calls: dict[str, Call] = {
        "F.linear": lambda: [nn.functional.linear(x, w, bias) for w in weights]
    }

    def one_dnn(dtype: torch.dtype) -> Call:
        packed = [torch.ops.mkldnn._reorder_linear_weight(w.to(dtype), len(x)) for w in weights]
        run, b = torch.ops.mkldnn._linear_pointwise, bias.to(dtype)
        return lambda: [run(x.to(dtype), w, b, "none", [], "").to(x.dtype) for w in packed]

    for dtype in dict.fromkeys([weight.dtype, torch.float32]):
        try:
            calls[f"oneDNN {dtype}"] = one_dnn(dtype)
        except (AttributeError, RuntimeError):
            continue
    return calls


def best_dense(times: Mapping[str, float]) -> float:
    return min(time for name, time in times.items() if name.startswith(("F.linear", "oneDNN")))


def check(y: Any, x: Tensor, weight: Tensor, what: str) -> None:
    if not Reference(x, weight, bias_for(weight)).accepts(torch.as_tensor(y)):
        raise SystemExit(f"{what} is wrong for {tuple(weight.shape)} at {len(x)} rows")


def race(calls: Mapping[Any, Call], rounds: int = 11, slot: float = 0.005) -> dict[Any, float]:
    return {name: timing.seconds for name, timing in Timer(rounds, slot, 0).race(calls).items()}


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> float:
    """NaN except on Linux, where psutil does not tell it."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else float("nan")


def result_path(name: str, suffix: str, hardware: str | None = None) -> Path:
    """Each CPU has its own results, under LLVM's name for it, or that of `experiments/on`."""
    hardware = hardware or os.environ.get("SPARSEKIT_HELD_TO") or host_target().cpu
    return DATA / f"{name}_{hardware}{suffix}"


def publish_for_a_gpu(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """`publish`, under the first word with a digit in the card's name, such as "h100"."""
    model = re.search(r"\w*\d\w*", torch.cuda.get_device_name())
    publish(name, rows, hardware=model[0].lower() if model else "gpu")


def publish(
    name: str | None,
    rows: Sequence[Mapping[str, Any]],
    show: bool = True,
    hardware: str | None = None,
) -> None:
    """Print them. With a name, write them to data/, with a file that describes the machine."""
    rounded = [
        {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in row.items()}
        for row in rows
    ]
    if show:
        print(tabulate(rounded, headers="keys"), flush=True)
    if name is None:
        return
    with result_path(name, ".csv", hardware).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rounded[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rounded)
    facts = environment()
    where = {"machine": facts["machine"], "versions": facts["versions"]}
    if hardware:
        where["gpu"] = {key: facts["gpus"][0][key] for key in ("name", "runtime")}
        where["versions"]["triton"] = importlib.metadata.version("triton")
    result_path("machine", ".json", hardware).write_text(json.dumps(where, indent=1) + "\n")
