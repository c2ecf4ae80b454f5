"""The one timer. On a shared machine only ratios between interleaved runs mean anything."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

Name = TypeVar("Name", bound=Hashable)
SetUp = Callable[[], Callable[[], object]]  # does what is not timed, and returns the pass that is

BUSY_SPREAD = 0.25  # a quiet machine stays near 0.05
QUORUM = 5  # candidates: with fewer, one's own noise would pass for drift
LONG_CALL = 0.004  # seconds: beyond this, what the previous candidate left in cache is negligible
# Zen 3's L3 takes about five passes to give a weight the room that the previous candidate had.
SETTLING_CALLS, SETTLING = 5, 0.002  # the most untimed calls before a sample, and seconds for them
FEWEST_PASSES, MOST_PASSES = 5, 31  # that are timed, of each whole model
MODEL_SECONDS = 4.0  # for all whole models together, unless the fewest passes take longer
LONG_PASS = 0.25  # seconds: a quicker pass is run twice, so that it finds its weights in cache


@dataclass(frozen=True)
class Timing:
    seconds: float  # for one call
    spread: float  # the interquartile range, as a share of `seconds`
    busy: bool = False  # the machine was too unsteady for this race, even after a retry


@dataclass(frozen=True)
class Cold:
    """The means to time a call as a layer of a large model would run it.

    Its weight has left the caches. Its code has not, since the layer before has just run it.
    """

    evict: Callable[[], object]  # starts each round
    primers: Mapping[Any, Callable[[], object]]  # each call's like, on another weight


@dataclass(frozen=True)
class Timer:
    """Runs candidates in turn, `rounds` times over, each for about `slot` seconds."""

    rounds: int = 15
    slot: float = 0.01
    retries: int = 1
    warms_up: bool = True  # without that, each sample is a single call
    synchronize: Callable[[], object] = lambda: None
    clock: Callable[[], float] = time.perf_counter

    def on(self, *devices: torch.device) -> "Timer":
        """This timer, waiting for the devices' queued work before and after each sample."""
        queued = {device for device in devices if device.type != "cpu"}
        if not queued:
            return self
        return replace(self, synchronize=lambda: list(map(torch.accelerator.synchronize, queued)))

    def now(self) -> float:
        """The time, once all queued work is done."""
        self.synchronize()
        return self.clock()

    def race(
        self, calls: Mapping[Name, Callable[[], object]], cold: Cold | None = None
    ) -> dict[Name, Timing]:
        """Time each call. When `cold`, a round runs each just once."""
        once = {name: self._warm_up(call) for name, call in calls.items() if self.warms_up}
        best: list[Timing] = []
        for _ in range(self.retries + 1):
            samples = []
            for _ in range(self.rounds):
                if cold is not None:
                    cold.evict()
                    samples.append([self._primed(calls[name], cold, name) for name in calls])
                elif not self.warms_up:
                    samples.append([self.seconds(call) for call in calls.values()])
                else:
                    samples.append([self._sample(calls[name], once[name]) for name in calls])
            timings = summarise(np.array(samples))
            if not best or _unsteadiness(timings) < _unsteadiness(best):
                best = timings
            if not best[0].busy:
                break
        return dict(zip(calls, best, strict=True))

    def race_models(self, set_ups: Sequence[SetUp]) -> list[float]:
        """The seconds of each whole model's pass, in as many rounds as fit in `MODEL_SECONDS`."""

        def one_round(repeats: int = 1) -> list[float]:
            return [[self.seconds(each()) for _ in range(repeats)][-1] for each in set_ups]

        one_round()  # which compiles, and reads a mapped file
        once = one_round()
        # Every rank must run as many passes as the others.
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        repeats = 2 if is_alone and max(once) < LONG_PASS else 1
        rounds = min(int(MODEL_SECONDS / (repeats * sum(once))), MOST_PASSES) if is_alone else 0
        samples = [] if repeats > 1 else [once]
        while len(samples) < max(rounds, FEWEST_PASSES):
            samples.append(one_round(repeats))
        return [timing.seconds for timing in summarise(np.array(samples))]

    def _warm_up(self, call: Callable[[], object]) -> float:
        """Run a call for half a slot, after one run that may compile. Return its best time."""
        self.seconds(call)
        times = [self.seconds(call)]
        while sum(times) < self.slot / 2:
            times.append(self.seconds(call))
        return min(times)

    def _primed(self, call: Callable[[], object], cold: Cold, name: Hashable) -> float:
        if name in cold.primers:
            cold.primers[name]()
        return self.seconds(call)

    def _sample(self, call: Callable[[], object], once: float) -> float:
        if once < LONG_CALL:
            for _ in range(min(max(1, int(SETTLING / once)), SETTLING_CALLS)):
                call()
        return self.seconds(call, max(1, int(self.slot / once)))

    def seconds(self, call: Callable[[], object], repeats: int = 1) -> float:
        """One sample: the mean seconds of some calls in a row."""
        start = self.now()
        for _ in range(repeats):
            call()
        return max((self.now() - start) / repeats, 1e-9)


def summarise(samples: np.ndarray) -> list[Timing]:
    """One figure for each column of seconds by round and candidate.

    Drift is what all candidates of a round have in common, and is divided out. Stalls only ever
    add time, so each figure is the lower quartile.
    """
    relative = samples / np.median(samples, axis=0)
    drift = np.median(relative, axis=1, keepdims=True) if samples.shape[1] >= QUORUM else 1.0
    low, high = np.quantile(samples / drift, [0.25, 0.75], axis=0)
    spreads = high / low - 1
    busy = bool(np.median(spreads) > BUSY_SPREAD)
    return [Timing(float(s), float(spread), busy) for s, spread in zip(low, spreads, strict=True)]


def _unsteadiness(timings: list[Timing]) -> float:
    return float(np.median([timing.spread for timing in timings]))
