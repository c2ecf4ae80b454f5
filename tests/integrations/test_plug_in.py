"""transformers' own `from_pretrained`, and what is built on it, on a compact folder."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import sparsekit as sk

from ..cli.test_prune import tokenizer
from ..helpers import converted_names, run_python
from ..nn.layers.test_transformers import IDS, SIZES, run, transformers, twins

pytestmark = [
    pytest.mark.usefixtures("fixed_prices"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
Auto = transformers.AutoModelForCausalLM


@pytest.fixture
def saved(tmp_path):
    """A model in int8, whose folder is `tmp_path`."""
    sk.save_pretrained(model := twins("gpt2", quantize="int8")[1], tmp_path)
    return model


def test_it_opens_as_an_ordinary_converted_model(saved, tmp_path):
    loaded = Auto.from_pretrained(tmp_path)
    assert converted_names(loaded) == converted_names(saved)
    assert torch.equal(run(loaded).logits, run(saved).logits)
    assert not {"quantization_config", "transformers_weights"} & loaded.config.to_dict().keys()
    sk.restore(loaded).half().save_pretrained(tmp_path / "stock")
    assert converted_names(Auto.from_pretrained(tmp_path / "stock")) == []


def test_another_class_takes_the_body(saved, tmp_path):
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert len(converted_names(body)) == 8 and torch.equal(body(IDS)[0], saved.transformer(IDS)[0])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert classifier.score.weight.requires_grad


def test_a_pipeline_opens_it(saved, tmp_path):
    tokenizer().save_pretrained(tmp_path)
    pipeline = transformers.pipeline("text-generation", str(tmp_path))
    assert converted_names(pipeline.model) and pipeline("w1 w2", max_new_tokens=2)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_finds_it_as_an_adapter_s_base(saved, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["c_attn"], init_lora_weights=False
    )
    tuned = peft.get_peft_model(Auto.from_pretrained(tmp_path), lora).eval()
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    for load in (
        peft.AutoPeftModelForCausalLM.from_pretrained,
        Auto.from_pretrained,
        sk.from_pretrained,
    ):
        loaded = load(adapter)
        assert converted_names(loaded)
        torch.testing.assert_close(run(loaded).logits, run(tuned).logits)


def test_a_part_of_a_model_takes_its_own_config(tmp_path):
    text = SIZES | {
        "intermediate_size": 48,
        "hidden_act": "relu",
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    sk.save_pretrained(sk.convert(model.eval(), quantize="int8"), tmp_path)
    part = transformers.CLIPTextModel.from_pretrained(tmp_path)
    assert len(converted_names(part)) == 12
    assert torch.equal(part(IDS)[0], model.text_model(IDS)[0])


def test_tensors_that_the_config_ties_and_the_file_parts_stay_apart(tmp_path):
    twins("t5")[0].save_pretrained(tmp_path)
    state = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    state["decoder.embed_tokens.weight"] = torch.randn_like(state["shared.weight"])
    save_file(state, tmp_path / "model.safetensors")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    sk.save_pretrained(ours := sk.from_pretrained(tmp_path, backend="numba"), tmp_path / "again")
    for model in (ours, sk.from_pretrained(tmp_path / "again", backend="numba")):
        torch.testing.assert_close(run(model).logits, run(stock).logits, atol=1e-4, rtol=1e-4)


def test_buffers_are_worked_out_from_the_config(tmp_path):
    sk.save_pretrained(model := twins("llama", quantize="int8")[1], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "linear", "factor": 4.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = Auto.from_pretrained(tmp_path).model.rotary_emb.inv_freq
    torch.testing.assert_close(found, model.model.rotary_emb.inv_freq / 4)


@pytest.mark.slow
def test_it_needs_only_the_import_in_either_order_and_fails_loudly_without(saved, tmp_path):
    load = (
        f"transformers.AutoModel.from_pretrained({str(tmp_path)!r}, ignore_mismatched_sizes=True)"
    )
    run_python(f"""
        import sys, sparsekit
        assert not {{"transformers", "torch"}} & set(sys.modules)
        import transformers
        assert "int8" in {load}.h[0].mlp.c_fc.plan(1).backend
    """)
    run_python(f"""
        import pytest, transformers
        with pytest.raises(OSError, match="no file named"):
            {load}
        import sparsekit
        assert "int8" in {load}.h[0].mlp.c_fc.plan(1).backend
    """)


@pytest.fixture(scope="module")
def sweep():
    path = Path(__file__).parents[2] / "experiments" / "architectures.py"
    spec = importlib.util.spec_from_file_location("architectures", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


AWKWARD = "mamba2 gpt_neox t5 bart albert vit wav2vec2 mixtral gpt_oss qwen3_moe deberta-v2 xlnet"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", AWKWARD.split())
def test_awkward_architectures_load_as_in_transformers(kind, sweep):
    assert sweep.outcome(kind) == ("the same", "")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:no layer was converted")
def test_an_auto_class_obeys_dtype(stored, tmp_path):
    sk.save_pretrained(twins("gpt2")[0].to(stored), tmp_path)
    for model in (
        Auto.from_pretrained(tmp_path, dtype=torch.float16),
        sk.from_pretrained(tmp_path, Auto, dtype=torch.float16),
    ):
        assert {each.dtype for each in model.parameters()} == {torch.float16}


@pytest.mark.filterwarnings("ignore:no layer was converted")
def test_a_new_model_of_its_config_is_saved_and_loaded_as_any(saved, tmp_path):
    new = Auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    new.save_pretrained(tmp_path / "new")
    for load in (Auto.from_pretrained, sk.from_pretrained):
        torch.testing.assert_close(run(load(tmp_path / "new")).logits, run(new).logits)
