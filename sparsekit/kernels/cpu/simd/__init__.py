"""The vector layer: all that differs between instruction sets."""
