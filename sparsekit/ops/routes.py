"""The route cache: operands like some that have been checked go straight to their kernel."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, get_num_threads, strided

from ..backends.contract import Run
from ..host.torch_private import is_instrumented, shortcuts
from ..host.torch_private.shortcuts import Check
from ..weights.memory import extent, is_plain
from .operands import Bias
from .planned import PlannedWeight, Route, remember


def find(op: Hashable, x: Any, planned: PlannedWeight, bias: Any) -> Route | None:
    """The route that earlier operands like these took, if there is one."""
    if is_instrumented():
        return None
    route = planned.last_route  # which is most often the one, and is quicker to try than to look up
    if route is not None and route.op == op and route.accepts(x, bias):
        return route
    try:
        route = planned.routes[_key(op, x, bias)]
    except (KeyError, AttributeError, RuntimeError, TypeError):
        return None
    if not route.accepts(x, bias):
        return None
    planned.last_route = route
    return route


def add(op: Hashable, x: Tensor, planned: PlannedWeight, bias: Bias, run: Run) -> None:
    """Let operands like these, which have passed the checks, skip them from now on."""
    if accepts := _acceptor(x, bias):
        remember(planned.routes, _key(op, x, bias), Route(op, accepts, run))


def _key(op: Hashable, x: Tensor, bias: Bias) -> Hashable:
    return op, x.shape, x.is_contiguous(), bias is None, get_num_threads()


def _acceptor(x: Tensor, bias: Bias) -> Check | None:
    """A test that other operands are like these, have their memory, and get as many threads.

    It also fails under other autocast, tracing or dispatch modes, so no route can bypass them.
    `is_like` would abort the process on a tensor that has no strides, so that is ruled out first.
    `check_memory` is written out, since a small layer would notice the calls.
    """
    is_like = shortcuts.likeness(*([x] if bias is None else [x, bias]))
    if is_like is None:
        return None
    kind, threads, size, x_bytes = type(x), get_num_threads(), x.itemsize, extent(x)
    usual_bias, bias_bytes = bias, 0 if bias is None else extent(bias)

    def without_bias(x: Tensor, bias: Bias) -> bool:
        return (
            bias is None
            and type(x) is kind
            and x.layout is strided
            and not x.is_nested
            and is_like(x)
            and get_num_threads() == threads
            and x.untyped_storage().nbytes() >= x.storage_offset() * size + x_bytes
        )

    def with_bias(x: Tensor, bias: Tensor) -> bool:
        return (
            (bias is usual_bias or is_plain(bias))
            and type(x) is kind
            and x.layout is strided
            and not x.is_nested
            and is_like(x, bias)
            and get_num_threads() == threads
            and x.untyped_storage().nbytes() >= x.storage_offset() * size + x_bytes
            and bias.untyped_storage().nbytes() >= bias.storage_offset() * size + bias_bytes
        )

    return without_bias if bias is None else with_bias
