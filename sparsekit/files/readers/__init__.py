"""One reader for each file format. `files/kinds.py` tells which a file needs."""
