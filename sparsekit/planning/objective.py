"""What the planner minimises: one figure for a weight's times at all its planned row counts."""

import math
from collections.abc import Callable, Sequence

TOKENS = 100  # calls of one row that `generate` is taken to make for each prompt

Objective = Callable[[Sequence[float]], float]
"""From the logarithms of the times, to the logarithm of that figure."""


def objective(rows: Sequence[int], generates: bool) -> Objective:
    """The geometric mean; or for generation, the time of one prompt and its tokens.

    A prompt is as likely to have any one of the row counts above 1.
    """
    if not generates:
        return lambda logs: sum(logs) / len(logs)
    prompts = sum(count > 1 for count in rows)
    calls = [TOKENS if count == 1 else 1 / prompts for count in rows]
    return lambda logs: math.log(sum(n * math.exp(log) for n, log in zip(calls, logs, strict=True)))
