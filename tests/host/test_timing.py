"""The timer, against a clock that the test moves."""

import itertools

import numpy as np
import pytest
import torch

from sparsekit.host.timing import Cold, Timer, summarise


class Machine:
    def __init__(self, slowdown=lambda now: 1):
        self.now, self.slowdown, self.log = 0.0, slowdown, []

    def call(self, name, seconds):
        def run():
            self.log.append(name)
            self.now += seconds * self.slowdown(self.now)

        return run

    def race(self, cold=None, **settings):
        calls = {name: self.call(name, s) for name, s in {"a": 1e-3, "b": 2e-3, "c": 5e-3}.items()}
        return Timer(clock=lambda: self.now, **settings).race(calls, cold)


def test_a_steady_machine_gives_exact_times():
    timings = Machine().race()
    assert [t.seconds for t in timings.values()] == pytest.approx([1e-3, 2e-3, 5e-3])
    assert all(t.spread < 1e-6 and not t.busy for t in timings.values())


def test_drift_and_a_slow_start_leave_the_ratios_alone():
    timings = Machine(lambda now: 500 if now == 0 else 1 + now).race()
    assert timings["c"].seconds / timings["a"].seconds == pytest.approx(5, rel=0.03)


def test_drift_that_all_share_is_not_counted_as_spread():
    samples = np.outer(np.linspace(1, 3, 15), [1, 2, 3, 4, 5])
    samples[4, 2] *= 50  # a stall
    timings = summarise(samples)
    assert [t.seconds for t in timings] == pytest.approx([2, 4, 6, 8, 10], rel=0.02)
    assert all(t.spread < 0.02 for t in timings)


def test_a_weight_that_takes_several_calls_to_settle_in_cache_is_timed_settled():
    machine = Machine(lambda now: 1 if len(set(machine.log[-6:])) == 1 else 3)
    calls = {name: machine.call(name, 1e-4) for name in "ab"}
    timings = Timer(rounds=4, slot=4e-4, clock=lambda: machine.now).race(calls)
    assert [t.seconds for t in timings.values()] == pytest.approx([1e-4, 1e-4])


def test_candidates_take_turns():
    machine = Machine()
    machine.race(rounds=4)
    assert "".join(name for name, _ in itertools.groupby(machine.log)) == "abc" * 5


def test_a_busy_machine_is_retried_and_reported():
    def noisy(until):
        levels = np.random.default_rng(0).uniform(1, 6, 10_000)
        return Machine(lambda now: levels[int(now / 0.01)] if now < until else 1)

    assert noisy(until=1e9).race()["a"].busy
    first_attempt = noisy(until=1e9)
    first_attempt.race(retries=0)
    recovered = noisy(until=first_attempt.now).race()
    assert not recovered["a"].busy
    assert recovered["b"].seconds == pytest.approx(2e-3)


def test_eviction_starts_each_round_and_a_primer_each_call_and_neither_is_timed():
    machine = Machine()
    timings = machine.race(Cold(machine.call("-", 1.0), {"a": machine.call("A", 1.0)}), rounds=3)
    assert "".join(machine.log).endswith("-Aabc-Aabc-Aabc")
    assert timings["a"].seconds == pytest.approx(1e-3)


def test_queued_work_is_waited_for():
    machine, queued = Machine(), []

    def synchronize():
        machine.now += sum(queued)
        queued.clear()

    timer = Timer(synchronize=synchronize, clock=lambda: machine.now)
    assert timer.race({"a": lambda: queued.append(3e-3)})["a"].seconds == pytest.approx(3e-3)


def test_every_device_but_the_cpu_is_waited_for(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    Timer().on(*map(torch.device, ["cuda:0", "cpu", "cuda:1", "cuda:0"])).now()
    assert sorted(map(str, waited)) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("seconds", "has_ranks", "turns"),
    [
        (0.001, False, "ab" * 2 + "aabb" * 31),
        (0.06, False, "ab" * 2 + "aabb" * 11),
        (10, False, "ab" * 6),
        (0.001, True, "ab" * 6),
    ],
)
def test_models_take_turns_for_a_bounded_time_and_their_set_up_is_not_timed(
    seconds, has_ranks, turns, monkeypatch
):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: has_ranks, raising=False)
    machine = Machine()

    def set_up(name, seconds):
        machine.now += 100
        return machine.call(name, seconds)

    set_ups = [lambda: set_up("a", seconds), lambda: set_up("b", 2 * seconds)]
    found = Timer(clock=lambda: machine.now).race_models(set_ups)
    assert found == pytest.approx([seconds, 2 * seconds])
    assert "".join(machine.log) == turns
