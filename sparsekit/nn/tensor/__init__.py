"""The tensor subclass that is a converted layer's `weight`, and its storage."""
