import pytest

from sparsekit.nn.graphs import memory
from sparsekit.ops.sparse import reductions


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Every graph counts as large. It returns the matrices that have been multiplied."""
    for name in vars(memory):
        if name.startswith(("FEWEST", "MOST_UNSORTED")):
            monkeypatch.setattr(memory, name, 0)
    seen, reduced = [], reductions.reduced

    def noting(a, *args, **kwargs):
        seen.append(a)
        return reduced(a, *args, **kwargs)

    monkeypatch.setattr(reductions, "reduced", noting)
    return seen
