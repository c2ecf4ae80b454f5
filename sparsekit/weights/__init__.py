"""A weight's values and structure, however it arrived."""
