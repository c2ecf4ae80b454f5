import ast
from collections import Counter
from pathlib import Path

import pytest

import sparsekit as sk

from .helpers import run_python

ROOT = Path(sk.__file__).parent
ORDER = [
    "migrations",
    "errors",
    "host",
    "weights",
    "kernels",
    "backends",
    "options",
    "planning",
    "ops",
    "api",
    "files",
    "nn",
    "integrations",
    "pruning",
    "calibration",
    "report",
    "cli",
]
MODULES = [
    path for path in sorted(ROOT.rglob("*.py")) if path.parent != ROOT or path.stem[0] != "_"
]


def imports(path):
    package = ("sparsekit", *path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way(path):
    layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
    ours = {name[1] for name in imports(path) if name[0] == "sparsekit"} - {"__version__"}
    assert ours <= set(ORDER[: ORDER.index(layer) + 1])


def test_the_kernels_need_no_torch_and_the_parser_no_numba():
    run_python("""
        import sys, sparsekit.cli.main
        assert not {"torch", "numba", "numpy"} & set(sys.modules)
        from sparsekit.kernels.cpu.bitmask import gemm, gemv
        from sparsekit.kernels.cpu.lists import gemm, gemv
        from sparsekit.kernels.cpu.pairs import gemm, gemv
        from sparsekit.kernels.cpu.quads import gemm
        from sparsekit.kernels.cpu.windows import gemm
        assert "torch" not in sys.modules
    """)


def test_public_names_resolve_and_hide_no_module():
    assert all(callable(getattr(sk, name)) for name in sk.__all__)
    assert not set(sk.__all__) & set(ORDER)


def test_no_folder_needs_scrolling():
    sizes = Counter(path.parent for path in MODULES if path.stem != "__init__")
    assert sizes.pop(ROOT) <= 4
    assert max(sizes.values()) <= 15
