"""A format that the package has never heard of works wherever int8 does."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import sparsekit as sk
from sparsekit.backends.registry import BACKENDS
from sparsekit.cli.main import main
from sparsekit.weights.formats import FORMATS

from .toy_format import TOY, ToyBackend

X = torch.randn(2, 8, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", TOY)
    monkeypatch.setitem(BACKENDS, "toy", ToyBackend())


def stock():
    layers = nn.Conv2d(8, 5, 3), nn.Flatten(), nn.Linear(20, 40), Conv1D(6, 40)
    return nn.Sequential(*layers)


def codes(model):
    held = [model[i].weight.backing.codes() for i in (0, 2, 3)]
    return [(each.dense_codes, each.scales) for each in held]


def through_torch(model, **arguments):
    torch.save(model, file := io.BytesIO(), **arguments)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_a_file(model, folder):
    sk.save(model, folder / "a.safetensors")
    assert main(["compress", str(folder / "a.safetensors"), str(folder / "b.safetensors")]) == 0
    return sk.load(stock().to("meta"), folder / "b.safetensors")


def while_lent(model, _):
    state, y = model.state_dict(), model(X)
    twin = copy.deepcopy(model)
    del state
    assert torch.equal(model(X), y)
    return twin


JOURNEYS = {
    "copy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model, _: through_torch(model),
    "legacy format": lambda model, _: through_torch(model, _use_new_zipfile_serialization=False),
    "another process": lambda model, _: pickle.loads(ForkingPickler.dumps(model)),
    "save, compress and load": through_a_file,
    "lent": while_lent,
    "convert again": lambda model, _: sk.convert(model, rows=3),
    "channels last": lambda model, _: model.to(memory_format=torch.channels_last),
    "freeze": lambda model, _: copy.deepcopy(sk.freeze(model)),
    "frozen, channels last": lambda m, _: sk.freeze(m).to(memory_format=torch.channels_last),
}


def test_it_rounds_by_its_own_rule_and_would_not_round_alike_twice():
    weight = torch.randn(9, 48)
    groups = weight.view(9, 3, 16)
    scales = groups.abs().mean(2, keepdim=True) / 2
    once = sk.prepare(weight, quantize="toy").to_dense()
    assert torch.equal(once, ((groups / scales).round().clamp(-7, 7) * scales).view(9, 48))
    assert not torch.equal(sk.prepare(once, quantize="toy").to_dense(), once)


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.slow
def test_a_model_keeps_its_very_codes_and_scales(journey, tmp_path):
    model = sk.convert(stock(), quantize="toy")
    before, y = codes(model), model(X)
    arrived = JOURNEYS[journey](model, tmp_path)
    torch.testing.assert_close(arrived(X), y)
    torch.testing.assert_close(codes(arrived), before, rtol=0, atol=0)
    assert [arrived[i].plan(2).backend for i in (0, 2, 3)] == ["toy"] * 3


@pytest.mark.parametrize("backend", ["toy", "dense"])
def test_a_prepared_weight_keeps_them_in_any_layout(backend):
    packed = sk.prepare(torch.randn(9, 40), quantize="toy", backend=backend)
    for twin in (pickle.loads(pickle.dumps(packed)), sk.prepare(packed, backend="toy")):
        assert torch.equal(twin.to_dense(), packed.to_dense())
    floats = sk.prepare(packed, quantize=None, backend=None)
    assert torch.equal(floats.to_dense(), packed.to_dense())
    torch.testing.assert_close(packed @ torch.eye(40), packed.to_dense())


@pytest.mark.slow
def test_it_is_written_to_explained_compiled_and_restored():
    model = sk.convert(stock(), quantize="toy")
    model[2].weight.data = values = torch.randn(40, 20)
    expected = sk.prepare(values, quantize="toy").to_dense()
    del values
    y = model(X)
    assert torch.equal(model[2].weight, expected)
    assert "toy" in str(sk.explain(model[2]))
    with torch.no_grad():
        compiled = torch.compile(sk.freeze(model), backend="eager", fullgraph=True)
        assert torch.equal(compiled(X), y)
    torch.testing.assert_close(sk.restore(model)(X), y)


def test_a_release_without_the_format_says_so(tmp_path, monkeypatch):
    sk.save(sk.convert(stock(), quantize="toy"), path := tmp_path / "toy.safetensors")
    monkeypatch.delitem(FORMATS, "toy")
    with pytest.raises(sk.SparsekitError, match="format 'toy'; upgrade"):
        sk.load(stock(), path)


def test_a_prepared_weight_is_never_packed_before_the_legacy_format_has_read_it():
    """Unread memory may by chance hold the values, from the buffer that they were saved from."""
    weights = [sk.prepare(torch.rand(90, 40)) for _ in range(8)]
    try:
        loaded = through_torch(weights, _use_new_zipfile_serialization=False)
    except sk.SparsekitError as error:
        assert "legacy format" in str(error)
    else:
        torch.testing.assert_close(*([w.to_dense() for w in each] for each in (loaded, weights)))


def test_new_data_may_replace_a_buffer_that_was_freed():
    model = sk.convert(stock(), quantize="toy")
    lent = model[2].weight.data
    values = lent * 2
    lent.untyped_storage().resize_(0)
    model[2].weight.data = values
    model(X)
    assert torch.equal(model[2].weight, sk.prepare(values, quantize="toy").to_dense())
