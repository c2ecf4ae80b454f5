"""int8 weights in the order that dot products take them, with their zeros or under a bitmask."""
