"""sparsekit's own checkpoint format."""
