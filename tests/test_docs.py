import re
from pathlib import Path

import pytest

import sparsekit as sk

from .helpers import geometric_layers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        exec(example, names)
    assert names["sk"] is sk


@pytest.mark.download
@pytest.mark.slow
def test_the_readmes_main_example_runs_in_int8_with_a_small_loss(capsys):
    """It downloads a model, so its fence says `py`, which `examples` passes over."""
    example = re.search(r"```py\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)[1]
    try:
        exec(example, names := {})
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    assert "384" in capsys.readouterr().out
    assert "int8" in repr(names["model"])
    stock, tokens = names["transformers"].AutoModel.from_pretrained(names["name"]), names["tokens"]
    found, expected = (each(**tokens).last_hidden_state for each in (names["model"], stock))
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.slow
def test_the_graph_example_runs(capsys):
    """It needs PyTorch Geometric, so its fence says `py` too."""
    geometric_layers()
    page = (ROOT / "docs" / "graph-networks.md").read_text(encoding="utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert "(2 GCNConv): converted" in capsys.readouterr().out


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_every_backend_and_public_name_is_documented():
    kernels, api = (
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("backends.md", "api.md")
    )
    assert [name for name in sk.backend_names() if f"`{name}`" not in kernels] == []
    assert [name for name in sk.__all__ if f"`{name}" not in api] == []
