"""How threads divide a job.

A job is a run of numbered units, and each thread owns an equal part of it. A thread takes its own
units in order, so that it streams through memory and finds the same weights in its cache at the
next call. Then it takes what the others have not reached: a thread that has more non-zeros, a
slower core or a busy neighbour does not hold up the rest.
"""

from collections.abc import Iterator

from .control import repeat, when
from .instructions import choose
from .job import COUNTER_STRIDE, Team
from .tracer import Value, Variable, tile


def _next_unit(team: Team, units: Value) -> Value:
    """A unit that no thread has taken, or -1. A thread beyond `team.parts` gets none."""
    unit, visited = Variable(-1), Variable(choose(team.part < team.parts, 0, team.parts))
    for _ in repeat(lambda: (unit < 0) & (visited < team.parts)):
        ahead = team.part + visited
        owner = choose(ahead < team.parts, ahead, ahead - team.parts)
        start, end = units * owner // team.parts, units * (owner + 1) // team.parts
        taken = team.taken + owner * COUNTER_STRIDE
        with when(start + taken.read_shared() < end):
            claimed = start + taken.increment_shared()
            unit.set(choose(claimed < end, claimed, -1))
        visited.set(visited + 1)
    return unit


next_unit = tile(_next_unit)


def each_unit(team: Team, units: Value) -> Iterator[Value]:
    """In a traced function, a loop over the units that this thread takes."""
    unit = Variable(0)
    for _ in repeat(lambda: unit > -1):
        unit.set(_next_unit(team, units))
        with when(unit > -1):
            yield Value(unit.llvm)


@tile
def count_finished(team: Team, units: Value) -> Value:
    """Add this thread's units to those that are finished, and return how many that makes."""
    return (team.taken + 1).publish(units)
