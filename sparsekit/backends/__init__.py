"""The ways to run a product, behind one contract."""
