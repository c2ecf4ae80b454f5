"""Decisions from invented times. No clock is involved."""

import dataclasses

import pytest

from sparsekit.backends.contract import LINEAR
from sparsekit.backends.registry import BACKENDS
from sparsekit.options import Options
from sparsekit.planning import choice, planner, prediction_cache
from sparsekit.planning.analysis import estimator_for
from sparsekit.planning.cost_model import Model
from sparsekit.planning.estimator import Estimate, Estimator
from sparsekit.planning.prices import Pricing
from sparsekit.weights.formats import INT8

from ..helpers import problem

ROWS = (1, 100)
SLOW = Pricing(
    dict.fromkeys(BACKENDS, Model({"call": 1000.0}, 0.1)), dict.fromkeys(BACKENDS, "default")
)


def decide(times, sparsity=0.5, error=0.05, planned=ROWS, **options):
    """At 50% the bitmask is 0.53 of dense and lists 0.65; at 90%, 0.13 and 0.14."""
    known = {
        (name, LINEAR, rows): Estimate(seconds, error, "calibrated")
        for name, both in ({"dense": (1, 1)} | times).items()
        for rows, seconds in zip(ROWS, both, strict=True)
    }
    estimator, options = (
        Estimator(problem(sparsity=sparsity), SLOW, known),
        Options(planned, **options),
    )
    selection = planner.select(estimator, options)
    return [choice.plan(estimator, selection, options, rows) for rows in ROWS]


EXPAND, WALK, LOOKUP, LISTS = (
    "numba_bitmask_gemv",
    "numba_bitmask_gemm",
    "numba_lists_gemv_128",
    "numba_lists_gemm_128",
)
BOTH = {EXPAND: (0.3, 9), WALK: (9, 0.9), LOOKUP: (0.8, 9), LISTS: (9, 0.5)}


@pytest.mark.parametrize(
    ("times", "options", "expected"),
    [
        pytest.param({}, {}, ["dense"] * 2, id="nothing is faster"),
        pytest.param(
            {EXPAND: (0.5, 9), WALK: (9, 0.8)}, {}, [EXPAND, WALK], id="one layout, two kernels"
        ),
        pytest.param(BOTH, {}, [EXPAND, WALK], id="the budget allows one layout"),
        pytest.param(BOTH, {"memory_budget": 2}, [EXPAND, LISTS], id="a larger budget allows two"),
        pytest.param(BOTH, {"sparsity": 0.9}, [EXPAND, LISTS], id="so does a sparser weight"),
        pytest.param({EXPAND: (0.2, 1.08)}, {}, [EXPAND] * 2, id="a loss of 8% is borne"),
        pytest.param(
            {EXPAND: (0.2, 1.11)}, {}, ["dense"] * 2, id="one that could be over 20% is not"
        ),
        pytest.param(
            {EXPAND: (0.2, 1.04)}, {"error": 0.15}, ["dense"] * 2, id="nor 4% on a noisy machine"
        ),
        pytest.param({EXPAND: (0.2, 0.99)}, {"error": 0.5}, [EXPAND] * 2, id="a gain always is"),
        pytest.param(
            {EXPAND: (0.2, 3)}, {"memory_budget": 2}, [EXPAND, "dense"], id="dense beside sparse"
        ),
        pytest.param(
            {EXPAND: (2, 3)}, {"memory_budget": 0.6}, [EXPAND] * 2, id="the budget outranks speed"
        ),
        pytest.param({EXPAND: (1.01, 1.01)}, {}, ["dense"] * 2, id="a plan must win overall"),
        pytest.param(
            {EXPAND: (0.51, 0.51), LISTS: (0.5, 0.5)},
            {},
            [EXPAND] * 2,
            id="a tie goes to the smaller",
        ),
        pytest.param(
            {LISTS: (0.51, 0.51), "numba_lists_gemm_64": (0.5, 0.5)},
            {"sparsity": 0.7},
            ["numba_lists_gemm_64"] * 2,
            id="but not for 2% of the bytes",
        ),
        pytest.param({EXPAND: (0.52, 0.52), LISTS: (0.5, 0.5)}, {}, [LISTS] * 2, id="4% is no tie"),
        pytest.param({"dense_packed": (0.98, 0.98)}, {}, ["dense"] * 2, id="and then to dense"),
        pytest.param({"dense_packed": (0.95, 0.95)}, {}, ["dense"] * 2, id="or a doubtful gain"),
        pytest.param({"dense_simd": (0.95, 0.95)}, {}, ["dense"] * 2, id="even by our own kernel"),
        pytest.param(
            {"dense_simd": (0.5, 1.01)}, {}, ["dense_simd", "dense"], id="which shares the weight"
        ),
        pytest.param(
            {"dense_simd": (0.5, 0.99)}, {}, ["dense_simd"] * 2, id="and then needs no margin"
        ),
        pytest.param(
            {"dense_packed": (1.05, 0.4)}, {}, ["dense_packed"] * 2, id="a better dense kernel"
        ),
        pytest.param(
            {},
            {"backend": LISTS, "memory_budget": 0.1},
            [LISTS] * 2,
            id="forcing waives the budget",
        ),
        pytest.param(
            {WALK: (5, 5)}, {"backend": "numba"}, [WALK] * 2, id="the best of ours, though slower"
        ),
    ],
)
def test_decision(times, options, expected):
    assert [plan.backend for plan in decide(times, **options)] == expected


