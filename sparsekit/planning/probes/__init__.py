"""Quick timings, which fit the packaged prices to a machine that has no profile."""
