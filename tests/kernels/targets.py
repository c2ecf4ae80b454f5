"""Run the kernels as another CPU would."""

import dataclasses
import functools

from sparsekit.backends import contract
from sparsekit.backends.source import runtime
from sparsekit.kernels.cpu.csr import launch
from sparsekit.kernels.cpu.jit.target import host_target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
ICE_LAKE = f"{AVX512},+avx512vnni,+avx512vbmi,+avx512vbmi2"
ZEN_4 = f"{ICE_LAKE},+avx512bf16"


def can_run(target):
    host, features = host_target(), target.features.replace("+", "").split(",")
    return host.is_arm == target.is_arm and host.has(*features)


def pose_as(target, monkeypatch, is_emulated=False):
    """Plan and compile for the target. It is emulated if asked, or if this CPU cannot run it."""
    if is_emulated or not can_run(target):
        target = dataclasses.replace(target, is_emulated=True)
    else:
        target = dataclasses.replace(target, triple=host_target().triple)
    cpu = dataclasses.replace(contract.host_cpu(), target=target)
    monkeypatch.setattr(contract, "host_cpu", lambda: cpu)
    monkeypatch.setitem(vars(runtime()), "target", target)
    for name in ("bind", "bind_by_columns"):
        monkeypatch.setattr(launch, name, functools.cache(getattr(launch, name).__wrapped__))
    return target
