"""A file of each released format version. These files are never written again."""

from pathlib import Path

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.planning.profiles import decode

FIXTURES = Path(__file__).parent / "fixtures"


def checkpoint_v1():
    """Each encoding, a tie, and a buffer outside the state_dict."""
    model = nn.Sequential(nn.Linear(11, 3), nn.Linear(400, 2, bias=False), nn.Linear(11, 3, False))
    model[0].weight.data = torch.arange(33.0).view(3, 11).remainder(3).bfloat16()
    model[0].bias.data = torch.tensor([1.5, 0, -2])
    model[1].weight.data = torch.eye(2, 400).flip(1) * 7
    model[2].weight = model[0].weight
    model.register_buffer("steps", torch.tensor([4, 5]), persistent=False)
    return model


def test_a_version_1_checkpoint_opens_whole():
    path, expected = FIXTURES / "checkpoint_v1.safetensors", checkpoint_v1()
    loaded = sk.load(checkpoint_v1().to("meta"), path, backend="torch_csr")
    for found in (loaded.state_dict(), dict(sk.read_weights(path))):
        torch.testing.assert_close(dict(found), dict(expected.state_dict()), rtol=0, atol=0)
    assert loaded.steps.tolist() == [4, 5]


def test_a_version_1_profile_opens_whole():
    profile = decode((FIXTURES / "profile_v1.json").read_bytes())
    assert (profile.machine["vectors"], profile.machine["l3"]) == ("avx2", 32 << 20)
    assert [section.key for section in profile.sections] == [
        ("cpu", "float32", 2),
        ("Example card, CUDA 13.0", "float16", 1),
    ]
    cpu, gpu = profile.sections
    assert (cpu.control, cpu.held_out_error, cpu.busy, gpu.busy) == (1e-4, 0.05, False, True)
    assert cpu.models["numba_bitmask_gemm"].seconds({"call": 1, "products": 1000}) == pytest.approx(
        6e-6
    )
    assert (gpu.models["dense"].prices, gpu.models["dense"].error) == ({"host_call": 1e-5}, 0.02)


def test_no_flipped_bit_in_a_profile_gives_other_prices():
    content = (FIXTURES / "profile_v1.json").read_bytes()
    whole = decode(content)
    for place in range(len(content)):
        flipped = bytearray(content)
        flipped[place] ^= 1
        try:
            found = decode(bytes(flipped))
        except sk.SparsekitError:
            continue
        assert found == whole