@pytest.mark.parametrize(
    ("times", "options", "cause"),
    [
        ({EXPAND: (0.2, 3)}, {"planned": (1,)}, "for other row counts; add 100 to `rows`"),
        ({EXPAND: (0.2, 1.05)}, {}, "the memory budget leaves no room"),
        ({EXPAND: (0.2, 1.05)}, {"memory_budget": 9}, "would gain too little for its memory"),
        ({EXPAND: (0.2, 3)}, {"memory_budget": 9}, "dense is the fastest for this many rows"),
        ({WALK: (3, 0.2)}, {"planned": (1,)}, "over `rows`, which 100 is not among"),
    ],
)
def test_a_reason_names_the_true_cause(times, options, cause):
    assert cause in decide(times, **options)[1].reason


def test_a_weight_that_is_read_in_place_is_not_said_to_have_no_zeros():
    estimator, options = Estimator(problem(sparsity=0), SLOW), Options(ROWS)
    plan = choice.plan(estimator, planner.select_in_place(estimator, options), options, 1)
    assert "read where it lies" in plan.reason


def test_a_plan_gives_its_time_and_reason():
    (one, many) = decide({EXPAND: (0.5, 1.05)})
    assert (one.seconds, many.seconds) == (0.5, 1.05)
    assert "50.0% zeros" in one.reason
    assert "2.00x" in one.reason
    assert "budget" in many.reason
    assert "no zeros" in decide({}, sparsity=0)[0].reason


@pytest.mark.parametrize(("many", "expected"), [(0.75, WALK), (0.7, LISTS)])
def test_a_layout_that_doubles_the_bytes_must_gain_a_quarter(many, expected):
    plans = decide(BOTH | {LISTS: (9, many)}, sparsity=0.9)
    assert [plan.backend for plan in plans] == [EXPAND, expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (Options(), EXPAND),
        (Options((1, 16)), LOOKUP),
        (Options(measure=True), LOOKUP),
    ],
)
def test_the_default_rows_also_weigh_a_few(options, expected):
    """Lists are a tenth faster at every default count, and half as fast at four rows."""
    times = {"dense": 3.0, EXPAND: 1.0, LOOKUP: 0.9}
    known = {
        (name, LINEAR, rows): Estimate(2.0 if (name, rows) == (LOOKUP, 4) else time, 0.05, "")
        for name, time in times.items()
        for rows in (1, 4, 16, 128, 1024)
    }
    selection = planner.select(Estimator(problem(sparsity=0.5), SLOW, known), options)
    assert selection.layouts == (BACKENDS[expected].layout,)


