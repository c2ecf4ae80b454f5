import os

import pytest
import torch

from sparsekit.backends.cuda import launching, trial, triton_base
from sparsekit.host import devices

from . import stand_ins
from .interpreter import interpreting


@pytest.fixture
def libraries(monkeypatch):
    """A described GPU that has torch's libraries, and no Triton."""
    monkeypatch.setattr(launching, "_missing_tool", lambda: "needs Triton")
    with stand_ins.posing(monkeypatch) as posed:
        yield posed


@pytest.fixture
def described(monkeypatch):
    """An H100 to plan for. Nothing can be packed for it."""
    monkeypatch.setattr(launching, "_missing_tool", lambda: None)
    monkeypatch.setattr(trial, "failure", lambda *_: None)
    monkeypatch.setattr(devices, "gpu", lambda device: stand_ins.H100)


@pytest.fixture
def interpreted(monkeypatch):
    """The CPU posing as an H100, with the Triton kernels under the interpreter."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this process compiles Triton's kernels for a real GPU")
    monkeypatch.setattr(launching, "_missing_tool", lambda: None)
    monkeypatch.setattr(triton_base, "TRIAL_SHAPE", (9, 132))
    with stand_ins.posing(monkeypatch, stand_ins.H100), interpreting(monkeypatch) as interpreter:
        yield interpreter


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """Like `device`, for the Triton kernels."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    request.getfixturevalue("interpreted")
    return torch.device("cpu")


@pytest.fixture
def cuda():
    if reason := devices.absence():
        pytest.skip(reason)
    return devices.checked("cuda")


@pytest.fixture(params=["stand-ins", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """A test that takes this runs on stand-ins everywhere, and on a real GPU where there is one."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    request.getfixturevalue("libraries")
    return torch.device("cpu")


@pytest.fixture
def full_precision_sums():
    """By default torch lets cuBLAS add up parts of a dense 16-bit product in 16 bits."""
    settings = torch.backends.cuda.matmul
    flags = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    before = [getattr(settings, flag) for flag in flags]
    for flag in flags:
        setattr(settings, flag, False)
    yield
    for flag, value in zip(flags, before, strict=True):
        setattr(settings, flag, value)
