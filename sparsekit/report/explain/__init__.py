"""`explain`: predictions for a weight, a model or a checkpoint."""
