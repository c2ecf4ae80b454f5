"""transformers' attention between converted layers."""

import copy
import pickle

import pytest
import torch

import sparsekit as sk
from sparsekit.nn.compile import operators

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

ALL_ATTENTION_FUNCTIONS = pytest.importorskip("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1, "eos_token_id": None}
IDS = torch.arange(3, 43).view(2, 20)
MASK = (torch.arange(20) >= torch.tensor([[0], [6]])).long()


def llama(**more):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, pad_token_id=0, **more)
    return transformers.LlamaForCausalLM(config).eval()


def sliding():
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=5)
    return transformers.MistralForCausalLM(config).eval()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).eval()


@pytest.fixture
def attended(monkeypatch):
    seen, attend = [], operators.attend
    monkeypatch.setattr(operators, "attend", lambda *given: seen.append(1) or attend(*given))
    return seen


@pytest.mark.parametrize("make", [llama, sliding, bert])
def test_it_runs_on_our_kernels_with_the_same_results(make, attended):
    stock = make()
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    with torch.no_grad():
        for model in (ours, pickle.loads(pickle.dumps(ours))):
            for mask in (None, MASK):
                found, expected = (m(IDS, attention_mask=mask).logits for m in (model, stock))
                torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert (len(attended), ours.config._attn_implementation) == (8, "sdpa")
        sk.restore(ours)(IDS)
    assert len(attended) == 8
    assert all(getattr(each, "config", ours.config) is ours.config for each in ours.modules())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_writes_the_same_tokens(cache, attended):
    stock = llama()
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    settings = {"attention_mask": MASK, "max_new_tokens": 5, "cache_implementation": cache}
    assert torch.equal(ours.generate(IDS, **settings), stock.generate(IDS, **settings))
    assert len(attended) == 10


def is_sdpa(config):
    return config._attn_implementation == "sdpa"


class Asking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.layer = llama().config, torch.nn.Linear(16, 16)

    def asks(self):
        return is_sdpa(self.config)

    def forward(self):
        return ALL_ATTENTION_FUNCTIONS, self.asks()


def test_a_module_whose_helpers_ask_for_sdpa_is_left():
    assert sk.convert(Asking(), backend="numba")()[1]


def test_training_dropout_and_another_choice_are_left_to_transformers(attended):
    ours = sk.convert(llama(attention_dropout=0.5), backend="numba")
    ours(IDS, labels=IDS).loss.backward()
    assert ours.model.layers[0].self_attn.k_proj.weight.grad.any()
    with torch.no_grad():
        assert not torch.equal(ours.train()(IDS).logits, ours(IDS).logits)
        ours.eval().set_attn_implementation("eager")
        assert ours(IDS, output_attentions=True).attentions[0].shape == (2, 2, 20, 20)
    assert attended == []
