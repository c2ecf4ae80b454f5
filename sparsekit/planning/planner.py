"""The decision: which layouts to hold, and which backends may run. It reads no clock or weight."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.contract import Backend, Layout, Problem, is_beyond_layers
from ..backends.registry import DENSE, DENSE_SIMD, TORCH_CSR, requested
from ..backends.torch_csr import too_large
from ..errors import UnsupportedError
from ..migrations import Renamed
from ..options import Options
from . import prediction_cache
from .estimator import TIMED, Estimate, Estimator
from .objective import Objective, objective

TIE = 1.03  # of times and of sizes. In a tie the smaller wins, then dense, and then the faster.
WORST_LOSS = 1.2  # to F.linear, at any one of the planned row counts
LEAST_MARGIN = 1.1  # of that loss, at least this much is kept for the prediction's own error
LEAST_DENSE_GAIN = 1.05  # over F.linear, for which a layer is given our own dense kernel
MOST_LAYOUTS = 3
EARNING = 0.25  # a layout that doubles the bytes must be this much faster at a planned row count
LARGEST_SET = 1.3  # times its format's dense size: what several layouts may take of a budget of 1
MATRIX_ALLOWANCE = 1.5  # times its size in CSR: the most that a sparse matrix takes of that budget
SMALL_MATRIX = 256 << 10  # bytes that any matrix may take


@dataclass(frozen=True)
class Plan(Renamed):
    """How one row count runs."""

    backend: str
    seconds: float  # NaN where the backend has no prices, as for float64 on an uncalibrated GPU
    reason: str


@dataclass(frozen=True)
class Selection:
    """The layouts to hold, and the backends that may run on them."""

    layouts: tuple[Layout, ...]
    backends: tuple[Backend, ...]
    nbytes: int  # tile padding aside
    over_budget: bool = False
    is_fallback: bool = False  # dense, because a kernel could not be compiled
    is_in_place: bool = False  # dense, because the weight has to stay where it is

    @property
    def is_dense(self) -> bool:
        return all(layout.is_dense for layout in self.layouts)

    @classmethod
    def only(cls, backend: Backend) -> "Selection":
        """The selection of one backend, for a choice that is already made."""
        return cls((backend.layout,), (backend,), 0)


def allowed(problem: Problem, backend: str | None) -> list[Backend]:
    """The backends that the option `backend` lets a plan use.

    A quantised weight runs dense only if that is asked for by name. `F.linear` does not round x, so
    the answers would otherwise depend on the profile. On a GPU, a sparse matrix stays in CSR, since
    any other layout would wait for the device at each call to learn whether b is finite.
    """
    if backend is None and problem.format.is_quantized:
        return [each for each in requested(None) if problem.format in each.formats]
    if backend is None and problem.is_matrix and problem.gpu:
        in_csr = [each for each in requested(None) if each.layout.name == TORCH_CSR.layout.name]
        if any(each.refusal(problem) is None for each in in_csr):
            return in_csr
    if backend is None and problem.is_matrix and too_large(problem):
        return [each for each in requested(None) if not each.layout.is_dense]
    return requested(backend)


def contenders(problem: Problem) -> list[Backend]:
    """The backends to compare: all that can take the weight, `F.linear` among them."""
    return [each for each in requested(None) if each.refusal(problem) is None]


def candidates(problem: Problem, backend: str | None) -> list[Backend]:
    """The allowed backends that can take the weight; an error with the reasons if none can."""
    reasons = {each: each.refusal(problem) for each in allowed(problem, backend)}
    if able := [each for each, reason in reasons.items() if reason is None]:
        return able
    named = {each.name: reason for each, reason in reasons.items() if reason}
    why = "; ".join(dict.fromkeys(named.values()))
    if backend is None and problem.gpu and problem.format.is_quantized:
        return [DENSE]  # x is not rounded there, so its answers are the same
    if backend is None:
        remedy = "Leave `quantize` out" if problem.format.is_quantized else "Split it"
        raise UnsupportedError(
            f"no {problem.format.name} backend can take this weight: {why}. {remedy}.", named
        )
    raise UnsupportedError(
        f"the backend {backend!r} cannot take this weight: {why}. "
        "Leave `backend` out to have one chosen.",
        named,
    )


def allowance(problem: Problem, options: Options) -> float:
    """The most bytes to hold. For a sparse matrix, its size in CSR is a limit too."""
    budget = options.memory_budget * max(problem.dense_bytes, 1)
    if not problem.is_matrix:
        return budget
    usual = max(MATRIX_ALLOWANCE * TORCH_CSR.layout.nbytes(problem), SMALL_MATRIX)
    return min(budget, usual * max(options.memory_budget, 1))


def select(estimator: Estimator, options: Options) -> Selection:
    """Choose the layouts that fit the budget and give the least time, by the `objective`."""
    problem = estimator.problem
    budget, rows = allowance(problem, options), options.weighed_rows(problem.format)
    able = _worth_considering(estimator, options, budget)
    if DENSE in able and DENSE_SIMD in able and not _own_dense_pays(estimator, options):
        able.remove(DENSE_SIMD)
    costs: dict[Layout, list[float]] = {}  # the logarithm of its best time at each row count
    doubts: dict[Layout, float] = {}
    for backend in able:
        times = prediction_cache.times(estimator, backend, rows)
        own = [math.log(time.seconds) for time in times]
        doubts[backend.layout] = max(doubts.get(backend.layout, 0), *map(_doubt, times))
        costs[backend.layout] = list(map(min, own, costs.get(backend.layout, own)))
    sizes = {layout: layout.nbytes(problem) for layout in costs}

    def selection(layouts: Sequence[Layout], over_budget: bool = False) -> Selection:
        backends = tuple(backend for backend in able if backend.layout in layouts)
        return Selection(
            tuple(layouts), backends, sum(sizes[each] for each in layouts), over_budget
        )

    # Forcing a backend waives the budget for one layout, not for a second copy of the weight.
    singles = [each for each in costs if sizes[each] <= budget or options.backend is not None]
    if not singles:
        return selection([min(costs, key=sizes.__getitem__)], over_budget=True)
    largest_set = options.memory_budget * LARGEST_SET * problem.weights * problem.format.bits / 8
    score = objective(rows, options.generates)
    offers = list(_offers(singles, costs, sizes, min(budget, largest_set), score))
    if DENSE in able and DENSE.layout in singles:
        stock = prediction_cache.times(estimator, DENSE, rows)
        offers = [
            o
            for o in offers
            if o.layouts == (DENSE.layout,) or _beats_stock(o, stock, doubts, score, options)
        ]
    enough = min(score(offer.costs) for offer in offers) + math.log(TIE)
    tied = [offer for offer in offers if score(offer.costs) <= enough]
    small_enough = min(offer.size for offer in tied) * TIE
    small = [offer for offer in tied if offer.size <= small_enough]
    best = min(small, key=lambda o: (DENSE.layout not in o.layouts, score(o.costs), o.size))
    return selection(best.layouts)


def select_in_place(estimator: Estimator, options: Options, is_row_major: bool = True) -> Selection:
    """Choose the backends for a dense weight that is to stay where it is."""
    problem = estimator.problem
    backends: tuple[Backend, ...] = (DENSE,)
    if is_row_major and options.backend != DENSE.name and DENSE_SIMD.refusal(problem) is None:
        if options.backend == DENSE_SIMD.name:
            backends = (DENSE_SIMD,)
        elif _own_dense_pays(estimator, options):
            backends = (DENSE, DENSE_SIMD)
    return Selection((DENSE.layout,), backends, problem.dense_bytes, is_in_place=True)


def _own_dense_pays(estimator: Estimator, options: Options) -> bool:
    """Whether our dense kernel surely gains, taken at the row counts where it is the faster."""
    if not estimator.knows(DENSE_SIMD, options.rows[0]):
        return False
    rows = options.weighed_rows(estimator.problem.format)
    both = [prediction_cache.times(estimator, each, rows) for each in (DENSE, DENSE_SIMD)]
    times = list(zip(*both, strict=True))[: len(rows)]  # in the weight's own operation
    gains = [max(math.log(stock.seconds / ours.seconds), 0.0) for stock, ours in times]
    doubt = max(math.hypot(_doubt(stock), _doubt(ours)) for stock, ours in times)
    return sum(gains) / len(gains) >= math.log(max(LEAST_DENSE_GAIN, 1 + doubt))


def _worth_considering(estimator: Estimator, options: Options, budget: float) -> list[Backend]:
    """The candidates that have a price. One that has none is chosen only if nothing else will do.

    Prices are looked at first, since on a GPU a backend answers `refusal` by running a trial.
    """
    problem = estimator.problem
    priced = [
        backend
        for backend in allowed(problem, options.backend)
        if (backend is DENSE or estimator.knows(backend, options.rows[0]))
        and backend.refusal(problem) is None
    ]
    if is_beyond_layers(problem):
        priced = [each for each in priced if each.layout.skips_zeros] or priced
    is_dense_too_large = options.backend is None and problem.dense_bytes > budget
    if not priced or (is_dense_too_large and all(b.layout is DENSE.layout for b in priced)):
        return candidates(problem, options.backend)
    return priced


class _Offer(NamedTuple):
    layouts: tuple[Layout, ...]
    size: int
    costs: list[float]


def _offers(
    layouts: Sequence[Layout],
    costs: Mapping[Layout, list[float]],
    sizes: Mapping[Layout, int],
    budget: float,
    score: Objective,
) -> Iterable[_Offer]:
    """Each layout alone, then the sets within the budget in which every member earns its memory."""
    offers = [_Offer((layout,), sizes[layout], costs[layout]) for layout in layouts]
    newest = list(enumerate(offers))
    for _ in range(MOST_LAYOUTS - 1):
        grown = []
        for last, offer in newest:
            for i, layout in itertools.islice(enumerate(layouts), last + 1, None):
                if (size := offer.size + sizes[layout]) <= budget:
                    best = list(map(min, offer.costs, costs[layout]))
                    if best != offer.costs and best != costs[layout]:
                        grown.append((i, _Offer((*offer.layouts, layout), size, best)))
        offers += [offer for _, offer in grown]
        newest = grown
    # A set that is no better than a refused one could have earned only by a weaker member.
    refused = [o for o in offers if not all(_earns(each, o, costs, sizes) for each in o.layouts)]
    return [
        o for o in offers if len(o.layouts) == 1 or not any(_matches(r, o, score) for r in refused)
    ]


def _matches(offer: _Offer, other: _Offer, score: Objective) -> bool:
    """Whether an offer is no larger than another, and at least ties with it in speed."""
    slower_by = score(offer.costs) - score(other.costs)
    return offer.size <= other.size and slower_by <= math.log(TIE)


def _earns(
    layout: Layout, offer: _Offer, costs: Mapping[Layout, list[float]], sizes: Mapping[Layout, int]
) -> bool:
    """Whether a layout beats the rest of an offer, at some row count, by enough for its bytes."""
    others = [costs[each] for each in offer.layouts if each is not layout]
    if not others:
        return True
    gain = max(min(rest) - own for own, *rest in zip(costs[layout], *others, strict=True))
    growth = min(sizes[layout] / max(offer.size - sizes[layout], 1), 1)
    return gain >= math.log(1 + EARNING * growth)


def _doubt(time: Estimate) -> float:
    """The estimate's relative error. Zero for packaged prices, which already include a margin."""
    return time.error if time.basis in (*TIMED, "calibrated") else 0.0


def _beats_stock(
    offer: _Offer,
    stock: Sequence[Estimate],
    doubts: Mapping[Layout, float],
    score: Objective,
    options: Options,
) -> bool:
    """Whether the offer beats `F.linear` overall, and loses little to it at any one row count.

    The less sure the times are, the smaller is the loss that may be predicted. In generation a
    prompt may lose any amount, so long as its tokens make up for that.
    """
    doubt = math.hypot(max(map(_doubt, stock)), max(doubts[layout] for layout in offer.layouts))
    margin = min(max(1 + doubt, LEAST_MARGIN), WORST_LOSS)
    theirs = [math.log(time.seconds) for time in stock]
    worst = max(ours - own for ours, own in zip(offer.costs, theirs, strict=True))
    # Another dense kernel saves no memory, so it is worth the risk only for a gain that is sure.
    saves_memory = not all(layout.is_dense for layout in offer.layouts)
    least_gain = 0.0 if saves_memory else math.log(1 + 2 * doubt)
    is_safe = options.generates or worst <= math.log(WORST_LOSS / margin)
    return is_safe and score(theirs) - score(offer.costs) > least_gain
