"""Try a kernel on a GPU before it is trusted there.

torch's 2:4 routes fail in ways that no query foretells, and some of them fail in silence. A Triton
kernel can be right in the interpreter and wrong once it is compiled.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from ...errors import GpuKernelError, warn
from ...host.concurrency import Lock
from ...host.modes import unwatched
from ...host.quiet import quietly
from ...weights.matrix import DenseMatrix, dtype_name
from ...weights.structure import survey
from ..contract import Backend, Problem, Run, Stored
from ..source import Source

SHAPE, ROWS = (70, 132), (1, 19)  # all of which need padding

Operands = tuple[Tensor, Tensor, Tensor]  # a weight, x and a bias, on the host

_lock = Lock()
_passed: set[tuple[str, torch.device, torch.dtype]] = set()
_failed: dict[tuple[str, torch.device], str] = {}
_outcomes: dict[tuple[Hashable, torch.device], str | None] = {}  # of our own kernels


def failure(backend: Backend, problem: Problem) -> str | None:
    """Why a library's backend is disabled on this GPU, if it is. Each dtype is tried once."""
    place = backend.name, problem.device
    with _lock.current:
        if place not in _failed and (*place, problem.dtype) not in _passed:
            if fault := first_fault(lambda: _library_fault(backend, problem)):
                _failed[place] = f"it failed a trial in {dtype_name(problem.dtype)}: {fault}"
                message = f"{backend.name} is disabled on {problem.device}: {_failed[place]}"
                warn(message)
            else:
                _passed.add((*place, problem.dtype))
    return _failed.get(place)


def require(
    name: str, variants: Hashable, device: torch.device, attempt: Callable[[], str | None]
) -> None:
    """Try some variants of our own kernels, once. If they fail, raise an error each time."""
    with _lock.current:
        if (variants, device) not in _outcomes:
            _outcomes[variants, device] = first_fault(attempt)
    if fault := _outcomes[variants, device]:
        raise GpuKernelError(f"the kernels of {name} failed their trial on {device} ({fault})")


def _library_fault(backend: Backend, problem: Problem) -> str | None:
    exact = operands(mask_2_4(SHAPE), max(ROWS))
    matrix = DenseMatrix(exact[0].to(problem.device, problem.dtype))
    small = dataclasses.replace(problem, structure=survey(matrix))
    stored = backend.layout.pack(Source(matrix, may_time=False), small, ROWS)
    return difference(stored, {n: backend.bind(stored, small, (n,)) for n in ROWS}, exact, small)


def first_fault(attempt: Callable[[], str | None]) -> str | None:
    """What a trial finds, or the error that stops it."""
    try:
        # This also uses up torch's once-only notices that its sparse tensors are prototypes.
        with quietly(), unwatched():
            return attempt()
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's
    except Exception as error:  # a compiler, a linker and a driver each have their own kinds
        return str(error).strip().partition("\n")[0] or type(error).__name__


def difference(
    stored: Stored, runs: Mapping[int, Run], exact: Operands, problem: Problem
) -> str | None:
    """How the stored weight or its products, by row count, differ from the exact ones."""
    weight, x, bias = (each.to(problem.device, problem.dtype) for each in exact)
    if not torch.equal(stored.to_dense(), weight):
        return "the weight changed in packing"
    sums = exact[1].double() @ exact[0].double().T
    for (rows, run), has_bias in itertools.product(runs.items(), (False, True)):
        expected = (sums[:rows] + exact[2] * has_bias).to(problem.dtype)
        if not torch.equal(run(x[:rows], bias if has_bias else None).cpu(), expected):
            return "its product differs from the dense one"
    return None


def draw(low: int, high: int, shape: tuple[int, ...]) -> Tensor:
    """Random integers, which are the same each time."""
    generator = torch.Generator().manual_seed(high - low + shape[0])
    return torch.randint(low, high, shape, generator=generator, device="cpu")


def mask_2_4(shape: tuple[int, int]) -> Tensor:
    """Groups of four with none, one and two non-zeros, in every position."""
    groups = [kept for kept in itertools.product((False, True), repeat=4) if sum(kept) <= 2]
    chosen = draw(0, len(groups), (shape[0], shape[1] // 4))
    return torch.tensor(groups, device="cpu")[chosen].view(shape)


def uneven_mask(shape: tuple[int, int]) -> Tensor:
    """Rows that are full, empty, and of each density between."""
    sparseness = torch.tensor([1, 2, 1 << 30, 3, 40, 10, 500], device="cpu")
    return draw(1, 1 << 30, shape) % sparseness.repeat(shape[0])[: shape[0], None] == 0


def operands(mask: Tensor, rows: int, largest: int = 3) -> Operands:
    """Small integers, whose products sum exactly in any order."""
    shape = tuple(mask.shape)
    weight = mask * draw(1, largest + 1, shape) * (2 * draw(0, 2, shape) - 1)
    return weight, draw(-1, 2, (rows, shape[1])), draw(-9, 10, shape[:1])
