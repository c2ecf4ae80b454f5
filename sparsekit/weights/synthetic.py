"""Random pruned weights and sparse matrices, for calibration and benchmarks."""

import numpy as np
import scipy.sparse
import torch


def pruned(
    shape: tuple[int, int], sparsity: float, pattern: str = "unstructured", seed: int = 0
) -> torch.Tensor:
    """A float32 weight. `pattern` is "unstructured", "skewed" (by row), "block" (4×4) or "2:4"."""
    random, (n_out, n_in) = np.random.default_rng(seed), shape
    if pattern == "2:4":
        pairs = np.array([[bits >> i & 1 for i in range(4)] for bits in (3, 5, 6, 9, 10, 12)], bool)
        kept = pairs[random.integers(6, size=(n_out, n_in // 4))].reshape(shape)
    elif pattern == "block":
        blocks = random.random((-(-n_out // 4), -(-n_in // 4))) >= sparsity
        kept = blocks.repeat(4, 0).repeat(4, 1)[:n_out, :n_in]
    else:
        skew = random.uniform(0.2, 1.8, (n_out, 1)) if pattern == "skewed" else 1
        kept = random.random(shape, np.float32) < (1 - sparsity) * skew
    # Bell-shaped, as trained weights are: how int8 packs depends on how many values are large.
    values = random.standard_normal(shape, np.float32) * np.float32(0.2)
    values += np.copysign(np.float32(0.01), values)  # so that none is rounded to zero
    return torch.from_numpy(values * kept + np.float32(0))  # no -0.0


def pruned_on(device: torch.device, shape: tuple[int, int], zeros: float | str) -> torch.Tensor:
    """A float32 weight that is made where it is needed. `zeros` is their share, or "2:4"."""
    generator = torch.Generator(device).manual_seed(0)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
    values = values.mul_(0.2).add_(values.sign(), alpha=0.01)
    chance = torch.rand(shape, generator=generator, dtype=torch.float32, device=device)
    if not isinstance(zeros, str):
        return values.masked_fill_(chance < zeros, 0)
    groups = chance.view(-1, 4)
    for _ in range(2):
        least = groups.argmin(1, keepdim=True)
        groups.scatter_(1, least, 1.0)
        values.view(-1, 4).scatter_(1, least, 0.0)
    return values


def graph(nodes: int, entries: int, skew: float, seed: int = 0) -> scipy.sparse.csr_array:
    """A float32 adjacency matrix with at most this many entries, and its nodes in no order.

    The k-th busiest node's share of the edges falls as k to the power of `-skew`, which is below 1.
    """
    random = np.random.default_rng(seed)
    ranks = (random.random((2, entries)) ** (1 / (1 - skew)) * nodes).astype(np.int32)
    ends = random.permutation(nodes).astype(np.int32)[ranks]
    values = np.abs(nonzero_values((entries,), seed))
    return scipy.sparse.csr_array((values, tuple(ends)), (nodes, nodes))


def banded(size: int, diagonals: int) -> scipy.sparse.csr_array:
    """A float32 matrix like a stencil's on a square grid: runs of three diagonals, a side apart."""
    runs, within = np.divmod(np.arange(diagonals), 3)
    offsets = runs * max(int(size**0.5), 3) + within
    values = nonzero_values((diagonals, size))
    return scipy.sparse.dia_array((values, offsets - offsets[-1] // 2), (size, size)).tocsr()


def nonzero_values(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Random float32 numbers that are still not zero once rounded to 16 bits."""
    values = np.random.default_rng([seed, 1]).random(shape, np.float32) - np.float32(0.5)
    return values + np.copysign(np.float32(0.01), values)
