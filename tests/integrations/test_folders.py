"""`save_pretrained` and `from_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import sparsekit as sk
from sparsekit.files.compact import encodings
from sparsekit.files.rewriting import rewrite
from sparsekit.nn.convert import decide
from sparsekit.nn.tensor import aliases

from ..helpers import converted_names, run_python
from ..nn.layers.test_transformers import IDS, MODELS, generate, prune, run, transformers, twins
from ..report.test_whole_model import tiny

pytestmark = [
    pytest.mark.usefixtures("fixed_prices"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.slow
def test_a_converted_model_comes_back_as_it_was(name, quantize, tmp_path):
    ours = twins(name, quantize=quantize)[1].train()
    if ours.can_generate():
        ours.generation_config.max_new_tokens = 3
    sk.save_pretrained(ours, tmp_path / "new" / "folder")
    loaded = sk.from_pretrained(tmp_path / "new" / "folder", backend="numba")
    assert (type(loaded), converted_names(loaded)) == (type(ours), converted_names(ours))
    assert not any(module.training for module in loaded.modules())
    torch.testing.assert_close(run(loaded).logits, run(ours.eval()).logits)
    if ours.can_generate():
        assert loaded.generation_config.max_new_tokens == 3
        assert torch.equal(generate(loaded), generate(ours))


INPUTS = {
    "pixel_values": {"pixel_values": torch.ones(1, 3, 224, 224)},
    "input_ids": {"input_ids": IDS},
    "input_features": {"input_features": torch.ones(1, 80, 3000), "decoder_input_ids": IDS[:1]},
}


@pytest.mark.filterwarnings("ignore:most of the pruned weights")
@pytest.mark.parametrize("name", ["falcon", "vit", "mixtral", "gpt2", "resnet", "whisper"])
@pytest.mark.slow
def test_an_ordinary_checkpoint_is_renamed_as_transformers_would(name, tmp_path):
    model = prune(tiny(name), 0.9)
    model.save_pretrained(tmp_path, max_shard_size="200kB")
    loaded, batch = sk.from_pretrained(tmp_path, backend="numba"), INPUTS[model.main_input_name]
    assert converted_names(loaded)
    torch.testing.assert_close(loaded(**batch)[0], model(**batch)[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()))


def test_another_class_takes_the_body_and_nothing_is_made_up(tmp_path):
    model = twins("llama")[0]
    model.save_pretrained(tmp_path)
    for cls in (transformers.AutoModel, transformers.LlamaModel):
        body = sk.from_pretrained(tmp_path, cls, backend="numba")
        torch.testing.assert_close(body(IDS)[0], model.model(IDS)[0])
    with pytest.raises(ValueError, match=r"it lacks 'score\.weight'"):
        sk.from_pretrained(tmp_path, transformers.LlamaForSequenceClassification)


def test_a_compressed_tensors_checkpoint(tmp_path):
    model = twins("llama")[0]
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if name.endswith("proj.weight")]:
        weight, module = state.pop(name), name.removesuffix(".weight")
        parts = encodings.encode(weight)[1]
        state[f"{module}.compressed"], state[f"{module}.bitmask"] = parts["values"], parts["mask"]
        state[f"{module}.shape"] = torch.tensor(weight.shape)
    save_file(state, tmp_path / "model.safetensors")
    settings = {
        "quant_method": "compressed-tensors",
        "sparsity_config": {"format": "sparse-bitmask"},
    }
    change_config(tmp_path, quantization_config=settings)
    loaded = sk.from_pretrained(tmp_path, backend="numba")
    torch.testing.assert_close(run(loaded).logits, run(model).logits)
    assert not hasattr(loaded.config, "quantization_config")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("save", [sk.save_pretrained, transformers.PreTrainedModel.save_pretrained])
def test_one_weight_is_dense_at_a_time_and_what_stays_dense_is_mapped(save, tmp_path, monkeypatch):
    save(twins("gpt2")[0], tmp_path)
    alive, plan_layer, most = torch.utils.weak.WeakIdKeyDictionary(), decide.plan_layer, []

    def spy(site, values, options):
        alive[values] = site.name
        most.append(len(alive))
        return plan_layer(site, values, options)

    monkeypatch.setattr(decide, "plan_layer", spy)
    assert (
        sk.from_pretrained(tmp_path, backend="numba", dtype=torch.bfloat16).dtype is torch.bfloat16
    )
    loaded = sk.from_pretrained(tmp_path, backend="numba")
    assert (max(most), len(most)) == (1, 16)
    assert aliases.is_foreign(loaded.transformer.wte.weight)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_a_folder_can_be_saved_over_while_it_is_mapped(tmp_path):
    sk.save_pretrained(twins("gpt2")[0], tmp_path)
    expected = run(loaded := sk.from_pretrained(tmp_path, backend="numba")).logits
    sk.save_pretrained(loaded, tmp_path)
    for model in (loaded, sk.from_pretrained(tmp_path, backend="numba")):
        torch.testing.assert_close(run(model).logits, expected)


def test_an_example_plans_it(tmp_path):
    sk.save_pretrained(twins("llama")[0], tmp_path)
    loaded = sk.from_pretrained(tmp_path, backend="numba", example={"input_ids": IDS})
    assert loaded.model.layers[0].mlp.up_proj._options.rows == (IDS.numel(),)


@pytest.mark.parametrize("name", ["model.safetensors", "any.safetensors"])
def test_a_checkpoint_that_was_compressed_is_renamed_too(name, tmp_path):
    (model := prune(tiny("mixtral"), 0.9).eval()).save_pretrained(tmp_path)
    source, target = tmp_path / "model.safetensors", tmp_path / name
    rewrite(str(source), target, expand=False, overwrite=True)
    if source != target:
        source.unlink()
    with pytest.raises((OSError, RuntimeError)):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded = sk.from_pretrained(tmp_path, backend="numba")
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_a_folder_with_other_weights_is_not_written_to(tmp_path):
    (model := twins("llama")[0]).save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="has other weights"):
        sk.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="it is a file"):
        sk.save_pretrained(model, tmp_path / "config.json")
    with pytest.raises(TypeError, match=r"use sparsekit\.save"):
        sk.save_pretrained(torch.nn.Linear(2, 2), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "it lacks 'model.layers.2"),
        ({"intermediate_size": 64}, "mismatched"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"architectures": ["Mine"]}, "no class 'Mine'; pass the class as `cls`"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        (
            {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
            "no code of a model's own",
        ),
    ],
)
def test_a_config_that_does_not_fit_is_an_error_and_no_code_is_run(tmp_path, changes, message):
    sk.save_pretrained(twins("llama")[0], tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it was run')")
    change_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        sk.from_pretrained(tmp_path)


def test_another_librarys_quantization_is_refused(tmp_path):
    twins("llama")[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantize='int8'"):
        sk.from_pretrained(tmp_path, quantization_config={"quant_method": "bitsandbytes"})


def test_other_faults_of_a_folder_are_named(tmp_path):
    sk.save_pretrained(twins("llama")[0], tmp_path)
    content = bytearray((path := tmp_path / "sparsekit.safetensors").read_bytes())
    for at in (len(content) // 4, -9):  # in a table, and in a layer's weight
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at:][1:])
        with pytest.raises(ValueError, match="checksum"):
            sk.from_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"no config\.json"):
        sk.from_pretrained(tmp_path)


def test_code_of_the_folder_s_own_is_run_only_if_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", tmp_path / "cache")
    monkeypatch.syspath_prepend(tmp_path / "cache")
    sk.save_pretrained(twins("llama")[0], tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\nclass Own(transformers.LlamaForCausalLM): ..."
    )
    change_config(tmp_path, architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    for trusts, name in [(None, "LlamaForCausalLM"), (True, "Own")]:
        cls = None if trusts else transformers.AutoModelForCausalLM
        loaded = sk.from_pretrained(tmp_path, cls, backend="numba", trust_remote_code=trusts)
        assert type(loaded).__name__ == name and converted_names(loaded)
    mapping = transformers.AutoModelForCausalLM._model_mapping._extra_content
    assert transformers.LlamaConfig not in mapping


def test_transformers_arguments_are_passed_on(tmp_path):
    sk.save_pretrained(twins("llama")[0], tmp_path / "inside")
    given = {"dtype": "bfloat16", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    given |= {"subfolder": "inside", "revision": "main", "cache_dir": tmp_path, "device_map": "cpu"}
    loaded, info = sk.from_pretrained(tmp_path, quantize="int8", output_loading_info=True, **given)
    assert {each.dtype for each in loaded.parameters()} == {torch.bfloat16}
    assert (loaded.config._attn_implementation, loaded.config.rms_norm_eps) == ("eager", 0.5)
    assert "int8" in loaded.lm_head.plan(1).backend and not info["missing_keys"]


def test_a_weight_that_is_made_up_is_an_error_only_if_the_output_depends_on_it(tmp_path):
    model = twins("bert")[0]
    model.save_pretrained(tmp_path)
    body, info = sk.from_pretrained(
        tmp_path, transformers.BertModel, quantize="int8", output_loading_info=True
    )
    assert (
        "pooler.dense.weight" in info["missing_keys"] and body(IDS).pooler_output.isfinite().all()
    )
    with pytest.raises(ValueError, match=r"it lacks 'bert\.pooler.*would make up"):
        sk.from_pretrained(tmp_path, transformers.BertForNextSentencePrediction)


@pytest.mark.slow
def test_a_wider_tensor_keeps_its_dtype_unless_another_is_asked_for(tmp_path):
    model = twins("llama")[0].bfloat16()
    model.lm_head.float().weight.data += 1e-4
    model.model.norm.float()
    sk.save_pretrained(model, tmp_path)
    loaded = sk.from_pretrained(tmp_path, backend="numba")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    loaded = sk.from_pretrained(tmp_path, backend="numba", dtype=torch.float16)
    assert {each.dtype for each in loaded.parameters()} == {torch.float16}


def with_adapter(model):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize(
    "spoil",
    [
        with_adapter,
        lambda model: setattr(model, "lm_head", torch.nn.Linear(32, 5)),
        lambda model: model.model.layers.pop(1),
        lambda model: setattr(model.config, "note", object()),
        lambda model: setattr(model.generation_config, "max_new_tokens", -1),
    ],
    ids=["adapter", "head", "layer", "config", "generation"],
)
@pytest.mark.slow
def test_a_model_that_would_not_load_is_refused_and_the_earlier_save_is_kept(spoil, tmp_path):
    sk.save_pretrained(model := twins("llama")[0], tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    spoil(model)
    with pytest.raises(sk.SparsekitError, match="could not be"):
        sk.save_pretrained(model, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_with_live_masks_is_saved(tmp_path):
    model = twins("llama")[0]
    torch.nn.utils.prune.random_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    sk.save_pretrained(model, tmp_path)
    torch.testing.assert_close(
        run(sk.from_pretrained(tmp_path, backend="numba")).logits, run(model).logits
    )


@pytest.mark.slow
def test_without_transformers_it_says_what_to_install():
    run_python("""
        import sys, pytest, sparsekit as sk
        sys.modules["transformers"] = None
        with pytest.raises(sk.UnsupportedError, match="`transformers` extra"):
            sk.from_pretrained(".")
    """)


def test_what_transformers_keeps_in_float32_is_kept_so(tmp_path):
    twins("t5")[0].half().save_pretrained(tmp_path)
    stock = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path)
    found, expected = (
        {name: each.dtype for name, each in model.named_parameters()}
        for model in (sk.from_pretrained(tmp_path, backend="numba"), stock)
    )
    assert found == expected
    assert set(found.values()) == {torch.float16, torch.float32}
