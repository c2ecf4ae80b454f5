"""The `sparsekit` command."""
