"""Time the two sides of a GPU call apart: the device's work, and the host's in queueing it."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from .timing import Name, Timing, summarise

Calls = Sequence[Callable[[], object]]  # one product, on each copy of its weight

FEWEST_CALLS = 12  # in a graph, so that starting it adds little to each
QUEUED = 8  # calls in a row: so few that the host never waits for room in the queue


def on_the_device(
    calls: Mapping[Name, Calls], device: torch.device, rounds: int = 5
) -> dict[Name, Timing]:
    """The time of one call in a CUDA graph, where the host has no part. Candidates take turns."""
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        torch.cuda.synchronize()
        counts = {name: max(len(each), FEWEST_CALLS) for name, each in calls.items()}
        graphs = {name: _captured(calls[name], counts[name]) for name in calls}
        samples = [[_replayed(graphs[n]) / counts[n] for n in calls] for _ in range(rounds)]
        del graphs
        torch.cuda.empty_cache()  # nothing else frees the graphs' own pools
    return dict(zip(calls, summarise(np.array(samples)), strict=True))


def on_the_host(
    calls: Mapping[Name, Calls], device: torch.device, rounds: int = 5
) -> dict[Name, Timing]:
    """The time that one eager call takes to return."""

    def seconds(call: Callable[[], object]) -> float:
        torch.cuda.synchronize(device)
        call()
        start = time.perf_counter()
        for _ in range(QUEUED):
            call()
        return (time.perf_counter() - start) / QUEUED

    samples = [[seconds(each[0]) for each in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, summarise(np.array(samples)), strict=True))


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream for captures, since cuBLAS keeps a workspace for each that it meets."""
    return torch.cuda.Stream(device)


def _captured(calls: Calls, count: int) -> torch.cuda.CUDAGraph:
    """Capture on the present stream, while other threads go on using the GPU."""
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for i in range(count):
            calls[i % len(calls)]()
    finally:
        graph.capture_end()
    return graph


def _replayed(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # which keeps the device busy while the host queues the rest
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
