"""The backend for one row count on the layouts that are held, and the reason in words."""

import math

from ..backends.contract import Backend, Problem, is_beyond_layers
from ..backends.matmul import MATMUL
from ..backends.registry import DENSE, TORCH_CSR, dense_int8
from ..options import Options
from .estimator import TIMED, Estimator
from .planner import TIE, Plan, Selection, allowance, select
from .prices import UNKNOWN

WORTHWHILE = 1.1  # the least gain for which other options are suggested


def plan(estimator: Estimator, selection: Selection, options: Options, rows: int) -> Plan:
    """The fastest backend on the layouts that are held."""
    problem = estimator.problem
    times = {backend: estimator(backend, rows) for backend in selection.backends}
    if not (known := {b: time for b, time in times.items() if time.basis != UNKNOWN}):
        return _unpriced_plan(problem, selection, options)
    times = known
    enough = min(time.seconds for time in times.values()) * TIE
    tied = [backend for backend, time in times.items() if time.seconds <= enough]
    winner = tied[0]
    if len(tied) > 1:
        # Memory's speed swings on a shared host. If it was slow in calibration, kernels tie that
        # are far apart at other times, and the one that computes less is then the faster.
        winner = min(
            tied, key=lambda b: (b.layout.nbytes(problem), estimator.without_reading(b, rows))
        )
    stock = estimator(_baseline(problem), rows)
    gain = math.nan if stock.basis == UNKNOWN else stock.seconds / times[winner].seconds
    reason = _reason(estimator, selection, options, winner, gain, rows)
    basis = _BASES[times[winner].basis]
    if times[winner].basis in TIMED and stock.basis not in (*TIMED, UNKNOWN):
        basis += ", against a prediction"
    return Plan(winner.name, times[winner].seconds, f"{reason} ({basis})")


def _baseline(problem: Problem) -> Backend:
    """What a plan's reason compares it with: what would run without sparsekit."""
    return TORCH_CSR if problem.is_matrix and problem.operation is MATMUL else DENSE


def _unpriced_plan(problem: Problem, selection: Selection, options: Options) -> Plan:
    """The plan when none of the backends that are held has a price."""
    winner = DENSE if DENSE in selection.backends else selection.backends[0]
    if options.backend is not None:
        cause = f"backend={options.backend!r} was asked for; its time is unknown"
    elif winner is DENSE:
        cause = "it runs dense"
    else:
        cause = "no other layout is held; its time is unknown"
    return Plan(winner.name, math.nan, f"{cause} {until_calibrated(problem)}")


def until_calibrated(problem: Problem) -> str:
    """The end of a sentence that says how a backend with no prices can get some."""
    if problem.gpu is None and problem.hardware != "cpu":
        return f"on {problem.device.type}, where sparsekit has no kernels"
    if problem.gpu and problem.hardware != problem.gpu.label:
        return f"until `sparsekit.calibrate(device='{problem.device}')` has been run with TF32 on"
    dtype = problem.format.name
    return f"until `sparsekit calibrate --device {problem.device} --dtype {dtype}` has been run"


_BASES = {
    "measured": "measured",
    "similar": "timed on a similar weight",
    "calibrated": "calibrated",
    "estimated": "estimated from another dtype or thread count",
    "probed": "default prices, scaled by a quick timing; not calibrated",
    "default": "default prices, not calibrated",
}


def _reason(
    estimator: Estimator,
    selection: Selection,
    options: Options,
    winner: Backend,
    gain: float,
    rows: int,
) -> str:
    problem = estimator.problem
    structure = problem.structure
    baseline, speed = _baseline(problem), ""
    if winner is not baseline and not math.isnan(gain):
        other = problem.operation.stock_name if baseline is DENSE else "torch CSR"
        speed = f"{gain:.2f}x the speed of {other} expected"
    if selection.is_fallback:
        cause = "a kernel failed its trial" if problem.gpu else "a kernel could not be compiled"
    elif options.backend is not None:
        cause = f"backend={options.backend!r} was asked for"
    elif selection.over_budget:
        cause = "nothing fits the memory budget, and this layout is the smallest"
    elif not winner.layout.is_dense:
        cause = f"{structure.sparsity:.1%} zeros"
        if is_beyond_layers(problem):
            cause = f"{structure.nnz / structure.shape[0]:.3g} entries a row"
        if gain < 1 and baseline is DENSE:
            cause += f", but {_why_nothing_faster(problem, selection, options, rows)}"
    elif winner is DENSE and problem.format.is_quantized:
        cause = lacking_int8(problem)
    elif selection.is_in_place:
        cause = "the weight is read where it lies, so any zeros go unused"
    elif structure.nnz == problem.weights:
        cause = "the weight has no zeros"
    elif not selection.is_dense:
        cause = f"at {structure.sparsity:.1%} zeros, dense is the fastest for this many rows"
    else:
        is_weighed = rows in options.weighed_rows(problem.format)
        wanted = "" if is_weighed else f", which {rows:,} is not among"
        cause = f"at {structure.sparsity:.1%} zeros, no sparse layout pays over `rows`{wanted}"
        cause += remedy(estimator, options)
    if problem.format.is_quantized:
        cause = f"{problem.format.name}, {cause}"
    return f"{cause}; {speed}" if speed else cause


def lacking_int8(problem: Problem) -> str:
    """Why a GPU has only `F.linear` for an int8 weight."""
    return f"no int8 kernel can take it: {dense_int8(problem)[-1].refusal(problem)}"


def remedy(estimator: Estimator, options: Options) -> str:
    """The end of a sentence on a weight that runs dense on a GPU: what would make its zeros pay."""
    if estimator.problem.gpu is None:
        return ""

    def pays(own: Estimator, **given: object) -> bool:
        backends = select(own, options.updated(given)).backends
        return min(own(each, 1).seconds for each in backends) * WORTHWHILE < own(DENSE, 1).seconds

    for own, how in [
        (estimator, "with"),
        (estimator.frozen(), "in a CUDA graph, by `freeze` with"),
    ]:
        ways = ["rows=1"] * pays(own, rows=(1,)) + ["memory_budget=2"] * pays(own, memory_budget=2)
        if ways:
            return f"; at one row its zeros would pay {how} {' or '.join(ways)}"
    return ""


def _why_nothing_faster(problem: Problem, selection: Selection, options: Options, rows: int) -> str:
    """Why a weight holds only layouts that lose to dense at this row count."""
    if options.generates:
        return f"its layout was chosen for generating one row at a time; pass rows={rows} for this"
    if rows not in options.weighed_rows(problem.format):
        return f"its layout was chosen for other row counts; add {rows:,} to `rows`"
    if selection.nbytes + problem.dense_bytes > allowance(problem, options):
        return "the memory budget leaves no room for a dense copy as well"
    return "a dense copy as well would gain too little for its memory"
