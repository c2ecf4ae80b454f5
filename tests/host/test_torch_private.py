import ast
from pathlib import Path

import pytest
import torch

import sparsekit as sk
from sparsekit.host import torch_private
from sparsekit.host.torch_private import shortcuts, substitutes

from ..helpers import converted_names, mlp, run_python

SOURCES = {path: ast.parse(path.read_text()) for path in Path(sk.__file__).parent.rglob("*.py")}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
OTHER_LIBRARIES = {"_getframe", "_TYPES"}  # of sys, and of safetensors
OTHER_LIBRARIES |= {"_ensure_finalized"}  # of numba
OTHER_LIBRARIES |= {"_vcomp_fork", "_vcomp_set_num_threads"}  # of OpenMP on Windows
OTHER_LIBRARIES |= {"_check_input"}  # of PyTorch Geometric
OTHER_LIBRARIES |= {  # of transformers
    "_apply_gate",
    "_apply_post_expert_norm",
    "_attn_implementation",
    "_can_compile_fullgraph",
    "_experts_implementation_internal",
    "_from_config",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_keys_to_ignore_on_load_missing",
    "_keys_to_ignore_on_load_unexpected",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names():
    """The names of sparsekit's own functions, variables and attributes."""
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield ast.unparse(node).removeprefix("self.")


@pytest.mark.slow
def test_no_other_module_uses_a_private_name_that_the_self_check_does_not_know():
    checked = {name for names in torch_private.ATTRIBUTES.values() for name in names}
    allowed, found = checked | set(defined_names()) | NAMED_TUPLE | OTHER_LIBRARIES, []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.parent.name != "torch_private" else ():
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                if node.attr not in allowed or ast.unparse(node).startswith("torch."):
                    found.append((path.name, ast.unparse(node)))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                words = ast.unparse(node).replace(".", " ").replace(",", " ").split()
                if words[1] == "torch" and any(map(is_private, words)):
                    found.append((path.name, ast.unparse(node)))
    assert found == []


def test_this_torch_has_every_shortcut():
    assert [name for name in shortcuts._SHORTCUTS if not shortcuts.works(name)] == []


def test_a_missing_attribute_is_named_with_its_cost_and_the_remedy(monkeypatch):
    monkeypatch.setattr(torch_private, "_missing", {})
    monkeypatch.setitem(torch_private.ATTRIBUTES, ("module", torch_private.LAYERS), ["_renamed"])
    message = r"lacks a module's _renamed, so layers cannot be converted.*pip install"
    with pytest.warns(sk.SparsekitWarning, match=message):
        torch_private.self_check()
    model = mlp()
    with pytest.raises(sk.UnsupportedError, match=message):
        sk.convert(model)
    assert converted_names(model) == []


HIDING = """
import pkgutil, warnings, pytest, torch
import torch.nn.functional as F

resolve = pkgutil.resolve_name

def hiding(name):
    if name.startswith("torch") and {is_hidden}:
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = hiding
import sparsekit as sk
with pytest.warns(sk.SparsekitWarning, match="lacks torch.*, so .*pip install"):
    sk.prepare

stock = torch.nn.Sequential(torch.nn.Linear(64, 32))
weight = sk.prune(stock, 0.9, [torch.randn(256, 64)])[0].weight.detach()
x = torch.randn(5, 64, requires_grad=True)

def check(ours, theirs):
    def in_autocast(function):
        with torch.autocast("cpu"):
            return function(x).float()

    torch.testing.assert_close(in_autocast(ours), in_autocast(theirs), atol=0.05, rtol=0.05)
    for i, way in enumerate([
        lambda function: function(x.detach()),
        lambda function: torch.autograd.grad(function(x).square().sum(), x)[0],
        lambda function: torch.vmap(function)(x),
        lambda function: torch.func.grad(lambda x: function(x).sum())(x),
        lambda function: torch.func.jvp(function, (x,), (x,))[1],
    ]):
        try:
            found = way(ours)
        except RuntimeError:  # unpacking inside a transform may be lost, but never be wrong
            assert i > 2
        else:
            torch.testing.assert_close(found, way(theirs))

for form in (weight, weight.to_sparse()):
    packed = sk.prepare(form, backend="numba_csr")
    check(lambda x: sk.linear(x, packed), lambda x: F.linear(x, weight))
"""
OF_LAYERS = ("_make_", "DisableTorch", "_disabled_torch", "_set_throw", "_has_compatible")


@pytest.mark.slow
@pytest.mark.parametrize("kept", [OF_LAYERS, (*OF_LAYERS, "_len_torch_dispatch_stack")])
def test_layers_are_right_without_every_name_that_has_a_substitute(kept):
    code = HIDING.format(is_hidden=f"not any(each in name for each in {kept})")
    run_python(code + "check(sk.SparseLinear.from_linear(stock[0], backend='numba_csr'), stock)")


@pytest.mark.slow
def test_without_any_private_function_only_layers_are_lost():
    refusal = "with pytest.raises(sk.UnsupportedError, match='_make_subclass'): sk.convert(stock)"
    run_python(HIDING.format(is_hidden=True) + refusal)


def test_each_substitute_answers_as_the_private_name_does():
    image, freed = torch.ones(2, 3, 4, 5), torch.ones(3)
    freed.untyped_storage().resize_(0)
    zero, last = torch._efficientzerotensor(3), image.to(memory_format=torch.channels_last)
    for tensor in [image, last, image.to("meta"), image[:0], freed, zero]:
        for name in ("memory_format_of", "has_storage", "is_zero_tensor"):
            assert getattr(substitutes, name)(tensor) == getattr(torch_private, name)(tensor)
