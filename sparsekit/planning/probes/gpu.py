"""Scale the packaged prices to this GPU and its host, by timing each backend on one weight."""

import dataclasses
import functools

import torch

from ...backends.contract import Backend, Problem
from ...backends.registry import BACKENDS, DENSE
from ...backends.source import Source
from ...weights import synthetic
from ...weights.formats import Format
from ...weights.formats.quantized import in_format
from ...weights.structure import survey
from ..cost_model import on_the_device
from ..measuring import Contest
from ..profiles import Section
from .cpu import LAYER_CALL
from .rescaling import Reading, rescaled_on_a_gpu

SHAPE, TINY_SHAPE = (8192, 4096), (256, 256)
# For each backend: its weight's zeros, and a row count at which it is bound by computing.
CASES: dict[str, tuple[float | str, int]] = {
    "dense": (0.0, 1024),
    "torch_csr": (0.99, 1024),
    "triton_gaps": (0.5, 2),
    "triton_2_4": ("2:4", 32),
    "triton_int8_dense": (0.0, 32),
}


def probed_section(packaged: Section, format: Format, device: torch.device) -> Section:
    """The packaged section, as it might have been measured on this device."""

    @functools.lru_cache(1)
    def contest(shape: tuple[int, int], zeros: float | str) -> Contest:
        matrix = in_format(synthetic.pruned_on(device, shape, zeros), format, on_gpu=True)
        problem = Problem.here(survey(matrix), matrix.dtype, device, format=format)
        return Contest(Source(matrix, may_time=False), problem, (1,))

    def reading(own: Contest, backend: Backend, rows: int) -> Reading:
        seconds = own.on_the_device([backend], rows, alone=True)[backend.name].seconds
        return Reading(rows, on_the_device(backend.work(own.problem, rows)), seconds)

    tiny = reading(contest(TINY_SHAPE, 0.0), DENSE, 1)
    readings, hosts = {}, {}
    for name, (zeros, many) in CASES.items():
        own = contest(SHAPE, zeros)
        for backend in BACKENDS.values():
            is_kin = backend.name in packaged.models and backend.layout is BACKENDS[name].layout
            if is_kin and backend.refusal(own.problem) is None:
                readings[backend.name] = [reading(own, backend, rows) for rows in (1, many)]
                host = own.on_the_host([backend], 1, alone=True)[backend.name]
                hosts[backend.name] = host.seconds + LAYER_CALL
    section = rescaled_on_a_gpu(packaged, tiny, readings, hosts)
    return dataclasses.replace(section, device=own.problem.hardware)
