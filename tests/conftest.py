import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsekit import disk
from sparsekit.cost import store

settings.register_profile(
    "sparsekit",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=int(os.environ.get("SPARSEKIT_TEST_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("sparsekit")


@pytest.fixture(scope="session", autouse=True)
def own_cache(request, tmp_path_factory):
    """Never the user's cache or profile. Compiled kernels are kept from one run to the next."""
    cache = getattr(request.config, "cache", None)
    folder = cache.mkdir("sparsekit") if cache else tmp_path_factory.mktemp("sparsekit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARSEKIT_CACHE_DIR", str(folder))
        patch.delenv("SPARSEKIT_PROFILE", raising=False)
        patch.delenv("SPARSEKIT_NO_CACHE", raising=False)
        store.location().unlink(missing_ok=True)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_profile():
    """The path of this machine's profile, which starts and ends absent."""
    path = store.location()
    assert path.is_relative_to(disk.cache_folder())
    path.parent.mkdir(exist_ok=True)
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "matrices").is_dir():
        pytest.skip("the outside test matrices are not in ../shared")
    return folder