@pytest.mark.parametrize("options", [Options(quantize="int8"), Options()])
def test_an_int8_weight_weighs_only_the_default_rows_however_it_came_to_be_one(options):
    """As above. A weight that is read from an int8 file needs no `quantize`."""
    best, other = "numba_int8_windows", "numba_int8_bitmask"
    known = {
        (name, LINEAR, rows): Estimate(2.0 if (name, rows) == (best, 4) else time, 0.05, "")
        for name, time in {other: 1.0, best: 0.9}.items()
        for rows in (1, 4, 16, 128, 1024)
    }
    quantized = dataclasses.replace(problem(sparsity=0.5), format=INT8)
    selection = planner.select(Estimator(quantized, SLOW, known), options)
    assert selection.layouts == (BACKENDS[best].layout,)


def test_a_weaker_partner_does_not_earn_a_layout_its_memory():
    # Beside the lists the bitmask gains 20%, and beside the slower deep lists it gains 60%.
    times = {LOOKUP: (0.3, 9), LISTS: (9, 0.6), EXPAND: (0.9, 9), WALK: (9, 0.5)}
    deep = {"numba_lists_gemv_deep": (0.3, 9), "numba_lists_gemm_deep": (9, 0.8)}
    assert [plan.backend for plan in decide(times | deep, sparsity=0.9)] == [LOOKUP, LISTS]


@pytest.mark.parametrize(("sparsity", "budget", "count"), [(0.5, 1, 1), (0.5, 2, 2), (0.8, 1, 2)])
def test_int8_layouts_together_stay_near_a_byte_a_weight(sparsity, budget, count):
    times = {
        "numba_int8_bitmask": (0.1, 0.9),
        "numba_int8_windows": (0.9, 0.1),
        "dense": (1e-3,) * 2,
    }
    known = {
        (name, LINEAR, rows): Estimate(seconds, 0.05, "calibrated")
        for name, both in times.items()
        for rows, seconds in zip(ROWS, both, strict=True)
    }
    asked = dataclasses.replace(problem(sparsity=sparsity), format=INT8)
    options = Options(ROWS, memory_budget=budget, quantize="int8")
    selection = planner.select(Estimator(asked, SLOW, known), options)
    assert len(selection.layouts) == count
    assert all("int8" in backend.name for backend in selection.backends)  # however fast dense is


def test_weights_that_are_nearly_alike_share_predictions_in_whichever_order_they_come():
    def times(sparsity):
        estimator = estimator_for(problem(sparsity=sparsity))
        exact = estimator(BACKENDS["numba_bitmask_gemm"], 128).seconds
        (rounded,) = prediction_cache.times(estimator, BACKENDS["numba_bitmask_gemm"], (128,))
        assert rounded.seconds == pytest.approx(exact, rel=0.02)
        return rounded

    assert times(0.7) is times(0.7001)
    assert times(0.7).seconds > times(0.72).seconds


@pytest.mark.parametrize(("reading", "expected"), [(1.02, LOOKUP), (1.05, LISTS)])
def test_a_tie_on_one_layout_goes_to_the_kernel_that_computes_less(reading, expected):
    """Lookups only read here. The other kernel takes 1 second, and computes for much of it."""
    weight, options = problem(sparsity=0.7, working_set=1 << 40), Options((1,))

    def model(name, **seconds):
        work = BACKENDS[name].work(weight, 1)
        return Model({k: seconds.get(k, 0) / count for k, count in work.items() if count}, 0.05)

    models = {
        LOOKUP: model(LOOKUP, bytes_from_memory=reading),
        LISTS: model(LISTS, bytes_from_memory=0.9, row_steps=(1 - 0.9**3) ** (1 / 3)),
    }
    estimator = Estimator(weight, Pricing({**SLOW.models, **models}, SLOW.bases))
    assert estimator(BACKENDS[LISTS], 1).seconds == pytest.approx(1)
    selection = planner.select(estimator, options)
    assert choice.plan(estimator, selection, options, 1).backend == expected
