"""Refusals, trials and decisions for GPUs that are only described."""

import dataclasses
import json
import math
import types

import pytest
import torch
from torch import nn
from torch.sparse import SparseSemiStructuredTensor

import sparsekit as sk
from sparsekit.backends.counting import GPU_KNOTS
from sparsekit.backends.cuda import launching, trial
from sparsekit.backends.registry import BACKENDS
from sparsekit.cli.main import main
from sparsekit.errors import SparsekitWarning
from sparsekit.host import devices
from sparsekit.host.timing import Timer, Timing
from sparsekit.planning import measuring, store
from sparsekit.planning.cost_model import Model
from sparsekit.planning.profiles import Profile, Section, this_machine
from sparsekit.weights.synthetic import pruned

from ..helpers import GPU_ONLY, assert_product, problem, pruned_linear
from .stand_ins import CARDS

WEIGHT = pruned((128, 256), 0.5, "2:4").half()


def refusals(card, dtype=torch.float16, is_2_4=True):
    asked = dataclasses.replace(problem((512, 512), 0.5, dtype, "cuda", is_2_4=is_2_4), gpu=card)
    return {name: backend.refusal(asked) for name, backend in BACKENDS.items()}


@pytest.mark.parametrize(
    ("card", "facts", "cutlass", "cusparselt"),
    [
        ("sm_75", {}, "8.x, and Turing card has 7.5", "8.0, and Turing card has 7.5"),
        ("sm_80", {}, None, None),
        ("sm_80", {"dtype": torch.bfloat16}, None, None),
        ("sm_80", {"dtype": torch.float32}, "1:2, not 2:4", "not float32"),
        ("sm_80", {"dtype": torch.float64}, "not float64", "not float64"),
        ("sm_80", {"is_2_4": False}, "needs a 2:4 weight", "needs a 2:4 weight"),
        ("sm_86", {}, None, "build of torch has no cuSPARSELt"),
        ("sm_90", {}, "has 9.0; use cusparselt", None),
        ("rocm", {}, "for ROCm", "build of torch has no cuSPARSELt"),
        ("rocm with hipSPARSELt", {}, "for ROCm", None),
        ("windows", {}, "on Windows", "build of torch has no cuSPARSELt"),
    ],
)
def test_refusals(card, facts, cutlass, cusparselt, monkeypatch):
    monkeypatch.setattr(trial, "failure", lambda *_: None)
    monkeypatch.setattr("sparsekit.backends.cuda.cusparselt._home", [])
    monkeypatch.setattr(launching, "_missing_tool", lambda: "needs Triton")
    found = refusals(CARDS[card], **facts)
    for reason, expected in [
        (found.pop("cutlass"), cutlass),
        (found.pop("cusparselt"), cusparselt),
    ]:
        assert reason is None if expected is None else expected in reason
    assert [name for name, reason in found.items() if reason is None] == ["dense", "torch_csr"]


def test_csr_in_bfloat16_needs_ampere():
    assert "8.0" in refusals(CARDS["sm_75"], torch.bfloat16)["torch_csr"]


@pytest.mark.parametrize("backend", ["cutlass", "cusparselt"])
def test_one_crowded_group_is_refused_where_torch_would_give_junk(libraries, backend):
    weight = WEIGHT.clone()
    weight[-1, -3:] = 1
    with pytest.raises(sk.UnsupportedError, match="2:4"):
        sk.prepare(weight, backend=backend)


def fail(result):
    raise RuntimeError("no kernel image is available\nand so on")


@pytest.mark.parametrize("backend", ["cutlass", "cusparselt"])
@pytest.mark.parametrize(
    ("spoil", "why"),
    [(fail, "no kernel image is available$"), (lambda y: y.roll(1, 0), "differs|changed")],
)
def test_a_failed_trial_disables_the_backend_with_one_warning(libraries, backend, spoil, why):
    libraries.spoil = spoil
    with pytest.warns(SparsekitWarning, match=f"{backend} is disabled on .*({why})") as caught:
        for weight in (WEIGHT, WEIGHT, WEIGHT.bfloat16()):
            with pytest.raises(sk.UnsupportedError, match="failed a trial in float16"):
                sk.prepare(weight, backend=backend)
    assert len(caught) == 1


def test_the_trial_has_groups_of_every_kind_and_is_exact_in_bfloat16():
    weight, x, bias = trial.operands(trial.mask_2_4(trial.SHAPE), max(trial.ROWS))
    assert len({tuple(group) for group in (weight != 0).view(-1, 4).tolist()}) == 1 + 4 + 6
    assert (x.abs() @ weight.abs().T + bias.abs()).max() <= 256


