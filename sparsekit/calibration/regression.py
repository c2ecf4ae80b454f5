"""Fit a model's prices to timings."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ..backends.contract import Work
from ..planning.cost_model import FIXED, HOST, READING, Model, overlapped

OUTLIER = 0.1  # a relative error beyond this counts less and less
PULL = 0.25  # towards a prior: moving one price by a whole timing costs as a 25% error does
# Also towards a prior, for each factor of e. Without it, noise can set a price that explains little
# of any timing to zero, and a larger problem then gets that work for free.
RELATIVE_PULL = 0.1
RIDGE = 0.03  # towards zero, without a prior: it only settles what the timings leave open


def fit(
    samples: Sequence[tuple[Work, float]],
    revision: int,
    prior: Model | None = None,
    settled: Mapping[str, float] | None = None,
) -> Model:
    """Non-negative prices that minimise a robust relative error.

    `prior`, rescaled to this machine, supplies the prices that the samples say little about.
    `settled` has prices of fixed work that are known already.
    """
    import scipy.optimize  # late, since it is slow to import

    settled = settled or {}
    met = {kind for work, _ in samples for kind, count in work.items() if count > 0}
    kinds = sorted(met - settled.keys())
    seconds = np.array([time for _, time in samples])
    spent = [sum(work.get(kind, 0) * settled[kind] for kind in settled) for work, _ in samples]
    rates = (
        np.array([[work.get(kind, 0.0) for kind in kinds] for work, _ in samples])
        / seconds[:, None]
    )
    # A level's unknown is what it adds to the level before, so that its price is never lower.
    prices_of = np.eye(len(kinds))
    for near, far in itertools.combinations([kinds.index(k) for k in READING if k in kinds], 2):
        prices_of[far, near] = 1
    rates = rates @ prices_of
    # Each unknown is the largest share of a timing that its kind of work explains.
    units = rates.max(0)
    shares = rates / units
    groups = [np.array([kind in group for kind in kinds]) for group in (FIXED, READING, HOST)]
    parts = [shares * group for group in [*groups, ~np.any(groups, axis=0)]]

    if prior is None:
        anchor, pull = np.zeros(len(kinds)), RIDGE
        start = scipy.optimize.nnls(shares, np.ones(len(seconds)), maxiter=100 * len(kinds))[0]
    else:
        prior = prior.scaled(
            float(np.median([time / prior.seconds(work) for work, time in samples]))
        )
        known = np.linalg.solve(prices_of, [prior.prices.get(kind, 0.0) for kind in kinds])
        anchor, pull = known.clip(0) * units, PULL
        start = anchor

    def errors(unknowns: np.ndarray) -> np.ndarray:
        alone, read, queued, computed = (part @ unknowns for part in parts)
        device = spent / seconds + alone + overlapped(computed, read)
        return np.log(overlapped(device, queued) + 1e-9)

    anchored = anchor > 1e-6

    def penalties(unknowns: np.ndarray) -> np.ndarray:
        factors = (unknowns[anchored] / anchor[anchored] + 0.02) / 1.02
        return np.concatenate([pull * (unknowns - anchor), RELATIVE_PULL * np.log(factors)])

    solution = scipy.optimize.least_squares(
        lambda unknowns: np.concatenate([errors(unknowns), penalties(unknowns)]),
        np.where(anchored, start, start + 0.01),
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=OUTLIER,
        ftol=1e-5,
    ).x
    fitted = dict(zip(kinds, prices_of @ (solution / units), strict=True))
    prices = dict(prior.prices if prior else {}) | fitted | dict(settled)
    error = float(np.median(np.abs(np.expm1(errors(solution)))))
    return Model(
        {kind: float(f"{prices[kind]:.4g}") for kind in sorted(prices)}, round(error, 4), revision
    )
