"""A tied embedding that reads its frozen int8 output layer."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.nn.layers.embedding import FrozenEmbedding
from sparsekit.report.compare.comparison import bytes_of

from .test_attention import IDS, llama, transformers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
OPTIONS = {"quantize": "int8", "backend": "numba_int8_dense"}


def tied(rows=50, width=70):
    model = nn.Sequential(nn.Embedding(rows, width), nn.Linear(width, rows, bias=False))
    model[1].weight = model[0].weight
    return model


def is_shared(model):
    return isinstance(model[0], FrozenEmbedding) and model[0].weight is model[1].weight


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_table_is_held_once_and_gives_the_rounded_rows(is_converted):
    model = sk.convert(tied(), **OPTIONS) if is_converted else tied()
    sk.freeze(model, **OPTIONS)
    assert is_shared(model) and bytes_of(model) == model[1].nbytes
    for ids in (IDS, IDS[0].int(), IDS[0, 0], IDS[:0], IDS.T):
        assert torch.equal(model[0](ids), model[1].weight.data[ids.long()].clone())
    for bad in (-1, 50):
        with pytest.raises(IndexError):
            model(torch.tensor([bad]))
    with pytest.raises(sk.SparsekitError, match="frozen"):
        model[0].weight.data.zero_()


def test_copies_moves_and_restoring_keep_the_outputs():
    model = sk.freeze(tied(), **OPTIONS)
    y, rows = model(IDS), model[0](IDS)
    again = sk.freeze(copy.deepcopy(model), rows=7)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu(), again):
        assert is_shared(each) and torch.equal(each(IDS), y)
    half = copy.deepcopy(model).bfloat16()
    assert is_shared(half) and half(IDS).dtype is torch.bfloat16
    assert type(copy.deepcopy(model).to("meta")[0]) is nn.Embedding
    sk.warm_up(model), sk.explain(model, example=IDS)
    sk.restore(model)
    assert type(model[0]) is nn.Embedding and torch.equal(model[0](IDS), rows)
    assert all(each.requires_grad for each in model.parameters())


def untied(model):
    model[1].weight = nn.Parameter(torch.randn(50, 70))
    return {}


def with_outliers(model):
    halfway = (4 * torch.randn(50, 70)).round() + 0.5
    model[0].weight.data.copy_(halfway.fill_diagonal_(127))
    return {}


@pytest.mark.parametrize(
    "change",
    [untied, with_outliers, lambda _: {"exclude": "0"}, lambda m: setattr(m[0], "max_norm", 99.0)],
)
def test_other_tables_keep_their_floats(change):
    model = tied()
    options = change(model) or {}
    table = model[0].weight.detach().clone()
    sk.freeze(model, **OPTIONS, **options)
    assert isinstance(model[1], sk.SparseLinear)
    assert type(model[0]) is nn.Embedding and torch.equal(model[0].weight, table)


def test_files_hold_the_codes_once_and_give_the_same_outputs(tmp_path):
    model = sk.freeze(llama(tie_word_embeddings=True), **OPTIONS)
    assert isinstance(model.model.embed_tokens, FrozenEmbedding)
    sk.save(model, tmp_path / "model.safetensors")
    sk.save_pretrained(model, tmp_path / "compact")
    model.save_pretrained(tmp_path / "stock")
    backend = {"backend": OPTIONS["backend"]}
    for loaded in (
        sk.load(llama(tie_word_embeddings=True), tmp_path / "model.safetensors", **backend),
        sk.load(
            sk.freeze(llama(tie_word_embeddings=True), **OPTIONS), tmp_path / "model.safetensors"
        ),
        sk.from_pretrained(tmp_path / "compact", **backend),
        sk.convert(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock"), **OPTIONS
        ),
    ):
        with torch.no_grad():
            assert torch.equal(loaded(IDS).logits, model(IDS).logits)
