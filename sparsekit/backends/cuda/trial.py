"""Try a sparse backend on a GPU before it is trusted there.

torch's 2:4 routes fail in ways that no query foretells, and some of them fail in silence.
"""

import dataclasses
import itertools
import warnings

import torch

from ...errors import SparsekitError, SparsekitWarning
from ...host.concurrency import Lock
from ...host.modes import unwatched
from ...weights.matrix import DenseMatrix, dtype_name
from ...weights.structure import survey
from ..contract import Backend, Problem
from ..source import Source

SHAPE, ROWS = (70, 132), (1, 19)  # all of which need padding

_lock = Lock()
_passed: set[tuple[str, torch.device, torch.dtype]] = set()
_failed: dict[tuple[str, torch.device], str] = {}


def failure(backend: Backend, problem: Problem) -> str | None:
    """Why the backend is disabled on this GPU, if it is. It is tried once for each dtype."""
    place = backend.name, problem.device
    with _lock.current:
        if place not in _failed and (*place, problem.dtype) not in _passed:
            if fault := _fault(backend, problem):
                _failed[place] = f"it failed a trial in {dtype_name(problem.dtype)}: {fault}"
                message = f"{backend.name} is disabled on {problem.device}: {_failed[place]}"
                warnings.warn(message, SparsekitWarning, stacklevel=2)
            else:
                _passed.add((*place, problem.dtype))
    return _failed.get(place)


def _operands() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A weight, x and a bias of small integers, whose product is exact in any dtype and order.

    The weight has groups of four with none, one and two non-zeros, in every position.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu")

    groups = [kept for kept in itertools.product((0, 1), repeat=4) if sum(kept) <= 2]
    mask = torch.tensor(groups, device="cpu")[draw(0, len(groups), SHAPE[0], SHAPE[1] // 4)]
    weight = mask.view(SHAPE) * draw(1, 4, *SHAPE) * (2 * draw(0, 2, *SHAPE) - 1)
    return weight, draw(-1, 2, max(ROWS), SHAPE[1]), draw(-9, 10, SHAPE[0])


def _fault(backend: Backend, problem: Problem) -> str | None:
    exact_weight, exact_x, exact_bias = operands = _operands()
    try:
        # This also uses up torch's once-only notices that these tensors are prototypes.
        with warnings.catch_warnings(), unwatched():
            warnings.simplefilter("ignore")
            weight, x, bias = (each.to(problem.device, problem.dtype) for each in operands)
            matrix = DenseMatrix(weight)
            small = dataclasses.replace(problem, structure=survey(matrix))
            stored = backend.layout.pack(Source(matrix, may_time=False), small, ROWS)
            if not torch.equal(stored.to_dense(), weight):
                return "the weight changed in packing"
            for rows, biased in itertools.product(ROWS, (False, True)):
                y = backend.bind(stored, small, (rows,))(x[:rows], bias if biased else None)
                exact = exact_x[:rows] @ exact_weight.T + (exact_bias if biased else 0)
                if not torch.equal(y.cpu().double(), exact.double()):
                    return "its product differs from the dense one"
    except torch.OutOfMemoryError:
        raise  # no fault of the backend's
    except (AssertionError, AttributeError, RuntimeError, SparsekitError, TypeError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None