def test_a_weight_that_the_library_changes_is_refused(libraries):
    sk.prepare(WEIGHT, backend="cusparselt")
    libraries.spoil = lambda y: y * (y.abs() < 0.5)
    with pytest.raises(sk.UnsupportedError, match="changed this weight"):
        sk.prepare(WEIGHT, backend="cusparselt")


def test_cusparselt_serves_only_the_first_gpu_that_uses_it(libraries):
    sk.prepare(WEIGHT, backend="cusparselt")
    assert "one GPU in a process" in refusals_of("cusparselt", CARDS["sm_80"])


def refusals_of(name, card):
    asked = problem((512, 512), 0.5, torch.float16, "cuda:1", is_2_4=True)
    return BACKENDS[name].refusal(dataclasses.replace(asked, gpu=card))


def test_a_gpu_that_is_not_calibrated_is_not_tied_to_cusparselt(libraries):
    assert sk.prepare(WEIGHT).plan(8).backend == "dense"
    assert libraries.calls == []


def section(card, **prices):
    """Dense takes 10 µs of the host's, and 1 ps for each product."""

    def model(host, product):
        products = {f"products_at_{rows}_rows": product for rows in GPU_KNOTS}
        free = ["host_padding", "depth", "inputs", "outputs", "bytes_from_memory"]
        return Model({"host_call": host, **products, **dict.fromkeys(free, 0.0)}, 0.02)

    models = {name: model(*own) for name, own in ({"dense": (1e-5, 1e-12)} | prices).items()}
    return Section(CARDS[card].label, "float16", 1, 1e-4, models, 0.02)


def backends(rows, **options):
    packed = sk.prepare(WEIGHT, rows=rows, **options)
    return [packed.plan(count).backend for count in rows]


def test_with_no_prices_a_gpu_runs_dense_and_no_time_is_made_up(libraries, monkeypatch):
    card = dataclasses.replace(CARDS["sm_80"], runtime="a runtime with no packaged prices")
    monkeypatch.setattr(devices, "gpu", lambda device: card)
    plan = sk.prepare(WEIGHT).plan(1024)
    assert (plan.backend, math.isnan(plan.seconds)) == ("dense", True)
    assert "calibrate --device" in plan.reason
    model = nn.Sequential(pruned_linear(64, 64, sparsity=0.99))
    with pytest.warns(SparsekitWarning, match="calibrate --device"):
        sk.convert(model)
    for report in (sk.explain(WEIGHT), sk.explain(WEIGHT, backend="cutlass"), sk.explain(model)):
        json.dumps(report.to_dict(), allow_nan=False)
        assert "calibrate --device" in " ".join(str(report).split())
        assert "0x" not in str(report)
    assert backends([8], memory_budget=0.6) in (["cutlass"], ["cusparselt"])


def test_each_row_count_and_each_model_of_gpu_gets_its_own_choice(
    libraries, own_profile, monkeypatch
):
    sections = section("sm_80", cutlass=(1e-5, 1e-12)), section("sm_90", cusparselt=(1e-4, 1e-12))
    store.save(Profile(this_machine(), sections), own_profile)
    assert backends([1, 16384]) == ["cutlass"] * 2
    monkeypatch.setattr(devices, "gpu", lambda device: CARDS["sm_90"])
    assert backends([1, 16384]) == ["dense"] * 2  # it would lose tenfold at one row
    assert backends([1, 16384], memory_budget=2) == ["dense", "cusparselt"]
    assert backends([16384]) == ["cusparselt"]
    assert "1.9" in str(sk.explain(WEIGHT, rows=16384))
    assert "default prices" in sk.prepare(WEIGHT.bfloat16()).plan(16384).reason
    monkeypatch.setattr(devices, "gpu", lambda device: CARDS["sm_86"])
    assert backends([16384]) == ["dense"]


def test_prices_from_without_tf32_are_not_used_with_it(libraries, own_profile, monkeypatch):
    plain = dataclasses.replace(section("sm_80", torch_csr=(1e-6, 1e-13)), dtype="float32")
    store.save(
        Profile(this_machine(), (plain, section("sm_80", cutlass=(1e-5, 1e-12)))), own_profile
    )
    weight = pruned((128, 256), 0.99)
    assert sk.prepare(weight).plan(64).backend == "torch_csr"
    card = dataclasses.replace(CARDS["sm_80"], allows_tf32=True)
    monkeypatch.setattr(devices, "gpu", lambda device: card)
    plan = sk.prepare(weight).plan(64)
    assert (plan.backend, "with TF32 on" in plan.reason) == ("dense", True)
    assert backends([16384]) == ["cutlass"]  # float16 is as it was
    with_tf32 = dataclasses.replace(plain, device=f"{card.label}, TF32")
    store.save(Profile(this_machine(), (with_tf32,)), own_profile)
    assert sk.prepare(weight).plan(64).backend == "torch_csr"


