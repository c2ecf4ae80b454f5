"""The loops, panels and operands that all products share."""
