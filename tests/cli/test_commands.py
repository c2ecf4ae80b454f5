import importlib.util
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import sparsekit as sk
from sparsekit.backends.torch_csr import TorchCsr
from sparsekit.planning import store
from sparsekit.report import calibration
from sparsekit.report.bench import layer
from sparsekit.weights.synthetic import pruned

from ..helpers import NUMBA


@pytest.mark.parametrize("seconds", [1e9, 0])
@pytest.mark.slow
def test_bench_checks_and_times_every_backend(command, monkeypatch, seconds):
    monkeypatch.setattr(layer, "SECONDS", seconds)
    status, out, _ = command("bench --shape 512x512 --sparsity 0.9 --rows 1 40 --json")
    facts = json.loads(out)
    assert status == 0
    assert [result["rows"] for result in facts["results"]] == [1, 40]
    for result in facts["results"]:
        found = {each["backend"]: each for each in result["backends"]}
        assert sorted([*found, *facts["refusals"]]) == sorted(sk.backend_names())
        assert (
            result["chosen"]
            == sk.prepare(pruned((512, 512), 0.9), rows=[1, 40]).plan(result["rows"]).backend
        )
        best = min(found[name]["seconds"] for name in ("dense", "dense_packed", "dense_simd"))
        for each in found.values():
            assert each["correct"]
            assert each["speedup"] == pytest.approx(found["dense"]["seconds"] / each["seconds"])
            assert each["speedup_over_best_dense"] == pytest.approx(best / each["seconds"])


@pytest.mark.slow
def test_bench_says_when_there_are_no_zeros(command):
    line = "bench --shape 256x256 --sparsity 0 --rows 64"
    brief, (status, out, _) = command(line)[1], command(f"{line} --verbose")
    assert status == 0
    assert brief.startswith("sparsekit ran this weight at")
    assert ("with no zeros" in brief, "numba" in brief) == (True, False)
    assert "chose dense" in out
    assert "has no zeros" in out
    assert "numba_2_4_gemv, numba_2_4_gemm, numba_2_4_tiled: needs a 2:4 weight" in out
    assert max(map(len, out.splitlines())) <= 100


def test_bench_reports_a_wrong_result_and_fails(command, monkeypatch):
    bind = TorchCsr.bind
    monkeypatch.setattr(TorchCsr, "bind", lambda *args: lambda x, bias: bind(*args)(x, None))
    status, out, _ = command("bench --shape 32x32 --sparsity 2:4 --rows 2")
    assert status == 1
    first, *lines = out.splitlines()
    assert "torch_csr gave a WRONG result" in first
    assert [line.split()[0] for line in lines if "WRONG" in line] == ["torch_csr"]


@pytest.mark.slow
def test_bench_takes_files(command, tmp_path):
    (tmp_path / "a.smtx").write_text("2, 4, 1\n0 1 1\n3\n")
    save_file({"w\x1b[2J": torch.eye(8)}, tmp_path / "a.safetensors")
    assert "a: 2x4 float32, 87.5% zeros" in command("bench --rows 1 --", tmp_path / "a.smtx")[1]
    assert (
        "w\\x1b[2J: 8x8 float64"
        in command("bench --rows 1 --dtype fp64", tmp_path / "a.safetensors")[1]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("bench", "either a file"),
        ("bench --shape 8x8", "--sparsity"),
        ("bench a.smtx --shape 8x8 --sparsity 0.5", "either a file"),
        ("bench --shape 8 --sparsity 0.5", "'8' is not a shape"),
        ("bench --shape 8x8 --sparsity 50", "'50' is not a share"),
        ("bench --shape 8x8 --sparsity nan", "'nan' is not a share"),
        ("bench --shape 8x6 --sparsity 2:4", "multiple of 4"),
        ("bench --shape 8x8 --sparsity 0.5 --rows 0", "'0'"),
        ("bench --shape 9999999x9999999 --sparsity 0.5", "smaller case"),
        ("bench missing.smtx", "missing.smtx: there is no such file"),
        ("bench tests", "folder"),
        ("calibrate --quick --thorough", "not allowed"),
        ("calibrate --device cuda:99", "'cuda:99'"),
        (
            "calibrate --plot picture.xyz",
            "--plot" if importlib.util.find_spec("matplotlib") is None else ".png",
        ),
    ],
)
def test_bad_usage_exits_2_with_one_message(command, line, message):
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_calibrate_shows_the_crossovers_and_info_the_profile(command, own_profile):
    assert "default prices" in command("info")[1]
    status, out, _ = command("calibrate --quick --dtype float32")
    assert status == 0
    assert out.startswith("On this machine, zeros pay in float32")
    assert ("numba" in out, len(out.splitlines()) < 15) == (False, True)
    verbose = calibration.describe(calibration.summary(store.current()), is_verbose=True)
    assert all(name in verbose for name in ["torch_csr", *NUMBA])
    assert "left out of the fit" in out
    facts = json.loads(command("info --json")[1])
    assert facts["profile"]["path"] == str(own_profile)
    assert [each["dtype"] for each in facts["profile"]["calibrated"]] == ["float32"]
    assert facts["backends"]["dense"]["float32"] is None
    assert "float64" in facts["backends"]["numba_2_4_gemv"]["float64"]


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_calibrate_to_a_file_with_a_plot(command, own_profile, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = command(
        "calibrate --quick --dtype fp32 --json --output",
        tmp_path / "p.json",
        "--plot",
        tmp_path / "p.png",
    )
    assert status == 0
    assert json.loads(out)["path"] == str(tmp_path / "p.json")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert not own_profile.exists()


def test_calibrate_opens_with_one_row_and_many_in_float_and_int8():
    def section(dtype, *pays_from):
        return {"dtype": dtype, "device": "cpu", "threads": 2, "held_out_error": 0.1} | {
            "pays_from": pays_from
        }

    sections = [section("int8", 0.2, 0, 0, None, 0), section("float16", *[0.9] * 5)]
    sections.append(section("float32", 0.1, 0, 0, 0.35, 0))
    facts = {"sections": sections, "rows": calibration.ROWS, "shape": [8, 8], "path": None}
    assert " ".join(calibration.describe(facts, is_verbose=False).split()).startswith(
        "On this machine, zeros pay in float32 from 10% for one row and from 35% for many, and in "
        "int8 from 20% for one row and never for many."
    )


def test_it_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "sparsekit", "--version"], capture_output=True, text=True
    )
    assert done.stdout == f"sparsekit {sk.__version__}\n"
