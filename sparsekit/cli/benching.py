"""The `bench` command: choose the weight, and what it is compared with."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch

from ..errors import InvalidValueError
from ..files.matrices import read_matrix
from ..host import devices
from ..host.progress import Bar
from ..options import Options
from ..planning.analysis import problem_of
from ..planning.measuring import check_room, has_room
from ..report import text
from ..report.bench import layer
from ..report.bench import matrix as matrix_benchmark
from ..report.explain.matrix import could_be_a_layer
from ..report.explain.weight import problem_facts
from ..weights import synthetic
from ..weights.matrix import DenseMatrix, SparseMatrix, as_matrix

SMALL = 1 << 27  # weights: up to this, any matrix is also timed as a layer
LARGEST_OPERAND = 1 << 26  # numbers: a default width of b is left out beyond this


def facts(arguments: Namespace, options: Options) -> dict[str, Any]:
    device = devices.checked(arguments.device)
    name, weight = _weight(arguments, max(options.rows))
    if arguments.dtype:
        weight = weight.to(getattr(torch, arguments.dtype))
    matrix = as_matrix(weight)
    values = matrix.values if isinstance(matrix, SparseMatrix) else weight
    if 0 in matrix.shape or not values.isfinite().all():
        problem = "has no elements" if 0 in matrix.shape else "holds NaN or Inf"
        raise InvalidValueError(
            f"{name!r} {problem}, so results could not be checked; choose another"
        )
    with (
        Bar(bar_format="{desc}", file=sys.stderr, disable=None, leave=False) as line,
        torch.no_grad(),
    ):
        progress = line.set_description_str
        if isinstance(matrix, SparseMatrix) and device.type == "cpu" and not options.quantize:
            return {"name": name} | _of_a_matrix(matrix, options, arguments.rows is None, progress)
        check_room(matrix.shape, max(options.rows))
        dense = DenseMatrix(matrix.to_dense().to(device))
        return {"name": name} | layer.benchmark(dense, options, progress)


def _of_a_matrix(
    matrix: SparseMatrix,
    options: Options,
    has_default_rows: bool,
    progress: Callable[[str], object],
) -> dict[str, Any]:
    problem = problem_of(matrix)
    if has_default_rows:
        widths = [n for n in options.rows if n == 1 or n * max(matrix.shape) <= LARGEST_OPERAND]
        options = dataclasses.replace(options, rows=tuple(widths))
    check_room(matrix.shape, max(options.rows), for_each_weight=0)
    is_layer = could_be_a_layer(problem) or problem.weights <= SMALL
    if is_layer and has_room(matrix.shape, max(options.rows)):
        found = layer.benchmark(DenseMatrix(matrix.to_dense()), options, progress)
    else:
        found = problem_facts(problem) | {"results": [], "refusals": {}}
    return found | {"matmul": matrix_benchmark.benchmark(matrix, options, progress)}


def _weight(arguments: Namespace, rows: int) -> tuple[str, torch.Tensor]:
    shape, sparsity = arguments.shape, arguments.sparsity
    if arguments.file is not None and shape is None and sparsity is None:
        return read_matrix(arguments.file, arguments.tensor)
    if arguments.file is not None or arguments.tensor is not None or None in (shape, sparsity):
        raise InvalidValueError("give either a file, or --shape OUTxIN with --sparsity S")
    if sparsity == "2:4" and shape[1] % 4:
        raise InvalidValueError(f"2:4 needs a width that is a multiple of 4, and got {shape[1]}")
    check_room(shape, rows)
    pruning = (0.5, "2:4") if sparsity == "2:4" else (sparsity, "unstructured")
    return "random weight", synthetic.pruned(shape, *pruning)


def describe(facts: dict[str, Any], is_verbose: bool) -> str:
    products, wrong = facts.get("matmul"), wrong_results(facts)
    report: Any = matrix_benchmark if products else layer
    opening = report.headline(products or facts)
    if wrong:
        opening = f"Please report this: {', '.join(wrong)} gave a WRONG result."
    parts = [text.paragraph(opening), report.table(products or facts)]
    if products and facts["results"]:
        parts.append(f"As a layer's weight:\n{layer.table(facts)}")
    about = layer.about(facts)
    if any(result["busy"] for result in facts["results"] + (products or {}).get("results", [])):
        about.append("The machine was busy, so these timings are unsteady.")
    if not wrong:
        about.append("Every result was checked against float64, and is right.")
    if not (is_verbose or wrong):
        return text.blocks([*parts, text.lines([*about, "--verbose shows every backend."])])
    details = matrix_benchmark.details(products) if products else []
    return text.blocks([*parts, text.lines(about), *details, *layer.details(facts)])


def wrong_results(facts: dict[str, Any]) -> list[str]:
    """The names of the backends and products that failed their check."""
    checked = [each for result in facts["results"] for each in result["backends"]]
    if "matmul" in facts:
        checked += [each for result in facts["matmul"]["results"] for each in result["products"]]
    return sorted({each.get("backend") or each["name"] for each in checked if not each["correct"]})
