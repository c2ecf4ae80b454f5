"""Scale a section's prices to agree with a few timings. Pure: no clock and no weights."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...backends.contract import Work
from ...backends.counting import KNOTS
from ..cost_model import FIXED, HOST, READING, Model
from ..profiles import Section

LAUNCH = "launch"
TOLERANCE = 1.1  # so much of a factor's distance from the common one is put down to noise
SWEEPS = 5
FARTHEST = 3.0  # a factor is solved for within this multiple of its own reading's plain ratio


class Reading(NamedTuple):
    """One backend's time for one product."""

    rows: int
    work: Work
    seconds: float


@dataclasses.dataclass(frozen=True)
class Readings:
    """All that a probe timed. Each backend's first reading is of a tiny product."""

    libraries: Mapping[str, Sequence[Reading]]
    kernels: Mapping[str, Sequence[Reading]]
    kin: Mapping[str, str]  # for a kernel that was not timed, the one that stands for it
    launch: float | None  # seconds to start and join the threads, if there are several
    is_team_shared: bool = True  # the libraries use those threads too


def rescaled(section: Section, readings: Readings) -> Section:
    """The section as it might have been measured where the readings were taken.

    A kernel gets one factor for the cost of a call, and one for its work. A library gets one for
    each row count that was timed, since AMX, say, speeds up many rows and leaves one as it was.
    What was not timed gets the kernels' median.
    """
    models = {name: _with_launch(model, readings.launch) for name, model in section.models.items()}
    found = {name: _kernel(models[name], timed) for name, timed in readings.kernels.items()}
    usual_call = statistics.median(each.call for each in found.values())
    surest = sorted(found.values(), key=lambda each: each.sureness)[len(found) // 2 :]
    usual = statistics.median(each.work for each in surest)
    own = {
        name: (call, usual * (work / usual) ** sureness)
        for name, (call, work, sureness) in found.items()
    }
    for name, model in models.items():
        if timed := readings.libraries.get(name, ()):
            call, *by_rows = _solved(model, _launching(timed, readings), goes_by_rows=True)
            rows = [each.rows for each in timed[1:]]
        else:
            call, work = own.get(readings.kin.get(name, name), (usual_call, usual))
            rows, by_rows = [1], [work]
        nearer = [_nearer(factor, usual) for factor in by_rows]
        models[name] = _scaled(model, _nearer(call, usual_call), rows, nearer)
    return dataclasses.replace(section, models=models, control=section.control * usual)


def rescaled_on_a_gpu(
    section: Section,
    tiny: Reading,
    readings: Mapping[str, Sequence[Reading]],
    hosts: Mapping[str, float],
) -> Section:
    """Likewise for a GPU, from each backend's device time at one row and many, and its host time.

    `tiny` is a dense product, which gives every backend's fixed costs. What was not timed follows
    the dense product.
    """
    dense = section.models["dense"]
    call, usual, _ = _solved(dense, [tiny, *readings["dense"]], goes_by_rows=True)
    models = {}
    for name, model in section.models.items():
        rows, nearer, launch = [1], [usual], {"device_call": 1.0}
        if timed := readings.get(name):
            fixed = Reading(1, launch, call * model.seconds(launch))
            by_rows = _solved(model, [fixed, *timed], goes_by_rows=True)[1:]
            rows, nearer = [each.rows for each in timed], [_nearer(each, usual) for each in by_rows]
        like = name if timed else "dense"
        host = hosts[like] / section.models[like].prices["host_call"]
        queueing = {kind: model.prices[kind] * host for kind in HOST & model.prices.keys()}
        scaled = _scaled(model, call, rows, nearer)
        models[name] = dataclasses.replace(scaled, prices={**scaled.prices, **queueing})
    return dataclasses.replace(section, models=models)


def _with_launch(model: Model, seconds: float | None) -> Model:
    if seconds is None or LAUNCH not in model.prices:
        return model
    return dataclasses.replace(model, prices={**model.prices, LAUNCH: seconds})


def _launching(timed: Sequence[Reading], readings: Readings) -> list[Reading]:
    """A library's readings, with a launch added to a tiny product that cannot have had one.

    A library has no price for a launch, and starts its threads for all but the tiniest products.
    """
    tiny, *others = timed
    if readings.is_team_shared and tiny.seconds < (readings.launch or 0.0):
        tiny = tiny._replace(seconds=tiny.seconds + (readings.launch or 0.0))
    return [tiny, *others]


class _Factors(NamedTuple):
    call: float
    work: float
    sureness: float  # of `work`: the largest share of a reading that calls and launches leave to it


def _kernel(model: Model, timed: Sequence[Reading]) -> _Factors:
    call, *by_rows = _solved(model, timed)
    shares = [
        model.seconds({kind: count for kind, count in each.work.items() if kind not in FIXED})
        / model.seconds(each.work)
        for each in timed[1:]
    ]
    return _Factors(call, math.exp(np.average(np.log(by_rows), weights=shares)), max(shares))


def _solved(model: Model, timed: Sequence[Reading], goes_by_rows: bool = False) -> list[float]:
    """For each reading, the factor on its main prices with which the model would predict it."""
    rows = [each.rows for each in timed[1:]]
    factors = plain = np.array([each.seconds / model.seconds(each.work) for each in timed])
    for _ in range(SWEEPS):
        errors = []
        for number, each in enumerate(timed):
            if goes_by_rows:
                trial = _scaled(model, factors[0], rows, list(factors[1:]))
            else:
                trial = _scaled(model, factors[0], [1], [factors[max(number, 1)]])
            errors.append(each.seconds / trial.seconds(each.work))
        factors = (factors * errors).clip(plain / FARTHEST, plain * FARTHEST)
    return factors.tolist()


def _scaled(model: Model, call: float, rows: Sequence[int], by_rows: Sequence[float]) -> Model:
    """The model with its fixed prices times `call`, and the rest times a factor for their rows.

    Reading is what one row spends its time on, and the other work is what many rows do.
    """
    at_knots = np.exp(np.interp(np.log(KNOTS), np.log(rows), np.log(by_rows))).tolist()
    factors = {f"products_at_{knot}_rows": each for knot, each in zip(KNOTS, at_knots, strict=True)}
    factors |= dict.fromkeys(READING, by_rows[0]) | dict.fromkeys(FIXED, call) | {LAUNCH: 1.0}
    prices = {kind: price * factors.get(kind, by_rows[-1]) for kind, price in model.prices.items()}
    return dataclasses.replace(model, prices={kind: float(each) for kind, each in prices.items()})


def _nearer(factor: float, usual: float) -> float:
    """The factor, moved towards the usual one by up to `TOLERANCE`."""
    distance = math.log(factor / usual)
    return usual * math.exp(math.copysign(max(abs(distance) - math.log(TOLERANCE), 0), distance))
