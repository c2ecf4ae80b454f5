"""A report's pickle, as it is written now and as the releases wrote it."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import sparsekit as sk

from ..helpers import mlp
from .test_comparison import Giving
from .test_model import words

pytestmark = pytest.mark.usefixtures("fixed_prices")
RELEASES = Path(__file__).parents[1] / "releases"


def compared():
    return sk.compare(Giving(torch.eye(4)), Giving(2 * torch.eye(4)), [()])


@pytest.mark.parametrize(
    "make", [lambda: sk.explain(torch.eye(64)), lambda: sk.explain(mlp()), compared]
)
def test_a_pickle_holds_the_facts_and_the_text_and_names_only_its_class(make):
    report = make()
    stored = pickle.dumps(report, protocol=2)
    named = [name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL"]
    assert named == [f"{sk.Report.__module__} Report"]
    again = pickle.loads(stored)
    assert (str(again), again.to_dict()) == (str(report), report.to_dict())


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_released_explanations_print_and_are_pickled_again_as_text(release):
    *_, weight, model = pickle.loads((RELEASES / release / "results.pickle").read_bytes())
    assert words(weight).startswith("Use sparsekit for this weight")
    assert words(model).startswith("This model is converted")
    for report in (weight, model):
        assert b"_describe" not in pickle.dumps(report)
        assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_a_comparison_as_0_2_pickled_it_prints():
    later = "output_varies", "variance_lost", "rank_correlation", "loss"
    facts = {key: value for key, value in compared().to_dict().items() if key not in later}
    describe = pickle.loads(b"csparsekit.report.comparison\ndescribe\n.")
    old = sk.Report.__new__(sk.Report)
    vars(old).update(_facts=facts, _describe=describe)
    assert "Its output moves by 100.0%." in words(pickle.loads(pickle.dumps(old)))
