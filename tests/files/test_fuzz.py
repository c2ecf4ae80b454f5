"""Damaged files give a message or tensors, and never anything else.

SPARSEKIT_TEST_EXAMPLES=20000 makes this a long run.
"""

import gzip
import os
import random

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from safetensors.torch import save_file

import sparsekit as sk
from sparsekit.files.compact.file import Writer
from sparsekit.weights.synthetic import pruned

from ..helpers import READS_OLD_FORMAT
from .test_market import TEXT
from .test_matrices import SMTX
from .test_reading import STATE, WEIGHT, bitmask, shards
from .test_suitesparse import MATRIX, write_tar

SCRAPS = [b"0", b"9", b"-", b" ", b"\n", b",", b".", b"e", b"%", b'"', b"\0", b"\xff", b"9" * 19]


def compact(path):
    writer = Writer()
    writer.add("a", WEIGHT)
    writer.add("b", pruned((2, 900), 0.998).to_sparse())
    writer.tie("c", "a")
    writer.write(path)


SEEDS = {
    "a.mtx": lambda path: path.write_text(TEXT),
    "b.mtx": lambda path: path.write_text(
        "%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n3"
    ),
    "a.mtx.gz": lambda path: path.write_bytes(gzip.compress(TEXT.encode(), mtime=0)),
    "a.tar.gz": lambda path: write_tar(path, {"a/a.mtx": TEXT}),
    "a.rb": lambda path: scipy.io.hb_write(path, MATRIX),
    "legacy.pt": lambda path: torch.save(
        {"model": STATE, "best": np.float64(1)}, path, _use_new_zipfile_serialization=False
    ),
    "a.smtx": lambda path: path.write_text(SMTX),
    "a.npy": lambda path: np.save(path, WEIGHT.numpy()),
    "a.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(WEIGHT.numpy())),
    "a.pt": lambda path: torch.save({"model": STATE}, path),
    "bitmask.safetensors": lambda path: save_file(bitmask(), path),
    "compact.safetensors": compact,
    "model.safetensors.index.json": lambda path: shards(path.parent),
}


def mutated(content, generator):
    at = generator.randrange(len(content))
    scrap, bit = generator.choice(SCRAPS), bytes([content[at] ^ 1 << generator.randrange(8)])
    middle, skipped = generator.choice(
        [(scrap, 0), (scrap, len(scrap)), (bit, 1), (bit, 1), (b"", 3)]
    )
    return (
        content[:at] + middle + content[at + skipped :]
        if generator.random() > 0.05
        else content[:at]
    )


@pytest.mark.filterwarnings("ignore:(Left out|Only .* is read)")
@pytest.mark.parametrize("name", SEEDS)
@pytest.mark.slow
def test_mutated_files(name, tmp_path):
    if name == "legacy.pt" and not READS_OLD_FORMAT:
        pytest.skip("this torch refuses the format")
    SEEDS[name](path := tmp_path / name)
    content, generator, refused = path.read_bytes(), random.Random(name), 0
    assert list(sk.read_weights(path))
    for _ in range(5 * int(os.environ.get("SPARSEKIT_TEST_EXAMPLES", 40))):
        path.write_bytes(mutated(content, generator))
        try:
            for _, tensor in sk.read_weights(path):
                if tensor.is_sparse:
                    sk.analyze(tensor)  # which checks its indices
        except sk.SparsekitError as error:
            assert str(error).startswith(f"cannot read {tmp_path}")
            refused += 1
    assert refused > 0
