"""A compact file's weights are packed as they are stored, with no dense float copy between."""

import json
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import sparsekit as sk
from sparsekit.files.compact import encodings, file
from sparsekit.weights.formats.int8 import Int8
from sparsekit.weights.formats.quantized import DTYPES
from sparsekit.weights.matrix import dtype_name

from ...helpers import pruned_linear
from .test_int8_checkpoint import manifest, varied


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layers.safetensors"


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


def edit(path, change):
    """Change the parts of `weight`, as another writer might have made them."""
    found, tensors = manifest(path), safetensors.torch.load(path.read_bytes())
    parts = {name.removeprefix("weight:"): tensor for name, tensor in tensors.items()}
    change(parts)
    fields = found["tensors"]["weight"]
    fields["crc32"] = file._entry(**fields).checksum(parts)
    safetensors.torch.save_file(tensors, path, {file.KEY: json.dumps(found)})


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("backend", ["numba_bitmask_gemv", "numba_lists_gemv_64", "torch_csr"])
def test_a_bitmask_is_never_made_dense(dtype, backend, path, monkeypatch):
    stock = pruned_linear(203, 77, dtype=dtype)
    sk.save(stock, path)
    forbid(monkeypatch, encodings, "_expanded")
    loaded = sk.load(nn.Linear(203, 77, device="meta"), path, backend=backend)
    assert torch.equal(loaded.weight, stock.weight)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.slow
def test_codes_are_not_rounded_again(dtype, path, monkeypatch):
    model = varied(dtype)
    model[0].weight.data[3] = 0
    model, x = sk.convert(model, quantize="int8"), torch.randn(3, 256).to(dtype)
    sk.save(model, path)
    forbid(monkeypatch, Int8, "scales")
    assert torch.equal(sk.load(varied().to("meta"), path)(x), model(x))


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_zero_among_the_stored_values_is_no_entry(zero, path):
    sk.save(stock := pruned_linear(bias=False), path)
    edit(path, lambda parts: parts["values"][5].fill_(zero))
    loaded = sk.load(nn.Linear(24, 20, False), path, backend="numba_bitmask_gemv")
    assert loaded.weight.backing.planned.structure.nnz == stock.weight.count_nonzero() - 1


@pytest.mark.parametrize(
    "change",
    [lambda parts: parts["values"].clamp_(-90, 90), lambda parts: parts["scales"][2].zero_()],
    ids=["codes short of 127", "codes with no scale"],
)
def test_codes_that_rounding_would_not_give_are_kept(change, path):
    sk.save(sk.convert(pruned_linear(bias=False), quantize="int8"), path)
    edit(path, change)
    loaded = sk.load(nn.Linear(24, 20, False), path)
    expected = dict(sk.read_weights(path))["weight"]
    again = sk.convert(pickle.loads(pickle.dumps(loaded)), rows=3)
    sk.save(again, path)
    for weight in (loaded.weight, again.weight, dict(sk.read_weights(path))["weight"]):
        assert torch.equal(weight, expected)
