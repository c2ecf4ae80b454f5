import re
from pathlib import Path

import pytest

import sparsekit as sk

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
