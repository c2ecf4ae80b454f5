"""int8 weights whose non-zeros each name a place in a small window of x."""
