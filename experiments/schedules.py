"""How evenly each kernel's work would divide among 16 and 64 threads. Nothing is timed or run.

    python experiments/schedules.py

It takes the units of work of the very job that a call would launch, and hands each in turn to the
thread that is free first. A unit's work is its rows of x times its rows of the weight. Balance is
the mean work of a thread that is woken over the most. Caches and memory bandwidth are left out.
"""

import heapq
import itertools
import struct

import common
import numpy as np
import torch

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.backends.cpu.numba_base import NumbaBackend
from sparsekit.backends.registry import BACKENDS
from sparsekit.kernels.cpu.frame.operands import Split
from sparsekit.weights import synthetic

SHAPES = [(768, 768), (768, 3072), (3072, 768), (1536, 4096), (4096, 4096)]
ROWS = [1, 16, 128, 1024]


def weight_for(name, shape):
    if "2_4" in name:
        return common.pruned(shape, "2:4")
    if "block" in name:
        return synthetic.pruned(shape, 0.7, "block")
    return common.pruned(shape, 0.0 if "dense" in name else 0.7)


def schedule(backend, planned, rows):
    """How many threads are woken, and their balance."""
    problem = planned.estimator.problem
    fields, _ = backend.operands(planned.stored[backend.layout], problem, rows)
    job = backend.job(fields, problem, rows)
    split = Split(*struct.unpack_from(f"{len(Split._fields)}q", job.last))
    grains = -(-split.rows // backend.tiling_for(problem, split.rows).grain)
    batches = np.diff(grains * np.arange(split.batches + 1) // split.batches)
    cuts = fields.row_blocks * np.arange(split.chunks + 1) // split.chunks
    chunks = np.diff(fields.first_rows[cuts] if hasattr(fields, "first_rows") else cuts)
    loads = [0] * job.parts
    for work in np.outer(batches, chunks).ravel():
        heapq.heapreplace(loads, loads[0] + work)
    return job.parts, float(np.mean(loads) / max(loads))


def cases(backend, threads):
    quantize = "int8" if "int8" in backend.name else None
    for shape in SHAPES:
        try:
            packed = sk.prepare(
                weight_for(backend.name, shape), backend=backend.name, quantize=quantize
            )
        except sk.UnsupportedError:  # by this CPU
            return
        for rows in ROWS:
            woken, balance = schedule(backend, planned_of(packed), rows)
            case = {"backend": backend.name, "threads": threads, "out": shape[0], "in": shape[1]}
            yield case | {"rows": rows, "woken": woken, "balance": balance}


def main() -> None:
    found, own = [], torch.get_num_threads()
    for threads, backend in itertools.product((16, 64), BACKENDS.values()):
        if isinstance(backend, NumbaBackend):
            torch.set_num_threads(threads)
            found += cases(backend, threads)
    torch.set_num_threads(own)
    common.publish("schedules", found, show=False)
    summary = []
    for (threads, name), group in itertools.groupby(found, lambda r: (r["threads"], r["backend"])):
        woken, balance = np.array([(each["woken"], each["balance"]) for each in group]).T
        row = {"threads": threads, "backend": name, "fewest woken": int(woken.min())}
        summary.append(row | {"least balance": balance.min(), "median": np.median(balance)})
    common.publish(None, summary)


if __name__ == "__main__":
    main()
