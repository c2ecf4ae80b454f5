"""Run a model on example inputs, and leave it as it was."""
