"""How good the decision is, on shapes and patterns that calibration never sees.

    python experiments/choice.py [--dlmc FOLDER]

It times every backend on each case, and scores against those timings the prices that a user might
have: each CPU's packaged ones, as they are and as a probe scales them, and three calibrations.
The worst cases are timed again, at length, and it is those timings that count.
FOLDER holds .smtx files of the Deep Learning Matrix Collection.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import resource
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import common
import numpy as np
import torch

import sparsekit as sk
from sparsekit.files.matrices import read_matrix
from sparsekit.kernels.cpu.jit.compiler import working_clock
from sparsekit.options import Options
from sparsekit.planning import choice, packaged, planner
from sparsekit.planning.analysis import problem_of
from sparsekit.planning.estimator import Estimator
from sparsekit.planning.prices import price
from sparsekit.planning.probes import cpu
from sparsekit.planning.probes.rescaling import rescaled
from sparsekit.weights.formats import FORMATS
from sparsekit.weights.matrix import as_matrix, dtype_name

SHAPES = [(130, 250), (1001, 390), (700, 2050)]  # calibration's widths are multiples of 4
SPARSITIES = [0.3, 0.6, 0.85, 0.97]
ROWS = [1, 5, 24, 200]
TIMED_AGAIN = 16
PROBES = 5
FORMAT_NAMES = "float32", "bfloat16"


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


def score(pricings, cases):
    regrets, errors = [], []
    for problem, rows, rough, times in cases:
        estimator = Estimator(problem, pricings[dtype_name(problem.dtype)])
        options = Options((rows,), None, float("inf"))
        chosen = choice.plan(estimator, planner.select(estimator, options), options, rows).backend
        predicted = {b.name: estimator(b, rows).seconds for b in planner.candidates(problem, None)}
        regrets.append(max(1.0, (rough | times)[chosen] / min(times.values())))
        ratios = {name: predicted[name] / seconds for name, seconds in times.items()}
        errors += [
            abs(ratios["dense"] / ratio - 1) for name, ratio in ratios.items() if name != "dense"
        ]
    return {
        "mean time over fastest": geometric_mean(regrets),
        "95th percentile": float(np.quantile(regrets, 0.95)),
        "worst": max(regrets),
        "median error of speed-ups": float(np.median(errors or [0])),
    }


def priced(profile=None, probed=None):
    threads = torch.get_num_threads()
    return {name: price(profile, "cpu", name, threads, probed) for name in FORMAT_NAMES}


def take_probes():
    """The readings of several probes, by format, and the seconds that the longest took."""
    probes, seconds = [], []
    while len(probes) < PROBES:
        start = working_clock()
        with contextlib.suppress(cpu.Inconclusive):
            probes.append({name: cpu.readings(FORMATS[name]) for name in FORMAT_NAMES})
        seconds.append(working_clock() - start)
    print(f"{len(seconds) - PROBES} of {len(seconds)} probes gave up")
    return probes, max(seconds)


def packaged_prices(file, dense_factor, probes):
    """The pricings that a file gives as it is, and then under each probe."""
    packaged.section.cache_clear()
    with mock.patch.object(packaged, "own_file", lambda: file):
        sections = {name: packaged.section(name) for name in FORMAT_NAMES}
    packaged.section.cache_clear()
    for name, section in sections.items():
        wrong = {n: section.models[n].scaled(dense_factor) for n in ("dense", "dense_packed")}
        sections[name] = dataclasses.replace(section, models=section.models | wrong)
    with mock.patch.object(packaged, "section", sections.get):
        scaled = [{name: rescaled(sections[name], each[name]) for name in each} for each in probes]
        return priced(), [priced(probed=each) for each in scaled]


def uncalibrated(probes):
    """Yield the name of each set of prices, and its pricings. A probed set has several."""
    own = packaged.own_file()
    others = sorted((f for f in packaged.FOLDER.iterdir() if f.name != own.name), key=str)
    for file, factor in [(own, 1), (own, 5), (own, 0.2), *((each, 1) for each in others)]:
        name = file.name.removesuffix(".json") + ("" if factor == 1 else f", dense x{factor}")
        plain, probed = packaged_prices(file, factor, probes)
        yield name, [plain]
        yield f"{name}, probed", probed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dlmc", type=Path)
    dlmc, (probes, probing_seconds) = parser.parse_args().dlmc, take_probes()
    sets = dict(uncalibrated(probes))
    seconds = {name: probing_seconds for name in sets if name.endswith("probed")}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("quick", "default", "default again"):
            start = working_clock()
            profile = sk.calibrate(effort=name.split()[0], output=Path(folder) / name)
            sets[name], seconds[name] = [priced(profile)], working_clock() - start
    print(f"at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")

    timed = [(weight, case) for weight in weights(dlmc) for case in timings(weight)]
    judges = [sets[name][0] for name in (next(iter(sets)), "quick", "default", "default again")]
    timed.sort(key=lambda pair: -max(score(each, [pair[1]])["worst"] for each in judges))
    cases = [next(timings(weight, [case[1]], 51)) for weight, case in timed[:TIMED_AGAIN]]
    cases += [case for _, case in timed[TIMED_AGAIN:]]
    results = []
    for name, pricings in sets.items():
        scores = [score(each, cases) for each in pricings]
        figures = {key: median(each[key] for each in scores) for key in scores[0]}
        results.append(
            {"prices": name, "cases": len(cases), **figures, "seconds": seconds.get(name)}
        )
    common.publish("choice", results)


if __name__ == "__main__":
    main()
