import os
import sys
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads must not spin on another worker's core
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsekit.calibration import cases, gpu, matrices, run
from sparsekit.host import disk
from sparsekit.host.timing import Timer
from sparsekit.planning import measuring, store

from .fixed_profile import THREADS, fixed_profile
from .helpers import threads

if not torch.cuda.is_available():  # Triton reads this as it is imported
    os.environ["TRITON_INTERPRET"] = "1"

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
    folder = tmp_path_factory.mktemp("sparsekit")  # each parallel worker has its own profile
    if cache:
        (folder / "kernels").symlink_to(cache.mkdir("kernels"), target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARSEKIT_CACHE_DIR", str(folder))
        patch.setenv("SPARSEKIT_NO_PROBE", "1")  # no result may depend on a timing
        patch.delenv("SPARSEKIT_PROFILE", raising=False)
        patch.delenv("SPARSEKIT_NO_CACHE", raising=False)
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


@pytest.fixture(scope="session")
def fixed_profile_file(tmp_path_factory):
    return store.save(fixed_profile(), tmp_path_factory.mktemp("fixed") / "profile.json").path


@pytest.fixture
def fixed_prices(fixed_profile_file, monkeypatch):
    """For tests of what is done with a choice, which must not depend on this host's speed."""
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(fixed_profile_file))
    with threads(THREADS):
        yield


@pytest.fixture
def brief(monkeypatch):
    """A quick calibration takes only the fewest cases, and small ones."""
    monkeypatch.setitem(run.SECONDS, "quick", 1e-6)
    monkeypatch.setattr(cases, "LARGEST", 1e5)
    monkeypatch.setattr(matrices, "MOST_NODES", 1e4)
    monkeypatch.setitem(run.GPU_SECONDS, "quick", 1e-6)
    monkeypatch.setattr(gpu, "WEIGHTS", (2e3, 4e3))
    monkeypatch.setattr(gpu, "ENTRIES", (2e2, 4e2))
    monkeypatch.setattr(measuring, "LARGEST_EVICTION", 8 << 20)
    monkeypatch.setattr(run, "Timer", lambda rounds, slot: Timer(2, 1e-5, 0))


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "matrices").is_dir():
        pytest.skip("the outside test matrices are not in ../shared")
    return folder


def pytest_runtest_logreport(report):
    """Show a GPU's failure at once, since a fault there can hang or spoil all that follows."""
    if report.failed and torch.cuda.is_available() and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
