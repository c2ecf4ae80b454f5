import ast
from pathlib import Path

import pytest

import sparsekit as sk
from sparsekit.host import torch_private

from ..helpers import run_python

SOURCES = {path: ast.parse(path.read_text()) for path in Path(sk.__file__).parent.rglob("*.py")}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
OTHER_LIBRARIES = {"_getframe", "_TYPES"}  # of sys, and of safetensors
OTHER_LIBRARIES |= {"_ensure_finalized"}  # of numba
OTHER_LIBRARIES |= {"_vcomp_fork", "_vcomp_set_num_threads"}  # of OpenMP on Windows
OTHER_LIBRARIES |= {  # of transformers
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


def test_no_other_module_uses_a_private_name_that_the_self_check_does_not_know():
    checked = {name for names in torch_private.ATTRIBUTES.values() for name in names}
    allowed, found = checked | set(defined_names()) | NAMED_TUPLE | OTHER_LIBRARIES, []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.name != "torch_private.py" else ():
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                if node.attr not in allowed or ast.unparse(node).startswith("torch."):
                    found.append((path.name, ast.unparse(node)))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                words = ast.unparse(node).replace(".", " ").replace(",", " ").split()
                if words[1] == "torch" and any(map(is_private, words)):
                    found.append((path.name, ast.unparse(node)))
    assert found == []


def test_this_torch_has_every_shortcut():
    assert [name for name in torch_private._SHORTCUTS if not torch_private.works(name)] == []


def test_a_missing_attribute_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(torch_private.ATTRIBUTES, "module", ["_renamed"])
    with pytest.raises(sk.UnsupportedError, match=r"lacks a module's _renamed.*pip install"):
        torch_private.self_check()


@pytest.mark.slow
def test_a_missing_function_stops_the_first_use():
    run_python("""
        import pytest, torch, sparsekit as sk
        del torch._C._DisableFuncTorch, torch._C._is_tracing
        with pytest.raises(sk.UnsupportedError, match="_is_tracing, torch._C._DisableFuncTorch"):
            sk.convert
    """)
