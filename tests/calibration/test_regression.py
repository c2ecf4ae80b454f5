"""The fit, on synthetic timings."""

import numpy as np
import pytest

from sparsekit.calibration.regression import fit
from sparsekit.planning.cost_model import Model

TRUE = Model({"call": 5e-6, "products": 1e-9, "entries": 3e-9, "bytes_from_memory": 1e-10}, 0.0)


def works(count, seed=0):
    random = np.random.default_rng(seed)
    counts = 10 ** (random.uniform(0, 2, (count, 3)) + random.uniform(1, 5, (count, 1))) * [
        1,
        1,
        10,
    ]
    kinds = ["products", "entries", "bytes_from_memory"]
    return [{"call": 1.0, **dict(zip(kinds, row, strict=True))} for row in counts]


def worst_error(model):
    return max(abs(model.seconds(work) / TRUE.seconds(work) - 1) for work in works(200, seed=1))


def test_reading_overlaps_computing():
    model = Model({"call": 1.0, "products": 3.0, "bytes_from_l3": 4.0}, 0.0)
    assert model.seconds({"call": 1, "products": 1, "bytes_from_l3": 1}) == pytest.approx(
        1 + 91 ** (1 / 3)
    )


def test_exact_timings_give_back_the_prices():
    model = fit([(work, TRUE.seconds(work)) for work in works(60)], revision=3)
    assert model.prices == pytest.approx(TRUE.prices, rel=0.01)
    assert (model.revision, model.error < 0.01) == (3, True)


def test_a_farther_level_of_memory_is_never_priced_below_a_nearer_one():
    samples = [
        ({"call": 1.0, level: size}, 1e-6 + size * price)
        for level, price in [("bytes_from_l3", 2e-10), ("bytes_from_memory", 1e-10)]
        for size in (1e5, 1e6, 1e7)
    ]
    for prior in (None, Model({"bytes_from_l3": 2e-10, "bytes_from_memory": 1e-11}, 0.1)):
        prices = fit(samples, 1, prior).prices
        assert 1e-10 <= prices["bytes_from_l3"] <= prices["bytes_from_memory"] <= 2e-10


def test_noise_and_stalls_barely_move_it():
    noise = np.random.default_rng(0).lognormal(0, 0.05, 120)
    noise[::10] *= 8
    model = fit(
        [(work, TRUE.seconds(work) * n) for work, n in zip(works(120), noise, strict=True)], 1
    )
    assert worst_error(model) < 0.08
    assert 0.02 < model.error < 0.08


def test_no_price_is_negative():
    samples = [({"call": 1.0, "products": float(n)}, 100.0 - n) for n in range(1, 50)]
    assert min(fit(samples, 1).prices.values()) >= 0


def test_a_prior_is_rescaled_and_supplies_what_was_not_timed():
    in_cache = [work | {"bytes_from_memory": 0.0} for work in works(5)]
    model = fit([(work, TRUE.seconds(work)) for work in in_cache], 1, prior=TRUE.scaled(7))
    assert worst_error(model) < 0.01


def test_noise_does_not_make_barely_timed_work_free():
    timed = [work | {"entries": work["products"] / 100} for work in works(30)]
    for seed in range(8):
        noise = np.random.default_rng(seed).lognormal(0, 0.15, len(timed))
        model = fit([(w, TRUE.seconds(w) * n) for w, n in zip(timed, noise, strict=True)], 1, TRUE)
        assert model.prices["entries"] == pytest.approx(TRUE.prices["entries"], rel=0.5)


def test_timings_overrule_a_wrong_prior():
    prior = Model(dict(TRUE.prices) | {"entries": 1e-8}, 0.0)
    assert worst_error(fit([(work, TRUE.seconds(work)) for work in works(60)], 1, prior)) < 0.1
