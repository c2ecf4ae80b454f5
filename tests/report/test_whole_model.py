"""What a report says of the whole model, with an example and without."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.host import timing
from sparsekit.nn.layers.mixins import SparseLayer
from sparsekit.report.explain import time_model

from ..helpers import converted_names, mlp, pruned_like
from ..nn.convert.test_example import Busy, X, generators
from .test_model import words

pytestmark = pytest.mark.usefixtures("fixed_prices")


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "MOST_PASSES", 1)


class Timed(nn.Module):
    """On its own clock, a stock layer takes 8 ms, a converted one 2, and the rest of a pass 6."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.layers, now = mlp(), [0.0]
        monkeypatch.setattr(time_model, "Timer", lambda: timing.Timer(clock=lambda: now[0]))

        def spend(module, _):
            is_layer, is_sparse = isinstance(module, nn.Linear), isinstance(module, SparseLayer)
            now[0] += 0.002 if is_sparse else 0.008 if is_layer else 0.006

        for module in [self, *self.layers[::2]]:
            module.register_forward_pre_hook(spend)

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("is_converted", [False, True])
def test_it_opens_with_the_whole_model_s_milliseconds(monkeypatch, is_converted):
    model, x = Timed(monkeypatch), torch.ones(5, 256)
    if is_converted:
        sk.convert(model)
    report = sk.explain(model, example=x)
    assert words(report).startswith(
        ("This model is converted" if is_converted else "Convert this model")
        + ": the whole of it runs at 2.50x the speed of stock PyTorch on this example, 12.0 ms in "
        "place of 30.0 ms."
    )
    assert "embeddings aside, and 80% of its time in stock PyTorch. Both forms were" in words(
        report
    )
    assert "layers.* (3) 256x256 95.0% 5 80.0% 4.00x" in words(report)
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert len(converted_names(model)) == 3 * is_converted


def test_with_no_room_for_two_forms_the_other_one_is_predicted(monkeypatch):
    monkeypatch.setattr(time_model.machine, "memory_bytes", lambda: 1000)
    report = sk.explain(Timed(monkeypatch), example=torch.ones(5, 256))
    facts = report.to_dict()
    expected = 0.006 + 0.024 / facts["totals"][0]["speedup"]
    assert facts["whole_model"]["seconds"] == pytest.approx(expected, rel=0.01)
    assert "the other is predicted" in words(report)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"keep_pattern": True}])
def test_timing_leaves_the_model_as_it_was(options):
    model = Busy()
    prune.identity(model.tokens, "weight")
    model(X.clone()).sum().backward()
    state, drawn, before = copy.deepcopy(model.state_dict()), generators(), list(model.parameters())
    facts = sk.explain(model, example=X, **options).to_dict()
    assert (generators(), model.calls, converted_names(model)) == (drawn, 1, [])
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert model.tokens.weight_orig.grad is not None
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    shown = {each["name"]: [plan["rows"] for plan in each["plans"]] for each in facts["layers"]}
    assert (shown["image"], shown["pooled"], shown["spare"]) == ([75], [3], [])


def test_without_an_example_it_gives_the_share_that_it_covers():
    model = nn.ModuleDict({"mlp": mlp(), "table": nn.Embedding(9999, 256)})
    model["grouped"] = nn.Conv2d(512, 512, 3, groups=4)
    model.grouped.weight.data = pruned_like(model.grouped.weight, 0.9)
    report = sk.explain(model)
    assert report.to_dict()["whole_model"] == {"covered": 0.25}
    assert "Converting covers 25% of this model's weights" in words(report)


def test_an_example_needs_a_model(tmp_path):
    with pytest.raises(ValueError, match="needs a model to run it"):
        sk.explain(tmp_path, example=X)


def tiny(name):
    t = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    return {
        "falcon": lambda: t.FalconForCausalLM(t.FalconConfig(vocab_size=99, **sizes)),
        "vit": lambda: t.ViTForImageClassification(t.ViTConfig(**sizes, intermediate_size=512)),
        "mixtral": lambda: t.MixtralForCausalLM(
            t.MixtralConfig(vocab_size=99, num_key_value_heads=2, intermediate_size=512, **sizes)
        ),
        "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(vocab_size=99, **sizes, **tokens)),
        "resnet": lambda: t.ResNetModel(t.ResNetConfig(hidden_sizes=[64, 256], depths=[1, 1])),
        "convnext": lambda: t.ConvNextModel(t.ConvNextConfig(num_stages=1, depths=[1])),
        "whisper": lambda: t.WhisperForConditionalGeneration(
            t.WhisperConfig(
                vocab_size=99, d_model=64, encoder_layers=1, decoder_layers=1, **heads, **tokens
            )
        ),
    }[name]()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    "name", ["falcon", "vit", "mixtral", "gpt2", "resnet", "convnext", "whisper"]
)
@pytest.mark.slow
def test_a_folder_and_its_model_agree(name, quantize, tmp_path):
    model = tiny(name)
    for weight in model.parameters():
        weight.data *= torch.rand(weight.shape) < 0.1
    model.save_pretrained(tmp_path)
    found, live = (sk.explain(each, quantize=quantize).to_dict() for each in (tmp_path, model))
    outcomes = [
        [
            (each["name"], each["status"], each["reason"], each.get("nbytes"))
            for each in facts["layers"]
        ]
        for facts in (found, live)
    ]
    assert outcomes[0] == outcomes[1]
    assert (found["whole_model"], found["left_out"]) == (live["whole_model"], live["left_out"])
    assert found["totals"] == [pytest.approx(total) for total in live["totals"]]
    assert not found["from_names"]


def test_a_folder_whose_model_cannot_be_built_is_told_by_names(tmp_path):
    pytest.importorskip("transformers")
    torch.save(mlp().state_dict(), tmp_path / "pytorch_model.bin")
    for config, cause in [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "no code of a model's"),
        ({"model_type": "bert", "num_hidden_layers": 1}, "no weight of the right shape"),
        ({"model_type": "bert", "hidden_size": -1}, "cannot build"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        facts = sk.explain(tmp_path).to_dict()
        assert (len(facts["layers"]), facts["from_names"]) == (3, True)
        assert cause in facts["notes"][0]
