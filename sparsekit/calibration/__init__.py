"""Measure this machine, and fit a profile to it."""
