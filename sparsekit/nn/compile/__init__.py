"""What torch.compile sees of a converted layer."""
