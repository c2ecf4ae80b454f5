import dataclasses
import inspect

import pytest
import torch

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.nn.layers.mixins import options_of
from sparsekit.options import LayerArguments, Options

from .helpers import mlp

CHOSEN = {
    "rows": (3,),
    "backend": "numba",
    "memory_budget": 2.0,
    "working_set": 5,
    "measure": True,
    "quantize": "int8",
    "keep_pattern": True,
}
DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(sk.SparseLinear).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def test_every_option_is_a_field_a_keyword_and_tested_here():
    names = [field.name for field in dataclasses.fields(Options) if field.metadata]
    assert set(names) == set(CHOSEN)
    assert list(LayerArguments.__annotations__) == list(DEFAULTS) == list(CHOSEN)
    assert all(f"{name}:" in sk.convert.__doc__ for name in names)


def load_again(model, path, **options):
    sk.save(model, path)
    return sk.load(model, path, **options)[0]


@pytest.mark.parametrize("name", [None, *CHOSEN])
@pytest.mark.parametrize(
    "again",
    [
        lambda model, _, **options: sk.convert(model, **options)[0],
        lambda model, _, **options: sk.SparseLinear.from_linear(model[0], **options),
        load_again,
    ],
    ids=["convert", "from_linear", "load"],
)
@pytest.mark.slow
def test_giving_a_default_changes_that_option_and_no_other(again, name, tmp_path):
    model = sk.convert(mlp(0.8, 32)[:1], **CHOSEN)
    given = {} if name is None else {name: DEFAULTS[name]}
    layer = again(model, tmp_path / "model.safetensors", **given)
    for options in (options_of(layer), layer.weight.backing.options):
        assert {key for key in CHOSEN if getattr(options, key) != CHOSEN[key]} == set(given)
    assert layer.weight.use.keep_pattern == (name != "keep_pattern")


def test_a_prepared_weight_remembers_too():
    packed = sk.prepare(torch.eye(8), backend="torch_csr", rows=5)
    assert planned_of(sk.prepare(packed, rows=2)).options == Options((2,), "torch_csr")
    assert planned_of(sk.prepare(packed, backend=None)).options == Options((5,))


def test_explain_describes_what_converting_again_would_do():
    model = sk.convert(mlp(), backend="torch_csr", rows=[2, 7])
    for options, backend in [({"memory_budget": 3}, "torch_csr"), ({"backend": "dense"}, "dense")]:
        of_model = sk.explain(model, **options).to_dict()["layers"][0]["plans"]
        for plans in (of_model, sk.explain(model[0], **options).to_dict()["plans"]):
            assert [(plan["rows"], plan["backend"]) for plan in plans] == [
                (2, backend),
                (7, backend),
            ]
    assert sk.explain(model, backend=None).to_dict()["code"].endswith("backend=None)")


def test_an_unknown_option_is_a_type_error_with_a_suggestion():
    with pytest.raises(TypeError, match=r"'keep_patern'. Did you mean 'keep_pattern'"):
        sk.convert(mlp(), keep_patern=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'keep_pattern'"):
        sk.prepare(torch.eye(2), keep_pattern=True)


def test_rows_may_be_an_iterator():
    assert options_of(sk.SparseLinear.from_linear(mlp()[0], rows=iter([8, 1]))).rows == (1, 8)
