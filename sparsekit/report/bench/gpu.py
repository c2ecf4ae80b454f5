"""What `bench` adds on a GPU."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...api.functional import linear
from ...api.packed import public
from ...backends import registry
from ...backends.registry import BACKENDS, DENSE
from ...backends.source import Source
from ...host.timing import Timing
from ...ops.planned import PlannedWeight
from ...options import Options
from ...planning import choice, planner
from ...planning.analysis import estimator_for, problem_of
from ...planning.estimator import Estimator
from ...planning.measuring import Contest, in_turn
from ...planning.planner import Selection
from ...weights.formats import quantized

SLOWEST_CAPTURED = 0.02  # seconds for an eager call

Call = Callable[[], object]


def call_in_turn(weights: Sequence[PlannedWeight], x: torch.Tensor, bias: torch.Tensor) -> Call:
    return in_turn([functools.partial(linear, x, public(each), bias) for each in weights])


class OnAGpu:
    """The timings that only a GPU has: those in a CUDA graph, and its own dense int8."""

    def __init__(self, contest: Contest, estimator: Estimator, options: Options) -> None:
        self.contest, self.estimator, self.options = contest, estimator.frozen(), options
        self.int8: dict[str, list[PlannedWeight]] = {}
        if quantized.refusal(estimator.problem.dtype, estimator.problem.device):
            return
        source = Source(quantized.quantized(contest.source.matrix, "int8"))
        rounded = estimator_for(problem_of(source.matrix))
        self.rounded = Contest(source, rounded.problem, options.rows)
        for backend in registry.dense_int8(rounded.problem):
            if backend.refusal(rounded.problem) is None:
                self.int8[backend.name] = [
                    PlannedWeight({backend.layout: each}, rounded, Selection.only(backend), options)
                    for each in self.rounded.stored(backend)
                ]

    def int8_calls(self, x: torch.Tensor, bias: torch.Tensor) -> dict[str, Call]:
        return {name: call_in_turn(weights, x, bias) for name, weights in self.int8.items()}

    def add_to(self, result: dict[str, Any], eager: Mapping[str, Timing]) -> None:
        """Add the graph's figures to one row count's. Its choice is as `freeze` would make it."""
        rows, options = result["rows"], dataclasses.replace(self.options, rows=(result["rows"],))
        chosen = choice.plan(self.estimator, planner.select(self.estimator, options), options, rows)
        names = [
            each["backend"] for each in result["backends"] if each["seconds"] < SLOWEST_CAPTURED
        ]
        names = [*dict.fromkeys([*names, chosen.backend, DENSE.name])]
        graph = self.contest.on_the_device([BACKENDS[name] for name in names], rows)
        for each in result["backends"]:
            each["graph_seconds"] = (
                graph[each["backend"]].seconds if each["backend"] in graph else None
            )
        if self.int8:
            graph |= self.rounded.on_the_device([BACKENDS[name] for name in self.int8], rows)
        result["gpu"] = {
            mode: {
                "backend": name,
                "seconds": timings[name].seconds,
                "stock_seconds": timings[DENSE.name].seconds,
                "dense_int8_seconds": min((timings[n].seconds for n in self.int8), default=None),
            }
            for mode, name, timings in [
                ("eager", result["chosen"], eager),
                ("graph", chosen.backend, graph),
            ]
        }
