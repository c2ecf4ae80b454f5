import contextlib
import importlib.metadata
import os
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.backends.contract import Problem, host_cpu
from sparsekit.nn.layers.mixins import SparseLayer
from sparsekit.weights.matrix import format_of
from sparsekit.weights.numerics import Reference
from sparsekit.weights.structure import imagined
from sparsekit.weights.synthetic import pruned

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SEMI_STRUCTURED = ["cutlass", "cusparselt"]
TRITON = [name for name in sk.backend_names() if name.startswith("triton_")]
GPU_ONLY = SEMI_STRUCTURED + TRITON
EVERY_INT8_BACKEND = [name for name in sk.backend_names() if name.startswith("numba_int8")]
# Those that this CPU runs. With VBMI it has no use for wide windows.
INT8_BACKENDS = [
    name
    for name in EVERY_INT8_BACKEND
    if "wide" not in name or not host_cpu().target.has("avx512vbmi")
]
# These two lists have the backends for layers' weights in floats.
NOT_HERE = [] if host_cpu().target.name == "avx512" else ["numba_lists_tiled_64", "numba_2_4_tiled"]
CPU_BACKENDS = [
    name
    for name in sk.backend_names()
    if name not in [*GPU_ONLY, *NOT_HERE, *EVERY_INT8_BACKEND, "numba_slices"]
]
NUMBA = [name for name in CPU_BACKENDS if name.startswith("numba_")]
OWN_KERNELS = [*NUMBA, "dense_simd"]


def pattern_for(backend):
    if backend in ("numba_2_4_gemv", "numba_2_4_gemm", "numba_2_4_tiled"):
        return "2:4"
    return "block" if backend == "numba_lists_block_128" else "unstructured"


def weight_for(backend, shape, sparsity=0.7):
    return pruned(shape, sparsity, pattern_for(backend))


def problem(shape=(1024, 1024), sparsity=0.9, dtype=torch.float32, device="cpu", threads=2, **more):
    working_set, cpu = more.pop("working_set", 0), more.pop("cpu", None)
    structure = imagined(shape, sparsity, **more)
    cpu = cpu or host_cpu()
    return Problem(
        structure, format_of(dtype), dtype, torch.device(device), threads, cpu, working_set
    )


def pruned_like(weight, sparsity, seed=0):
    return pruned((len(weight), weight.numel() // len(weight)), sparsity, seed=seed).view(
        weight.shape
    )


def pruned_linear(n_in=24, n_out=20, bias=True, sparsity=0.7, dtype=torch.float32):
    linear = nn.Linear(n_in, n_out, bias, dtype=dtype)
    linear.weight.data.copy_(pruned((n_out, n_in), sparsity))
    return linear


def assert_product(y, x, weight, bias=None):
    assert Reference(x, weight, bias).accepts(y.detach())


def assert_int8_product(y, x, weight, bias=None):
    """`weight` is the dequantised one."""
    assert Reference(x, weight, bias, is_quantized=True).accepts(y.detach())


def rounded(weight):
    """A weight with no steady column, rounded to int8 by the plainest code."""
    scales = weight.float().abs().amax(1, keepdim=True) / 127
    return ((weight.float() / scales).nan_to_num().round() * scales).to(weight.dtype)


def small_integers(shape, dtype=torch.float32):
    """Never zero. Sums of their products are exact in float32, so one lost term shows."""
    return (torch.randint(1, 4, shape) * (torch.randint(0, 2, shape) * 2 - 1)).to(dtype)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def never_waiting():
    """Make it an error for the host to wait for the GPU."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_python(code, **environment):
    """For what could crash or hang, or needs a fresh process."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


def geometric_layers():
    """`torch_geometric.nn`, or a skip."""
    if not hasattr(torch.jit, "script") and importlib.metadata.version("torch_geometric") < "2.9":
        reason = "this PyTorch Geometric cannot be imported without torch.jit.script"
        pytest.skip(reason, allow_module_level=True)
    return pytest.importorskip("torch_geometric.nn")


def mlp(sparsity=0.95, width=256):
    layers = [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(width, width))
    for layer in model[::2]:
        layer.weight.data[torch.rand(width, width) < sparsity] = 0
    return model


def converted_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, SparseLayer)]


def assert_sparse(model, count):
    """A dense fallback would pass every comparison."""
    backends = [model.get_submodule(name).plan(3).backend for name in converted_names(model)]
    assert len(backends) == count
    assert all(backend.startswith("numba") for backend in backends), backends


def reasons(model, **options):
    layers = sk.explain(model, **options).to_dict()["layers"]
    return {layer["name"]: layer["reason"] for layer in layers if layer["reason"]}


needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone in torch 2.16")
READS_OLD_FORMAT = torch.__version__ < "2.16"  # that from before 1.6, with weights_only
needs_old_format = pytest.mark.skipif(not READS_OLD_FORMAT, reason="this torch refuses the format")
