"""Every feature, through every way to call it, beside the best alternative for that way.

    python experiments/width.py [layers convolutions matrices solvers graphs commands]

Options are the defaults, and no shape is one that a kernel was tuned on. "Gradients" is forward and
backward for x alone, and "training" adds the weight's gradient and SGD. Zeros are kept, by
`keep_pattern` or by multiplying with a mask after the step. A
compiled call is compared with the faster of stock's eager and compiled calls. Each result is
checked against the first alternative's. Only a run of every part is written to data/.
"""

import argparse
import compileall
import copy
import functools
import itertools
import subprocess
import sys
import tempfile
import time
import warnings

import common
import matrices as sparse
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import texts
import torch
from huggingface_hub import hf_hub_download
from torch import nn

import sparsekit as sk
from sparsekit.weights import synthetic

LAYERS = {"small": (320, 200, 6), "medium": (1408, 960, 40), "large": (2304, 1280, 300)}
FEATURES = {  # zeros, dtype and `quantize`
    "unpruned": (0.0, torch.float32, None),
    "60% zeros": (0.6, torch.float32, None),
    "2:4": ("2:4", torch.float32, None),
    "75% zeros, bfloat16": (0.75, torch.bfloat16, None),
    "int8": (0.0, torch.float32, "int8"),
    "80% zeros, int8": (0.8, torch.float32, "int8"),
}
FIRST_TOKEN = """
import torch, transformers
{}
model.generate(torch.arange(9, 25)[None], max_new_tokens=1)
"""


def row(feature, size, way, ours, others, tolerance=0.05):
    found, expected = (
        torch.as_tensor(each()).double() for each in (ours, next(iter(others.values())))
    )
    if not (found - expected).norm() <= tolerance * expected.norm():
        raise SystemExit(f"{feature}, {size}, {way}: the result is wrong")
    return compared(feature, size, way, common.race({"ours": ours} | others, rounds=9))


def compared(feature, size, way, times):
    own = times.pop("ours")
    best = min(times, key=times.get)
    case = {"feature": feature, "size": size, "way": way, "ms": own * 1e3}
    like = times.get("stock, compiled")
    speeds = {"speed": times[best] / own, "over compiled stock": like and like / own}
    return case | {"alternative": best} | speeds


def differentiating(module, x, *rest):
    module, x = module.requires_grad_(False), x.clone().requires_grad_()
    grad = torch.ones_like(module(x, *rest))

    @torch.enable_grad()
    def call():
        return torch.autograd.grad(module(x, *rest), x, grad)[0]

    return call


def training(module, *inputs, masks=()):
    optimizer = torch.optim.SGD(module.requires_grad_().parameters(), 1e-12)
    grad = torch.ones_like(module(*inputs))

    @torch.enable_grad()
    def call():
        optimizer.zero_grad()
        (y := module(*inputs)).backward(grad)
        optimizer.step()
        for weight, mask in masks:
            weight.data.mul_(mask)
        return y.detach()

    return call


def module_ways(feature, size, stock, inputs, rivals, **options):
    """`rivals` are further alternatives for inference."""

    def twin(make=lambda module, **_: module, **more):
        return make(copy.deepcopy(stock), **options, **more)

    def calling(module):
        return functools.partial(module, *inputs)

    torch.compiler.reset()
    eager = {"stock": calling(stock)} | rivals
    compiled = eager | {"stock, compiled": calling(torch.compile(twin()))}
    ways = {
        "eager": (calling(twin(sk.convert)), eager),
        "frozen": (calling(twin(sk.freeze)), eager),
        "compiled": (calling(torch.compile(twin(sk.convert))), compiled),
        "frozen, compiled": (calling(twin(sk.freeze, compile=True)), compiled),
        "gradients": (
            differentiating(twin(sk.convert), *inputs),
            {"stock": differentiating(twin(), *inputs)},
        ),
    }
    if not options.get("quantize"):
        masked = twin()
        masks = [(p, p.ne(0).to(p)) for p in masked.parameters() if p.ndim > 1 and not p.all()]
        ours = training(twin(sk.convert, keep_pattern=bool(masks)), *inputs)
        ways["training"] = ours, {"stock": training(masked, *inputs, masks=masks)}
    for way, calls in ways.items():
        yield row(feature, size, way, *calls)


def layers():
    for (feature, kind), (size, sizes) in itertools.product(FEATURES.items(), LAYERS.items()):
        (zeros, dtype, quantize), (*shape, rows) = kind, sizes
        weight = common.pruned(tuple(shape), zeros, dtype)
        stock, x = nn.Sequential(common.stock_layer(weight)), common.inputs(weight, rows)
        rivals = common.dense_calls(weight, x)
        del rivals["F.linear"]
        rivals = {name: as_module(call) for name, call in rivals.items()}
        if quantize:
            rounded = torch.ao.quantization.quantize_dynamic(stock)
            rivals["torch's int8"] = functools.partial(rounded, x)
        yield from module_ways(feature, size, stock, [x], rivals, quantize=quantize)
        if dtype is torch.float32:
            packed, array, b = sk.prepare(weight, quantize=quantize), weight.numpy(), x.numpy()
            others = {"NumPy": functools.partial(np.matmul, b, array.T)}
            yield row(feature, size, "NumPy", functools.partial(sk.matmul, b, packed.T), others)


