"""What a report says of a model's graph layers."""

from collections.abc import Mapping
from typing import Any


def describe(facts: Mapping[str, Any]) -> list[str]:
    return []
