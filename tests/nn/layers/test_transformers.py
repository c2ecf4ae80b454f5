"""Hugging Face models, with tiny random configurations."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.nn.layers import kinds

from ...helpers import assert_sparse, converted_names

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
MODELS = {  # and how many layers are converted
    "llama": (lambda t: t.LlamaForCausalLM(t.LlamaConfig(**SIZES, intermediate_size=48)), 15),
    "bert": (lambda t: t.BertForMaskedLM(t.BertConfig(**SIZES, intermediate_size=48)), 13),
    "gpt2": (lambda t: t.GPT2LMHeadModel(t.GPT2Config(**SIZES, **TOKENS)), 8),
    "t5": (
        lambda t: t.T5ForConditionalGeneration(
            t.T5Config(
                vocab_size=96,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=0,
            )
        ),
        32,
    ),
}
IDS = torch.arange(3, 17).view(2, 7)


def prune(model, sparsity=0.6):
    for module in model.modules():
        if kinds.is_layer(module) and module is not model.get_output_embeddings():
            size = module.weight.abs()
            module.weight.data[size < size.flatten().quantile(sparsity)] = 0
    return model.eval()


def twins(name, **options):
    model = prune(MODELS[name][0](transformers))
    return model, sk.convert(copy.deepcopy(model), backend="numba", **options)


def run(model):
    return model(input_ids=IDS, labels=IDS)


def generate(model):
    mask = torch.ones_like(IDS)
    return model.generate(input_ids=IDS, attention_mask=mask, max_new_tokens=6, do_sample=False)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_outputs_gradients_and_generated_text_are_the_same(name):
    model, ours = twins(name)
    for each in (model, ours):
        run(each).loss.backward()
    torch.testing.assert_close(run(ours).logits, run(model).logits)
    torch.testing.assert_close(
        *({key: value.grad for key, value in each.named_parameters()} for each in (ours, model))
    )
    if name != "bert":
        assert torch.equal(generate(ours), generate(model))
    assert_sparse(ours, MODELS[name][1])
    assert max(map(len, str(sk.explain(ours)).splitlines())) <= 100


@pytest.mark.parametrize("name", MODELS)
def test_save_pretrained_and_restore_give_the_stock_model_back(name, tmp_path):
    model, ours = twins(name)
    ours.save_pretrained(tmp_path)
    assert_sparse(ours, MODELS[name][1])
    copies = [type(model).from_pretrained(tmp_path), pickle.loads(pickle.dumps(ours))]
    for other in [*copies, sk.restore(ours)]:
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(model)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_made_on_the_meta_device_is_loaded_whole(name, tmp_path):
    model, ours = twins(name)
    sk.save(ours, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = MODELS[name][0](transformers)
    loaded = sk.load(empty, tmp_path / "model.safetensors", backend="numba").eval()
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # the same ties
    torch.testing.assert_close(run(loaded).logits, run(model).logits)
    assert_sparse(loaded, MODELS[name][1])


def test_conv1d_sees_writes_and_compiles():
    model, ours = (each.transformer.h[0].mlp for each in twins("gpt2"))
    x = torch.randn(3, 32, requires_grad=True)
    held = [each.c_fc.weight.data for each in (model, ours)]
    for _ in range(2):
        for alias in held:
            alias[:, 5] += 1
        torch.testing.assert_close(ours(x), model(x))
    del held, alias
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        torch.autograd.grad(compiled(x).sum(), [x, *ours.parameters()]),
        torch.autograd.grad(model(x).sum(), [x, *model.parameters()]),
    )
    assert_sparse(ours, 2)
    torch.testing.assert_close(ours.c_fc.to_linear()(x), model.c_fc(x))
    assert sk.explain(model.c_fc).to_dict()["structure"]["shape"] == [128, 32]


@pytest.mark.parametrize(("name", "target"), [("llama", "q_proj"), ("gpt2", "c_proj")])
def test_lora_trains_over_converted_layers_and_merges(name, target):
    peft, adapted = pytest.importorskip("peft"), []
    for model in twins(name):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=[target], fan_in_fan_out=name == "gpt2")
        adapted.append(lora := peft.get_peft_model(model, config).eval())
        optimiser, first = torch.optim.SGD(lora.parameters(), 0.5), run(lora).loss
        for _ in range(3):
            optimiser.zero_grad()
            run(lora).loss.backward()
            optimiser.step()
        assert run(lora).loss < first
    expected = run(adapted[0]).logits
    torch.testing.assert_close(run(adapted[1]).logits, expected)
    assert_sparse(adapted[1], MODELS[name][1])
    with pytest.warns(sk.SparsekitWarning, match="left a layer dense") as caught:
        torch.testing.assert_close(run(adapted[1].merge_and_unload()).logits, expected)
    assert len(caught) == 1


@pytest.mark.download
@pytest.mark.slow
def test_a_real_model_with_default_options():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data[module.weight.abs() < 0.15] = 0
    with torch.no_grad():
        logits, text = run(model).logits, generate(model)
        sk.convert(model, rows=[2, 14])
        torch.testing.assert_close(run(model).logits, logits, atol=2e-3, rtol=1e-3)
    assert torch.equal(generate(model), text)
    assert len(converted_names(model)) == 30 * 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
