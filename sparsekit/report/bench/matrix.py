"""Time `a @ b` for a matrix that arrived sparse, beside scipy and torch CSR, and check each."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ...api.functional import matmul
from ...api.packed import public
from ...backends.csr_counting import csr_bytes
from ...backends.matmul import MATMUL
from ...backends.registry import TORCH_CSR
from ...backends.source import Source
from ...host.timing import Timer
from ...ops.packing import pack
from ...options import Options
from ...weights.matrix import SparseMatrix, dtype_name
from ...weights.numerics import SparseReference
from .. import text
from ..explain.matrix import gains_over_peers
from .layer import ROUNDS, SECONDS

PREPARED, RAW, SCIPY, TORCH = "prepared", "unprepared", "scipy", "torch CSR"
FEWEST_ROUNDS = 3


def benchmark(
    matrix: SparseMatrix, options: Options, progress: Callable[[str], object]
) -> dict[str, Any]:
    """The facts, for a matrix on the CPU. `options.rows` are the widths of b."""
    progress("packing")
    planned = pack(matrix, options)
    problem, packed = planned.estimator.problem, public(planned)
    tensor = TORCH_CSR.layout.pack(Source(matrix), problem, ()).tensor
    indices = matrix.columns, matrix.offsets.astype(np.int32)
    exact = scipy.sparse.csr_array((matrix.values.double().numpy(), *indices), matrix.shape)
    array = exact.astype(dtype_name(matrix.dtype)) if matrix.dtype.itemsize > 2 else None

    results = []
    for columns in options.rows:
        shape = (matrix.shape[1], columns) if columns > 1 else (matrix.shape[1],)
        generator = torch.Generator().manual_seed(columns)
        b = (torch.rand(shape, generator=generator) - 0.5).to(matrix.dtype)
        calls: dict[str, Callable[[], Any]] = {PREPARED: functools.partial(matmul, packed, b)}
        if array is None:
            calls[RAW] = functools.partial(matmul, tensor, b)
        else:
            calls[RAW] = functools.partial(matmul, array, b.numpy())
            calls[SCIPY] = functools.partial(array.__matmul__, b.numpy())
        if TORCH_CSR.refusal(problem) is None:
            calls[TORCH] = functools.partial(_by_torch, tensor, b)
        progress(f"timing {text.plural(columns, 'column')}")
        plan = planned.plan(columns, MATMUL)
        result = {"columns": columns, "chosen": plan.backend, "reason": plan.reason}
        results.append(result | _race(calls, SparseReference(exact, b)))
    return {"nbytes": planned.nbytes, "csr_nbytes": csr_bytes(problem), "results": results}


def _by_torch(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if b.itemsize > 2:
        return a @ b
    return torch.sparse.mm(a, b.view(len(b), -1), "sum").view(len(a), *b.shape[1:])


def _race(calls: Mapping[str, Callable[[], Any]], reference: SparseReference) -> dict[str, Any]:
    correct = {name: reference.accepts(torch.as_tensor(call())) for name, call in calls.items()}
    once = sum(map(Timer().seconds, calls.values()))
    rounds = min(max(int(SECONDS / once), FEWEST_ROUNDS), ROUNDS)
    timings = Timer(rounds, retries=int(rounds == ROUNDS)).race(calls)

    def over(peer: str, name: str) -> float | None:
        return timings[peer].seconds / timings[name].seconds if peer in timings else None

    products = [
        {
            "name": name,
            "seconds": timing.seconds,
            "spread": timing.spread,
            "speedup_over_scipy": over(SCIPY, name),
            "speedup_over_torch_csr": over(TORCH, name),
            "correct": correct[name],
        }
        for name, timing in timings.items()
    ]
    return {"busy": timings[PREPARED].busy, "products": products}


def headline(facts: Mapping[str, Any]) -> str:
    gains = gains_over_peers(map(_prepared, facts["results"]))
    if not gains:
        return "Neither scipy nor torch CSR can multiply this matrix, so only sparsekit was timed."
    return (
        f"With this matrix prepared, a @ b ran at {text.span(gains)} the speed of the faster of "
        "scipy and torch CSR."
    )


def _prepared(result: Mapping[str, Any]) -> Mapping[str, Any]:
    return next(each for each in result["products"] if each["name"] == PREPARED)


def table(facts: Mapping[str, Any]) -> str:
    prepared = list(map(_prepared, facts["results"]))
    columns = {
        "columns of b": text.column(facts["results"], "columns", text.number),
        "time": text.column(prepared, "seconds", text.duration),
        "vs scipy": text.column(prepared, "speedup_over_scipy", text.ratio),
        "vs torch CSR": text.column(prepared, "speedup_over_torch_csr", text.ratio),
    }
    return text.table(columns, left=())


def details(facts: Mapping[str, Any]) -> list[str]:
    return list(map(_describe_columns, facts["results"]))


def _describe_columns(result: Mapping[str, Any]) -> str:
    products = result["products"]
    columns = {
        "product": text.column(products, "name"),
        "time": text.column(products, "seconds", text.duration),
        "+/-": text.column(products, "spread", "{:.0%}".format),
        "vs scipy": text.column(products, "speedup_over_scipy", text.ratio),
        "vs torch CSR": text.column(products, "speedup_over_torch_csr", text.ratio),
        "check": ["ok" if each["correct"] else "WRONG" for each in products],
    }
    verdict = f"a @ b with {text.plural(result['columns'], 'column')}: chose {result['chosen']}. "
    verdict += f"Why: {result['reason']}."
    return f"{text.paragraph(verdict)}\n{text.table(columns, left=(0, 5))}"
