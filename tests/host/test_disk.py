"""The cache, in the places where it has to live."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsekit as sk
from sparsekit.cli.main import main
from sparsekit.host import disk
from sparsekit.planning import store

from ..helpers import run_python
from ..planning.test_profiles import favouring

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="it uses Linux's limits and signals"
)

# A kernel that is quick to compile, and needs no torch.
COMPILE = """
        import numpy
        from sparsekit.kernels.cpu.csr import layout as csr
        from sparsekit.kernels.cpu.jit import runtime, target, threads
        where = runtime.Runtime(target.host_target(), threads.Threads(), lambda: 1)
        made = csr.compress(numpy.array([[0, 7]], numpy.uint32), numpy.array([1]), where)
        assert (made.columns.tolist(), made.values.tolist()) == ([1], [7])
"""


def files(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]


@pytest.mark.slow
def test_four_processes_start_cold_together(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_python(COMPILE, SPARSEKIT_CACHE_DIR=tmp_path / "a"), range(4)))
    assert [path.suffix for path in files(tmp_path)] == [".kernel"]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    assert run_python(COMPILE, SPARSEKIT_CACHE_DIR=tmp_path / "a").stderr == ""


def test_a_process_that_is_killed_as_it_writes_leaves_the_old_file(tmp_path):
    """At the limit on a file's size, the system itself kills it in the middle of a write."""
    (tmp_path / "file").write_text("old")
    code = f"""
        import pathlib, resource, signal
        from sparsekit.host import disk
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with disk.alone_in(folder := pathlib.Path({str(tmp_path)!r})):
            disk.write_atomically(folder / "file", bytes(5000))
    """
    assert (
        subprocess.run([sys.executable, "-Bc", textwrap.dedent(code)]).returncode == -signal.SIGXFSZ
    )
    assert (tmp_path / "file").read_text() == "old"
    assert sorted(path.suffix for path in files(tmp_path)) == ["", ".partial"]
    with disk.alone_in(tmp_path):
        disk.write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_text() == "new"


def test_our_own_file_is_private_whatever_it_replaces(tmp_path):
    (tmp_path / "file").touch(0o644)
    disk.write_atomically(tmp_path / "file", b"new")
    assert [(p.read_text(), p.stat().st_mode & 0o077) for p in files(tmp_path)] == [("new", 0)]


@pytest.mark.slow
def test_a_full_disk_costs_only_time(tmp_path):
    full = "        import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    run_python(full + COMPILE, SPARSEKIT_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert files(tmp_path) == []


@pytest.mark.slow
def test_no_home_folder_and_a_read_only_one_cost_only_time():
    homeless = """
        import os, pwd
        from sparsekit.host import disk
        for name in ("HOME", "XDG_CACHE_HOME", "SPARSEKIT_CACHE_DIR"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        assert disk.cache_folder() is None
        os.environ["HOME"] = "/proc"  # which not even root can write to
        assert disk.cache_folder() is not None
    """
    run_python(homeless + COMPILE)


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_a_profile_that_cannot_be_stored_is_still_returned(brief, own_profile, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk, "write_atomically", full)
    with pytest.warns(UserWarning, match="not stored.*No space"):
        profile = sk.calibrate(effort="quick", dtypes="float32")
    assert (profile.path, len(profile.sections)) == (None, 1)


def test_a_file_that_others_could_have_written_is_not_trusted(tmp_path, monkeypatch):
    disk.write_atomically(path := tmp_path / "file", b"code")
    assert disk.read_trusted(path) == b"code"
    path.chmod(0o666)
    with pytest.raises(PermissionError):
        disk.read_trusted(path)
    path.chmod(0o644)
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(PermissionError):
        disk.read_trusted(path)


@pytest.mark.slow
def test_the_cache_command_touches_only_our_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SPARSEKIT_CACHE_DIR", str(tmp_path))
    run_python(COMPILE)
    store.save(favouring("dense"), store.location())
    theirs = [tmp_path / n for n in ("notes", "kernels/my.kernel", "profiles/mine.json")]
    for path in theirs:
        path.write_text("precious")

    def cache(*arguments):
        assert main(["cache", "--json", *arguments]) == 0
        facts = json.loads(capsys.readouterr().out)
        return facts["kernels"]["files"], facts["profiles"]["files"]

    assert [cache(), cache("clear"), cache()] == [(1, 1), (1, 1), (0, 1)]
    assert (main(["cache", "--profiles"]), cache()) == (2, (0, 1))
    main(["cache", "clear", "--profiles"])
    assert "removed 1 profile" in capsys.readouterr().out
    assert sorted(files(tmp_path)) == sorted(theirs)
    monkeypatch.setenv("SPARSEKIT_NO_CACHE", "1")
    main(["cache", "clear"])
    assert capsys.readouterr().out == "The cache is off.\n"
