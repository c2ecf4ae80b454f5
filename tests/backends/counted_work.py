"""A fingerprint of each backend's counted work, on machines that are only described.

After raising a backend's `revision`, or adding a backend, record it:

    python -m tests.backends.counted_work
"""

import dataclasses
import hashlib
import itertools
import json
from pathlib import Path

import torch

from sparsekit.backends.contract import Cpu
from sparsekit.backends.registry import BACKENDS
from sparsekit.host.machine import Caches
from sparsekit.kernels.cpu.jit.target import Target
from sparsekit.weights.formats import INT8

from ..cuda.stand_ins import CARDS
from ..helpers import GPU_ONLY, problem

RECORD = Path(__file__).with_suffix(".json")
_AVX512 = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2,+fma"
CPUS = {
    "avx512": Cpu(Target("x86_64", "", _AVX512), Caches(48 << 10, 1 << 20, 36 << 20)),
    "avx2": Cpu(Target("x86_64", "", "+avx2,+fma"), Caches(32 << 10, 512 << 10, 32 << 20)),
    "portable": Cpu(Target("aarch64", "", "+neon"), Caches(64 << 10, 1 << 20, 8 << 20)),
}
_VNNI = f"{_AVX512},+avx512vnni,+avx512vbmi,+avx512vbmi2"
INT8_CPUS = CPUS | {"vnni": Cpu(Target("x86_64", "", _VNNI), CPUS["avx512"].caches)}


def problems(cpu):
    cases = itertools.product(
        [(96, 160), (3072, 768), (1000, 50_000)],
        [0.5, 0.9, 0.999],
        [torch.float32, torch.bfloat16, torch.float64],
        [(1, 0), (8, 1 << 30)],
    )
    for shape, sparsity, dtype, (threads, working_set) in cases:
        yield problem(shape, sparsity, dtype, threads=threads, working_set=working_set, cpu=cpu)


def int8_problems(cpu):
    usable = (each for each in problems(cpu) if each.dtype is not torch.float64)
    return [dataclasses.replace(each, format=INT8) for each in usable]


def counts(backend):
    asked = [each for cpu in CPUS.values() for each in problems(cpu)]
    on_a_gpu = [dataclasses.replace(each, gpu=CARDS["sm_90"]) for each in problems(CPUS["avx2"])]
    if backend.name in GPU_ONLY:
        asked = on_a_gpu
    elif backend.name in ("dense", "torch_csr"):
        asked += on_a_gpu
    elif INT8 in backend.formats:
        asked = [each for cpu in INT8_CPUS.values() for each in int8_problems(cpu)]
    return [backend.work(each, rows) for each in asked for rows in (1, 3, 8, 17, 100, 129, 2000)]


def fingerprint(backend):
    """Counts are rounded, so that the order of a sum does not matter."""
    rounded = [{kind: f"{n:.5g}" for kind, n in work.items() if n} for work in counts(backend)]
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:16]


def recorded():
    """For each backend, the fingerprint of each revision."""
    return json.loads(RECORD.read_text())


if __name__ == "__main__":
    record = recorded()
    for name, each in BACKENDS.items():  # a revision that is recorded already is never changed
        record.setdefault(name, {}).setdefault(str(each.revision), fingerprint(each))
    lines = [f" {json.dumps(name)}: {json.dumps(own)}" for name, own in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
