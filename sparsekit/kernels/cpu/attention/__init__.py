"""Attention, which skips the keys that a mask hides."""
