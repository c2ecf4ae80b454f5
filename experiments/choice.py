"""How good the decision is, on shapes and patterns that calibration never sees.

    python experiments/choice.py [--dlmc FOLDER]

It calibrates twice, times every backend on each case, and scores the packaged defaults and both
profiles against those timings. The worst cases are timed again, at length, and it is those timings
that count. FOLDER holds .smtx files of the Deep Learning Matrix Collection.
"""

import argparse
import functools
import itertools
import resource
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import common
import numpy as np
import torch

import sparsekit as sk
from sparsekit.calibration.sampling import working_clock
from sparsekit.files.matrices import read_matrix
from sparsekit.options import Options
from sparsekit.planned import problem_of
from sparsekit.planning import planner
from sparsekit.planning.estimator import Estimator
from sparsekit.planning.prices import price
from sparsekit.report import calibration
from sparsekit.weights.matrix import as_matrix, dtype_name

SHAPES = [(130, 250), (1001, 390), (700, 2050)]  # calibration's widths are multiples of 4
SPARSITIES = [0.3, 0.6, 0.85, 0.97]
ROWS = [1, 5, 24, 200]
MATTERS = 1.1
TIMED_AGAIN = 8


def weights(dlmc):
    for dtype, shape, sparsity in itertools.product(
        [torch.float32, torch.bfloat16], SHAPES, SPARSITIES
    ):
        yield common.pruned(shape, sparsity, dtype)
    for path in sorted(dlmc.glob("*.smtx")) if dlmc else ():
        yield as_matrix(read_matrix(path)[1]).to_dense()


def timings(weight, counts=ROWS, rounds=7):
    """For each row count: the problem, and the seconds of each backend through a layer."""
    problem = problem_of(as_matrix(weight))
    layers = {
        b.name: common.sparse_layer(weight, backend=b.name)
        for b in planner.candidates(problem, None)
    }
    for rows in counts:
        x = common.inputs(weight, rows)
        calls = {name: functools.partial(layer, x) for name, layer in layers.items()}
        once = {}
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            once[name] = time.perf_counter() - start
        # Those far behind keep their rough time, which is enough to show that picking one was bad.
        near = [
            name for name in calls if once[name] < 3 * min(once.values()) + 1e-4 or name == "dense"
        ]
        yield problem, rows, once, common.race({name: calls[name] for name in near}, rounds, 0.001)


def score(profile, cases):
    choices, regrets, errors = [], [], []
    for problem, rows, rough, times in cases:
        pricing = price(profile, "cpu", dtype_name(problem.dtype), problem.threads)
        estimator, options = (
            Estimator(problem, pricing),
            Options((rows,), None, float("inf")),
        )
        chosen = planner.plan(estimator, planner.select(estimator, options), options, rows).backend
        predicted = {b.name: estimator(b, rows).seconds for b in planner.candidates(problem, None)}
        choices.append((rough | times)[chosen])
        regrets.append(max(1.0, choices[-1] / min(times.values())))
        ratios = {name: predicted[name] / seconds for name, seconds in times.items()}
        errors += [
            abs(ratios["dense"] / ratio - 1) for name, ratio in ratios.items() if name != "dense"
        ]
    figures = {
        "mean time over fastest": geometric_mean(regrets),
        "95th percentile": float(np.quantile(regrets, 0.95)),
        "worst": max(regrets),
        "median error of speed-ups": float(np.median(errors or [0])),
    }
    return choices, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dlmc", type=Path)
    dlmc, profiles, seconds = parser.parse_args().dlmc, {"packaged defaults": None}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, effort in [
            ("quick", "quick"),
            ("default", "default"),
            ("default again", "default"),
        ]:
            start = working_clock()
            profiles[name] = sk.calibrate(effort=effort, output=Path(folder) / name)
            seconds[name] = working_clock() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    calibration.plot(profiles["default"], common.result_path("crossover", ".png"))

    timed = [(weight, case) for weight in weights(dlmc) for case in timings(weight)]
    timed.sort(key=lambda pair: -max(score(p, [pair[1]])[1]["worst"] for p in profiles.values()))
    cases = [next(timings(weight, [case[1]], 51)) for weight, case in timed[:TIMED_AGAIN]]
    cases += [case for _, case in timed[TIMED_AGAIN:]]
    scores = {name: score(profile, cases) for name, profile in profiles.items()}
    results = []
    for name, (choices, figures) in scores.items():
        # Two profiles disagree where the backends that they pick differ by enough to matter.
        pairs = zip(choices, scores["default"][0], strict=True)
        agree = float(np.mean([max(pair) <= MATTERS * min(pair) for pair in pairs]))
        cost = {"seconds": seconds.get(name), "peak GB": peak if name in seconds else None}
        results.append(
            {"profile": name, "cases": len(cases), **figures, "agrees with default": agree, **cost}
        )
    common.publish("choice", results)


if __name__ == "__main__":
    main()
