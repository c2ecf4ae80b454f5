"""Prices for counted work, the profiles that hold them, and the decision."""