@pytest.mark.parametrize(
    ("major", "precision", "expected"), [(8, "tf32", True), (8, "ieee", False), (7, "tf32", False)]
)
def test_tf32_is_read_from_torchs_setting(major, precision, expected, monkeypatch):
    facts = types.SimpleNamespace(
        name="card", major=major, minor=0, L2_cache_size=1, multi_processor_count=1
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(devices, "_described", devices._described.__wrapped__)
    monkeypatch.setattr(
        torch.backends.cuda, "matmul", types.SimpleNamespace(fp32_precision=precision)
    )
    assert devices.gpu(torch.device("cuda:0")).allows_tf32 == expected


@pytest.mark.parametrize("backend", ["cutlass", "cusparselt"])
def test_a_call_does_not_go_through_torchs_tensor_subclass(libraries, backend, monkeypatch):
    packed, x = sk.prepare(WEIGHT, backend=backend), torch.randn(8, 256).half()
    for kind in SparseSemiStructuredTensor.__subclasses__():
        monkeypatch.setattr(kind, "_mm", lambda *_, **__: pytest.fail("it does"))
    for bias in (None, torch.randn(128).half()):
        assert_product(sk.linear(x, packed, bias), x, WEIGHT, bias)


def test_measuring_needs_no_calibration(libraries, monkeypatch):
    def race(self, calls, cold=None):
        return {name: Timing(1.0 if name == "cusparselt" else 2.0, 0.01) for name in calls}

    monkeypatch.setattr(Timer, "race", race)
    packed = sk.prepare(WEIGHT, rows=64, measure=True)
    assert (packed.plan(64).backend, packed.plan(64).seconds) == ("cusparselt", 1.0)
    assert packed.plan(65).backend == "cusparselt"
    assert "2.00x" in str(sk.explain(packed))


def test_timed_weights_are_rotated_past_l2_between_synchronisations(monkeypatch):
    large = dataclasses.replace(problem((2048, 2048), 0.5, torch.float16), gpu=CARDS["sm_90"])
    for name in ("dense", "cusparselt"):
        size = BACKENDS[name].layout.nbytes(large)
        assert measuring.copies(large, BACKENDS[name]) * size > 2 * large.gpu.l2
    turn, waits = measuring.in_turn([lambda: 1, lambda: 2]), []
    assert [turn() for _ in range(3)] == [1, 2, 1]
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    Timer().on(torch.device("cuda:1")).synchronize()
    assert waits == [torch.device("cuda:1")]


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_calibrate_bench_and_info(device, own_profile, brief, capsys):
    where, label = ["--device", str(device), "--dtype", "bf16"], devices.gpu(device).label
    assert main(["calibrate", "--quick", *where]) == 0
    assert label in capsys.readouterr().out
    (made,) = store.current().sections
    assert (made.device, {"dense", "torch_csr"} <= set(made.models)) == (label, True)
    assert sk.prepare(WEIGHT.to(device, torch.bfloat16)).plan(8).reason.endswith("(calibrated)")
    assert main(["bench", "--shape=64x64", "--sparsity=2:4", "--rows=3", "--json", *where]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert {"dense", "torch_csr", "cusparselt"} <= {each["backend"] for each in result["backends"]}
    assert all(result["gpu"][mode]["seconds"] > 0 for mode in ("eager", "graph"))
    assert main(["info"]) == 0
    assert "compute capability" in capsys.readouterr().out


@pytest.mark.skipif(devices.absence() is None, reason="there is a GPU")
@pytest.mark.parametrize("command", [["calibrate"], ["bench", "--shape=8x8", "--sparsity=0.5"]])
def test_without_a_gpu_everything_says_why(command, capsys):
    assert main([*command, "--device", "cuda"]) == 2
    assert devices.absence() in capsys.readouterr().err
    main(["info"])
    reason = f"{', '.join(GPU_ONLY)}: needs a CUDA GPU, and {devices.absence()}"
    assert reason in " ".join(capsys.readouterr().out.split())
