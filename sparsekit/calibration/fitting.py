"""From timed races to a profile's models, and how far to trust them."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..backends.contract import Work
from ..backends.cpu.numba_base import NumbaBackend
from ..backends.registry import BACKENDS
from ..planning.cost_model import Model
from .regression import fit
from .sampling import Race

HELD_OUT = 5  # one weight in this many is left out of a trial fit
STEADYING = 0.5  # memory-bound work drifts less than the control does, so correct by half
# Our kernels are all called by the same code, so they get one price for it. Fitted apart, these
# prices take up each model's own errors, which then decide between kernels on small products.
SHARED = ("call", "cold_call", "launch")


def control_seconds(weights: Sequence[Sequence[Race]]) -> float:
    return statistics.median(race.control for races in weights for race in races if race.control)


def fit_models(weights: Sequence[Sequence[Race]], priors: Mapping[str, Model]) -> dict[str, Model]:
    """Fit a model for each name that was timed. `weights` holds the races on each weight."""
    usual = control_seconds(weights)
    timings: dict[str, list[tuple[Work, float]]] = defaultdict(list)
    for races in weights:
        for race in races:
            drift = ((race.control or usual) / usual) ** STEADYING
            for sample in race.samples:
                timings[sample.name].append((sample.work, sample.seconds / drift))

    def fitted(name: str, settled: Mapping[str, float] | None = None) -> Model:
        revision = BACKENDS[name].revision if name in BACKENDS else 1
        return fit(timings[name], revision, priors.get(name), settled)

    models = {name: fitted(name) for name in timings}
    ours = [name for name in models if isinstance(BACKENDS.get(name), NumbaBackend)]
    shared = {}
    for kind in SHARED:
        if prices := [models[n].prices[kind] for n in ours if kind in models[n].prices]:
            shared[kind] = statistics.median(prices)
    return models | {name: fitted(name, shared) for name in ours}


def blended(
    fitted: Mapping[str, Model], others: Mapping[str, Model], share: float
) -> dict[str, Model]:
    """The fitted models, whose prices count for `share` of a mean with those of the others."""

    def mean(model: Model, other: Mapping[str, float]) -> Model:
        prices = {
            kind: float(f"{share * price + (1 - share) * other.get(kind, price):.4g}")
            for kind, price in model.prices.items()
        }
        return Model(prices, model.error, model.revision)

    return {
        name: mean(m, others[name].prices) if name in others else m for name, m in fitted.items()
    }


def held_out_error(weights: Sequence[Sequence[Race]], priors: Mapping[str, Model]) -> float:
    """The median relative error of speed-ups over `F.linear`, on weights left out of a fit."""
    left_out = range(1, len(weights), HELD_OUT)
    models = fit_models([races for i, races in enumerate(weights) if i not in left_out], priors)
    errors = []
    for race in (race for i in left_out for race in weights[i]):
        ratios = {
            s.name: models[s.name].seconds(s.work) / s.seconds
            for s in race.samples
            if s.name in models
        }
        if baseline := ratios.pop("dense", None):
            errors += [abs(baseline / ratio - 1) for ratio in ratios.values()]
    return round(statistics.median(errors or [0.0]), 4)  # none, where only dense can run
