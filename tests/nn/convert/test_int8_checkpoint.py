"""int8 layers in the compact format."""

import copy
import json

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import sparsekit as sk
from sparsekit.files.compact import file as compact
from sparsekit.weights.formats.quantized import DTYPES
from sparsekit.weights.matrix import dtype_name

from ...helpers import mlp, pruned_linear, rounded
from ...weights.test_quantized import with_steady_columns
from ..layers.test_transformers import IDS, MODELS, transformers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def manifest(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()[compact.KEY])


def varied(dtype=torch.float32):
    """A layer for each encoding, and one with steady columns."""
    layers = [pruned_linear(256, 256, sparsity=share) for share in (0, 0.6, 0.995, 0)]
    layers[3].weight.data = with_steady_columns((256, 256))
    return nn.Sequential(*layers).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_gives_the_very_same_codes(dtype, device, path):
    model, x = sk.convert(varied(dtype), quantize="int8"), torch.randn(3, 256).to(dtype)
    sk.save(model, path)
    found, content = manifest(path), path.read_bytes()
    assert found["version"] == 2
    encodings = [found["tensors"][f"{i}.weight"]["encoding"] for i in range(3)]
    assert encodings == ["dense", "bitmask", "csr"]
    assert len(content) < 2.8 * 256 * 256
    loaded = sk.load(varied().to(device), path)
    assert torch.equal(loaded(x), model(x))
    assert not any(layer.weight.requires_grad for layer in loaded)
    assert torch.equal(dict(sk.read_weights(path))["3.weight"], model[3].weight)
    sk.save(loaded, path)
    assert path.read_bytes() == content


def test_a_file_that_needs_nothing_new_stays_version_1(path):
    path = path.with_name("pruned.safetensors")  # a name that transformers reads needs decoys
    model = sk.restore(sk.convert(mlp(), quantize="int8"))
    model.register_buffer("bytes", torch.eye(64, dtype=torch.int8))
    sk.save(model, path)
    found = manifest(path)
    assert (found["version"], found["tensors"]["bytes"]["encoding"]) == (1, "dense")
    assert not any("scaled" in entry for entry in found["tensors"].values())


def test_the_option_decides_over_the_file(path):
    model = mlp(0.9, 64)
    expected = rounded(model[0].weight.detach())
    sk.save(model, path)
    sk.save(sk.load(mlp(0, 64), path, quantize="int8", include="0"), path)
    for options, rounds in [({}, [0]), ({"quantize": None}, []), ({"quantize": "int8"}, [0, 2, 4])]:
        loaded = sk.load(mlp(0, 64), path, backend="numba", **options)
        assert [i for i in (0, 2, 4) if "int8" in loaded[i].plan(1).backend] == rounds
        assert torch.equal(loaded[0].weight, expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_saved_rounded", [True, False])
def test_a_tied_model_with_transposed_layers_comes_back_the_same(device, is_saved_rounded, path):
    stock = MODELS["gpt2"][0](transformers).eval()
    model = sk.convert(copy.deepcopy(stock), quantize="int8")
    sk.save(model if is_saved_rounded else stock, path)
    with torch.device(device):
        empty = MODELS["gpt2"][0](transformers).eval()
    loaded = sk.load(empty, path, **{} if is_saved_rounded else {"quantize": "int8"})
    assert torch.equal(loaded.transformer.wte.weight, stock.transformer.wte.weight)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [("values", -128, "codes must be"), ("scales", -1, "negative"), ("scales", 1e38, "finite")],
)
def test_impossible_codes_and_scales_are_refused(part, value, message, path):
    sk.save(sk.convert(pruned_linear(sparsity=0, bias=False), quantize="int8"), path)
    found, tensors = manifest(path), safetensors.torch.load(path.read_bytes())
    tensors[f"weight:{part}"][0] = value
    for expected in ("checksum", message):
        safetensors.torch.save_file(tensors, path, {compact.KEY: json.dumps(found)})
        with pytest.raises(sk.SparsekitError, match=expected):
            sk.load(nn.Linear(24, 20, False), path)
        fields = found["tensors"]["weight"]
        parts = {name.removeprefix("weight:"): tensor for name, tensor in tensors.items()}
        fields["crc32"] = compact._entry(**fields).checksum(parts)


@pytest.mark.filterwarnings("ignore:no layer was converted")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_restored", [True, False])
def test_an_untied_model_also_loads_as_floats(device, is_restored, path):
    model = sk.convert(MODELS["gpt2"][0](transformers).eval(), quantize="int8")
    floats = sk.restore(copy.deepcopy(model))
    sk.save(floats if is_restored else model, path)
    with torch.device(device):
        empty = MODELS["gpt2"][0](transformers).eval()
    loaded = sk.load(empty, path, **{} if is_restored else {"quantize": None})
    assert torch.equal(loaded.transformer.wte.weight, floats.transformer.wte.weight)
    assert torch.equal(loaded.lm_head.weight, floats.lm_head.weight)
    assert loaded.lm_head.weight.requires_grad
