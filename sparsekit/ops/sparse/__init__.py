"""Products and gradients on a sparse matrix's own arrays, with nothing packed or made dense."""
