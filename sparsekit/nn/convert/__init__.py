"""Convert a model. `run.py` takes each layer through `discovery`, `decide` and `swap`."""
