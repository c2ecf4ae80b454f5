"""The converted layers, and what they must know of stock ones."""

from ...migrations import finder

__getattr__ = finder("nn.layers")
