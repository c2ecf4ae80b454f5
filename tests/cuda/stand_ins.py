"""The CPU posing as a GPU. Only torch's innermost operators are replaced; its packing for CUTLASS,
its padding and its routing are the real ones. This checks no kernel and no speed."""

import contextlib

import torch
from torch.sparse import SparseSemiStructuredTensor
from torch.sparse._semi_structured_conversions import (
    sparse_semi_structured_from_dense_cutlass as to_cutlass,
)
from torch.sparse._semi_structured_conversions import (
    sparse_semi_structured_to_dense_cutlass as from_cutlass,
)

from sparsekit.backends.cuda import cusparselt, trial
from sparsekit.host import devices, gpu_timing
from sparsekit.host.devices import Gpu
from sparsekit.host.timing import Timer

CARDS = {
    "sm_75": Gpu("Turing card", (7, 5), 4 << 20, "CUDA 13.0", "linux", True),
    "sm_80": Gpu("Ampere card", (8, 0), 1 << 12, "CUDA 13.0", "linux", True),
    "sm_86": Gpu("Desktop card", (8, 6), 6 << 20, "CUDA 13.0", "linux", False),
    "sm_90": Gpu("Hopper card", (9, 0), 50 << 20, "CUDA 13.0", "linux", True),
    "rocm": Gpu("Radeon card", (9, 4), 4 << 20, "ROCm 7.1", "linux", False),
    "rocm with hipSPARSELt": Gpu("Instinct card", (9, 4), 4 << 20, "ROCm 7.1", "linux", True),
    "windows": Gpu("Windows card", (8, 9), 72 << 20, "CUDA 13.0", "win32", False),
}
H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 50 << 20, "CUDA 13.0", "linux", True, processors=132)


def check_operands(dtype, shape, dense, bias):
    """All that the libraries assume, and mostly do not check."""
    depth, count = dense.shape
    assert dtype in (torch.float16, torch.bfloat16)
    assert (dense.dtype, depth) == (dtype, shape[1])
    assert count > 0
    assert count % 8 == 0
    assert dense.stride() in [(count, 1), (1, depth)]
    assert dense.data_ptr() % 16 == 0
    if bias is not None:
        assert (bias.dtype, bias.shape, bias.stride()) == (dtype, shape[:1], (1,))
        assert bias.data_ptr() % 16 == 0


class Libraries:
    def __init__(self):
        self.calls = []
        self.spoil = lambda result: result

    def product(self, name, weight, dense, bias):
        check_operands(weight.dtype, weight.shape, dense, bias)
        self.calls.append(name)
        total = weight.float() @ dense.float()
        return self.spoil(total if bias is None else total + bias[:, None]).to(dense.dtype)

    def cutlass(self, bias, packed, meta, dense, **_):
        assert packed.shape[0] % 32 == 0
        assert packed.shape[1] % 32 == 0
        return self.product("cutlass", from_cutlass(packed, meta), dense, bias)

    def compress(self, weight):
        """One tensor, as cuSPARSELt's is. Like it, this drops a group's surplus values."""
        assert weight.is_contiguous()
        assert weight.data_ptr() % 16 == 0
        values, meta = to_cutlass(weight)
        return torch.cat([values.flatten(), meta.flatten().view(weight.dtype)]).view(
            len(weight), -1
        )

    def cusparselt(self, packed, dense, bias=None, alpha=None, out_dtype=None, *rest, **named):
        given = dict(zip(["transpose_result", "alg_id"], rest, strict=False)) | named
        (height, _), (depth, _) = packed.shape, dense.shape
        assert packed.numel() == height * depth * 9 // 16
        assert given.get("alg_id", 0) == 0
        values, meta = packed.flatten().split(height * depth // 2)
        weight = from_cutlass(values.view(height, -1), meta.view(torch.int16).view(height, -1))
        result = self.product("cusparselt", weight, dense, bias)
        return result.T.contiguous() if given.get("transpose_result") else result


def wall_times(calls, device):
    first = {name: own[0] for name, own in calls.items()}
    return Timer(rounds=1, retries=0, warms_up=False).race(first)


class _AsIfOnGpu:
    is_cuda = True

    def __init__(self, tensor):
        self._tensor = tensor

    def __getattr__(self, name):
        return getattr(self._tensor, name)


@contextlib.contextmanager
def posing(patch, card=CARDS["sm_80"]):
    libraries, validate = Libraries(), SparseSemiStructuredTensor._validate_device_dim_dtype_shape
    patch.setattr(devices, "gpu", lambda device: card)
    patch.setattr(devices, "gpus", lambda: [torch.device("cpu")])
    for module, name in [
        (cusparselt, "_home"),
        (trial, "_passed"),
        (trial, "_failed"),
    ]:
        patch.setattr(module, name, type(getattr(module, name))())
    patch.setattr(
        SparseSemiStructuredTensor,
        "_validate_device_dim_dtype_shape",
        classmethod(lambda cls, tensor: validate.__func__(cls, _AsIfOnGpu(tensor))),
    )
    for name in ("on_the_device", "on_the_host"):
        patch.setattr(gpu_timing, name, wall_times)
    operators = {
        "_sparse_semi_structured_mm": lambda *args, **named: libraries.cutlass(
            None, *args, **named
        ),
        "_sparse_semi_structured_addmm": libraries.cutlass,
        "_cslt_compress": libraries.compress,
        "_cslt_sparse_mm": libraries.cusparselt,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, operator in operators.items():
            library.impl(name, operator, "CPU")
        yield libraries
