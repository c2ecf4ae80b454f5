import pytest
import torch

from sparsekit.host import devices

from . import stand_ins


@pytest.fixture
def libraries(monkeypatch):
    with stand_ins.posing(monkeypatch) as posed:
        yield posed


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
