import copy
import json
import math

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.host import timing
from sparsekit.report.compare import comparison

from ..helpers import mlp
from .test_model import words

pytestmark = pytest.mark.usefixtures("fixed_prices")


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "MOST_PASSES", 1)


class Giving(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, x=None, attention_mask=None, decoder_attention_mask=None):
        return self.result


def figures(expected, found, batch=()):
    return sk.compare(Giving(expected), Giving(found), [batch]).to_dict()


def test_the_figures_for_logits_are_right_and_padding_has_none():
    expected = torch.tensor([[[0.5, 0.5, 0], [0.8, 0.2, 0], [0.9, 0.1, 0]]]).log()
    found = torch.tensor([[[0.5, 0.5, 0], [0.4, 0.6, 0], [math.nan, 1, 1]]]).log()
    facts = figures(
        {"logits": expected}, {"logits": found}, {"attention_mask": torch.tensor([[1, 1, 0]])}
    )
    divergence = (0.8 * math.log(2) + 0.2 * math.log(1 / 3)) / 2
    assert (facts["rows"], facts["top1_agreement"]) == (2, 0.5)
    assert facts["kl_divergence"] == pytest.approx(divergence, rel=1e-5)
    size = expected[0, :2, :2].norm()
    assert facts["relative_error"] == pytest.approx(math.hypot(math.log(2), math.log(3)) / size)


def test_other_outputs_get_an_error_and_a_cosine():
    expected, found = torch.tensor([[3.0, 4], [0, 0]]), torch.tensor([[4.0, 3], [0, 0]])
    facts = figures((None, expected), (None, found))
    assert (facts["cosine"], facts["relative_error"]) == pytest.approx((0.98, 2**0.5 / 5))
    assert (facts["kl_divergence"], facts["top1_agreement"]) == (None, None)


