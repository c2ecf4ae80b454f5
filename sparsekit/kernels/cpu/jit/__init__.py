"""From Python functions to machine code, and the threads that run it."""
