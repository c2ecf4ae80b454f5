"""--quantize int8, and dense int8 as the alternative in every report."""

import copy
import json

import pytest
import torch

import sparsekit as sk
from sparsekit.weights.synthetic import pruned

from ..helpers import INT8_BACKENDS, mlp
from ..nn.layers.test_transformers import IDS, MODELS, transformers

pytestmark = [
    pytest.mark.usefixtures("fixed_prices"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture
def gpt2(tmp_path):
    model = MODELS["gpt2"][0](transformers).eval()
    model.save_pretrained(tmp_path / "gpt2")
    return model, tmp_path / "gpt2"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("flag", ["", "--quantize int8"])
@pytest.mark.slow
def test_bench_times_dense_int8_beside_the_choice(command, flag, dtype):
    line = f"bench --shape 64x64 --sparsity 0.7 --rows 3 --dtype {dtype} {flag}"
    status, out, _ = command(line)
    assert status == 0
    assert "vs dense int8" in out
    assert max(map(len, out.splitlines())) <= 100
    (result,) = json.loads(command(f"{line} --json")[1])["results"]
    names = {each["backend"] for each in result["backends"]}
    assert names & set(INT8_BACKENDS) == (set(INT8_BACKENDS) if flag else set())
    assert ("int8" in result["chosen"]) == bool(flag)
    assert "int8" not in result["best_dense"]
    for each in result["backends"]:
        assert each["speedup_over_dense_int8"] == result["dense_int8_seconds"] / each["seconds"]


def test_explain_gives_zeros_credit_only_for_their_own_gain():
    unpruned, sparse = (
        sk.explain(mlp(share), quantize="int8").to_dict()["totals"][0] for share in (0, 0.9)
    )
    assert unpruned["speedup"] > 1.2
    assert unpruned["speedup_over_dense_int8"] == unpruned["from_sparsity"] == 1
    assert 1.3 < sparse["speedup_over_dense_int8"] < sparse["speedup"] / 1.2


def test_explain_names_the_alternative_to_floats_where_there_is_one():
    weight = pruned((256, 256), 0.5)
    assert sk.explain(weight).to_dict()["plans"][0]["speedup_over_dense_int8"] < 1
    assert "dense int8" in str(sk.explain(weight))
    assert "dense int8" in str(sk.explain(mlp(0.5)))
    assert "int8" not in str(sk.explain(mlp(0.5).double()))


def test_a_folder_is_explained_as_its_model_is(command, gpt2):
    model, folder = gpt2
    of_folder = json.loads(command("explain --json --quantize int8", folder)[1])
    of_model = sk.explain(model, quantize="int8").to_dict()
    for facts in (of_folder, of_model):
        assert {(each["status"], each["quantize"]) for each in facts["layers"]} == {
            ("to convert", "int8")
        }
        assert "quantize='int8'" in facts["code"]
        assert any(note.startswith("lm_head gets a weight") for note in facts["notes"])
    assert of_folder["nbytes"] == of_model["nbytes"]
    assert "masks were not applied" not in command("explain --quantize int8", folder)[1]


def test_compress_rounds_what_convert_would_and_a_second_pass_keeps_it(command, gpt2, tmp_path):
    (model, folder), once, twice = gpt2, tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    status, out, _ = command("compress --quantize int8", folder, once)
    assert status == 0
    assert "transformer.h.*.mlp.c_fc.weight" in out
    assert "wte" not in out
    assert command("compress", once, twice)[0] == 0
    assert twice.stat().st_size == once.stat().st_size
    expected = sk.convert(copy.deepcopy(model), quantize="int8", exclude="lm_head")
    assert torch.equal(sk.load(model, twice)(IDS).logits, expected(IDS).logits)
    layers = json.loads(command("explain --json", twice)[1])["layers"]
    assert sum(each["quantize"] == "int8" for each in layers) == 8


def test_compress_refuses_to_round_into_plain_safetensors(command, gpt2, tmp_path):
    target = tmp_path / "a.safetensors"
    status, _, error = command("compress --expand --quantize int8", gpt2[1], target)
    assert (status, target.exists()) == (2, False)
    assert "leave out --expand" in error