def test_outputs_that_are_not_finite_are_said_to_be():
    report = sk.compare(Giving(torch.ones(2, 2)), Giving(torch.full((2, 2), math.nan)), [()])
    assert "cosine not finite" in words(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_it_times_both_in_turns_and_weighs_them(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(comparison, "Timer", lambda: timing.Timer(clock=lambda: now[0]))
    reference = nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(), mlp())
    model = sk.convert(copy.deepcopy(reference))
    for each, seconds in [(reference, 0.6), (model, 0.2)]:

        def spend(*_, seconds=seconds):
            now[0] += seconds
            order.append(seconds)

        each.register_forward_hook(spend)
    report = sk.compare(reference, model, [torch.randn(4, 256)])
    facts = report.to_dict()
    assert order == [0.6, 0.2] * (len(order) // 2)
    assert words(report).startswith("The model runs at 3.00x the speed of the reference")
    assert "No labels were used" in words(report)
    assert facts["reference"]["nbytes"] == sum(t.nbytes for t in reference.state_dict().values())
    assert facts["model"]["nbytes"] < facts["reference"]["nbytes"] / 5
    assert (facts["output"], facts["top1_agreement"]) == ("logits", 1)  # a linear layer's result
    assert facts["relative_error"] < 1e-5
    assert (reference.training, reference[0].num_batches_tracked) == (True, 0)


def test_what_cannot_be_compared_gets_a_message():
    with pytest.raises(ValueError, match=r"shape \(3,\), and the reference \(2,\)"):
        figures(torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match="no tensor of floats"):
        figures("text", "text")
    with pytest.raises(TypeError, match="compare got a str"):
        sk.compare("model", mlp(), [()])


def test_a_lone_logit_is_judged_by_more_than_its_sign():
    expected, found = torch.tensor([[3.0], [4.0]]), torch.tensor([[4.0], [3.0]])
    facts = figures({"logits": expected}, {"logits": found})
    yes = torch.distributions.Bernoulli
    divergence = torch.distributions.kl_divergence(yes(logits=expected), yes(logits=found)).mean()
    assert (facts["cosine"], facts["kl_divergence"]) == pytest.approx(
        (0.96, float(divergence)), rel=1e-4
    )


def test_a_decoder_s_output_is_masked_by_the_decoder_s_mask_alone():
    masks = {"attention_mask": torch.eye(4), "decoder_attention_mask": torch.ones(4, 4).tril()}
    assert figures(*[torch.ones(4, 4, 2)] * 2, masks)["rows"] == 10


@pytest.mark.parametrize("shape", [(64, 10), (64, 5, 10), (64, 10, 3, 3), (64,)], ids=str)
def test_a_part_that_never_varies_does_not_flatter(shape):
    fixed, varying = 100 * torch.randn(shape[1:]) + 100, torch.randn(shape)
    constant, halved = (figures(fixed + varying, fixed + share * varying) for share in (0, 0.5))
    assert constant["cosine"] > 0.999
    assert constant["variance_lost"] == pytest.approx(1, abs=0.05) and constant["loss"] > 0.95
    assert halved["loss"] == pytest.approx(0.25, abs=0.02)


def test_what_is_lost_of_a_text_s_mean_state_counts():
    tokens, topics = torch.randn(32, 200, 8), 0.3 * torch.randn(32, 1, 8)
    facts = figures({"last_hidden_state": tokens + topics}, {"last_hidden_state": tokens})
    assert facts["cosine"] > 0.9 and facts["loss"] > 0.8


def test_a_shift_of_all_the_logits_is_no_loss():
    logits = torch.randn(32, 3, 5000)
    assert figures({"logits": logits}, {"logits": logits + torch.randn(32, 3, 1)})["loss"] < 1e-6


class Scoring(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return {"logits": self.change(x)}


@pytest.mark.parametrize("width", [1, 2])
def test_scores_must_keep_their_ranks_within_each_batch(width):
    batches = [
        (10 * i + torch.arange(10.0) / 100)[:, None] * torch.arange(2 - width, 2) for i in range(9)
    ]
    facts = sk.compare(Scoring(torch.clone), Scoring(lambda x: x.flip(0)), batches).to_dict()
    assert facts["variance_lost"] < 1e-4 and facts["top1_agreement"] > 0.95
    assert (facts["rank_correlation"], facts["loss"]) == pytest.approx((-1, 2))


def test_data_that_cannot_tell_is_said_to_be():
    same = torch.randn(1, 10).expand(20, 10)
    report = sk.compare(Giving(same), Giving(same.clone()), [()])
    assert "cannot tell a good model from a broken one" in words(report)
    assert (report.to_dict()["output_varies"], report.to_dict()["loss"]) == (False, None)


def test_models_that_share_their_weights_are_refused():
    model, data = mlp(), [torch.randn(4, 256)]
    assigned = mlp()
    assigned.load_state_dict(model.state_dict(), assign=True)
    for other in (model, copy.copy(model), nn.Sequential(model), assigned):
        with pytest.raises(ValueError, match=r"share their weights.*copy\.deepcopy"):
            sk.compare(model, other, data)
    with pytest.raises(ValueError, match="share their weights"):
        sk.compare(sk.convert(model), nn.Sequential(*model), data)


def loss_of(change, broken, batches):
    return sk.compare(Scoring(change), Scoring(broken), batches).to_dict()["loss"]


@pytest.mark.parametrize("shape", [(50, 4, 40), (40,)], ids=["time first", "unbatched"])
def test_a_fixed_part_is_found_whatever_the_axes_are(shape):
    fixed = 30 * torch.randn(shape[0], *[1] * (len(shape) - 1)) * torch.randn(shape[-1])
    batches = [torch.randn(shape) for _ in range(6)]
    assert loss_of(lambda x: fixed + x, lambda x: fixed + 0 * x, batches) > 0.8


def test_neither_a_large_column_nor_masked_scores_hide_the_others():
    x, units = torch.randn(64, 4), torch.tensor([1, 1, 1, 1000])
    assert loss_of(lambda x: x * units, lambda x: x * units * (units > 1), [x]) > 0.7
    x, padded = torch.randn(64, 40), torch.arange(40) > torch.randint(10, 40, (64, 1))
    assert (
        loss_of(
            lambda x: x.masked_fill(padded, -1e4), lambda x: (0 * x).masked_fill(padded, -1e4), [x]
        )
        > 0.9
    )


def test_where_an_answer_ends_counts_too():
    start, end = torch.randn(2, 16, 40)
    both = [{"start_logits": start, "end_logits": each} for each in (end, 0 * end)]
    assert figures(*both)["loss"] > 0.4


def test_what_a_hook_or_a_view_refers_to_is_still_the_model_s():
    class Hooked(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.body, self.features = nn.Identity(), (features := {})
            self.body.register_forward_hook(lambda _, x, y: features.update(y=scale * y))
            self.register_buffer("whole", torch.zeros(2, 9, 20))
            self.part = self.whole[0]

        def forward(self, x):
            self.body(x)
            self.part.copy_(self.features["y"])
            return self.whole.sum(0)

    models = Hooked(1), Hooked(0)
    assert sk.compare(*models, [torch.randn(9, 20)]).to_dict()["relative_error"] == 1
    assert models[0].features == {} and not models[0].whole.any()