def as_module(call):
    """With the cost of a call through two modules, which a lone layer in a model has."""
    inner = nn.Module()
    inner.forward = lambda _: call()
    return functools.partial(nn.Sequential(inner), None)


def convolutions():
    sizes = {"small": (1, 24, 40, 18), "large": (4, 160, 192, 36)}
    for size, (images, n_in, n_out, side) in sizes.items():
        for feature, (zeros, quantize) in {"85% zeros": (0.85, None), "int8": (0, "int8")}.items():
            stock = nn.Sequential(nn.Conv2d(n_in, n_out, 3, padding=1))
            stock[0].weight.data *= torch.rand_like(stock[0].weight) >= zeros
            x, last = torch.randn(images, n_in, side, side), torch.channels_last
            turned = copy.deepcopy(stock).to(memory_format=last), x.contiguous(memory_format=last)
            rivals = {"channels last": functools.partial(*turned)}
            feature = f"convolution, {feature}"
            yield from module_ways(feature, size, stock, [x], rivals, quantize=quantize)


class Product(nn.Module):
    def __init__(self, a):
        super().__init__()
        self.a = a

    def forward(self, b):
        return torch.sparse.mm(self.a, b)


def matrices():
    for size, (nodes, entries) in {"small": (900, 5000), "large": (70_000, 800_000)}.items():
        a = synthetic.graph(nodes, entries, 0.6, seed=2)
        packed, tensor, b = sk.prepare(a), sparse.as_torch(a), torch.randn(nodes, 24)
        torch.compiler.reset()
        by_torch = {"torch CSR": functools.partial(Product(tensor), b)}
        by_scipy = {"scipy": functools.partial(a.__matmul__, b.numpy())}
        backward = {"torch CSR": differentiating(Product(tensor), b)}
        for feature, way, *calls in [
            ("prepared", "eager", functools.partial(Product(packed), b), by_torch),
            (
                "prepared",
                "compiled",
                functools.partial(torch.compile(Product(packed)), b),
                by_torch,
            ),
            ("prepared", "gradients", differentiating(Product(packed), b), backward),
            ("prepared", "NumPy", functools.partial(packed.__matmul__, b.numpy()), by_scipy),
            ("raw", "eager", functools.partial(sk.matmul, tensor, b), by_torch),
            ("raw", "NumPy", functools.partial(sk.matmul, a, b.numpy()), by_scipy),
        ]:
            yield row(f"{feature} matrix", size, way, *calls)


def solvers():
    def cg(a):
        return scipy.sparse.linalg.cg(a, np.ones(a.shape[0]), maxiter=60)[0]

    def eigsh(a):
        return scipy.sparse.linalg.eigsh(a, 2, v0=np.ones(a.shape[0]), tol=0.02)[0]

    for size, side in {"small": 12, "large": 64}.items():
        line = scipy.sparse.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(side, side))
        a = scipy.sparse.csr_array(scipy.sparse.kronsum(sparse.laplacian(side), line))
        packed = sk.prepare(a, rows=1)
        for solve in (cg, eigsh):
            others = {"scipy": functools.partial(solve, a)}
            yield row(solve.__name__, size, "NumPy", functools.partial(solve, packed), others)


def graphs():
    from torch_geometric.nn import GraphSAGE

    for size, (nodes, edges) in {"small": (700, 2500), "large": (30_000, 250_000)}.items():
        inputs = torch.randn(nodes, 48), torch.randint(nodes, (2, edges))
        yield from module_ways("GraphSAGE", size, GraphSAGE(48, 48, 2), inputs, {})


def commands():
    """Whole processes. The other commands have nothing to stand beside."""
    compileall.compile_dir(sk.__path__[0], quiet=1)  # as pip does, and did for the alternatives
    file, python = hf_hub_download(texts.DECODER, "model.safetensors"), [sys.executable, "-c"]
    stock = f"model = transformers.AutoModelForCausalLM.from_pretrained({texts.DECODER!r})"
    ours = (
        f"import sparsekit; model = sparsekit.from_pretrained({texts.DECODER!r}, quantize='int8')"
    )
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/out.safetensors"
        copying = f"from safetensors.torch import *; save_file(load_file({file!r}), {out!r})"
        cases = {
            "compress": (
                [sys.executable, "-m", "sparsekit", "compress", file, out, "--force"],
                {"a copy by safetensors": [*python, copying]},
            ),
            "the first token, in int8": (
                [*python, FIRST_TOKEN.format(ours)],
                {"stock": [*python, FIRST_TOKEN.format(stock)]},
            ),
        }
        for feature, (own, others) in cases.items():
            lines = {"ours": own} | others
            rounds = np.array([list(map(seconds_of, lines.values())) for _ in range(4)])
            times = dict(zip(lines, rounds[1:].min(0).tolist(), strict=True))
            yield compared(feature, "SmolLM2-135M", "a new process", times)


def seconds_of(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    warnings.simplefilter("ignore")
    every = layers, convolutions, matrices, solvers, graphs, commands
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*")
    names = parser.parse_args().parts
    common.publish(
        None if names else "width", [r for name in names or parts for r in parts[name]()]
    )


if __name__ == "__main__":
    main()
