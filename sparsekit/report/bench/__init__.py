"""`sparsekit bench`: measured times of every backend on one weight."""
