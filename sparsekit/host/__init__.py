"""The machine, its disk and its clock, and the parts of torch that are not public."""
