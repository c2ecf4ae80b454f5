"""Probe a machine that has no profile, before its first decision in each format."""

import dataclasses
import logging

import torch

from ...backends.contract import Problem
from ...backends.registry import FAMILIES
from ...backends.source import runtime
from ...errors import KernelError
from ...host import disk, torch_private
from ...host.concurrency import Lock
from ...host.modes import unwatched
from ...options import Options
from ...weights.formats import Format
from ...weights.matrix import Matrix, format_of
from ...weights.structure import imagined
from .. import packaged, store
from ..prices import nearest
from . import cache, cpu, gpu
from .rescaling import rescaled

_log = logging.getLogger("sparsekit")
_lock = Lock()
_tried: set[tuple[object, str, str]] = set()  # by cache folder, device and format


def probe_for(problem: Problem, options: Options) -> None:
    """Probe the formats that a decision needs, unless that is done. Never call it in a forward."""
    has_choice = options.backend is None or options.backend in FAMILIES
    is_known = problem.gpu is not None or problem.hardware == "cpu"
    if cache.is_off() or store.is_named() or not (is_known and has_choice):
        return
    # In a forked child the libraries' threads may be gone. The profiler would slow them alone.
    if runtime().threads.is_forked or torch_private.is_profiling():
        return
    # On a CPU, the choice among int8 backends owes nothing to the prices of floats.
    formats = [problem.format, *([format_of(problem.dtype)] if problem.gpu else [])]
    with _lock.current:
        for format in dict.fromkeys(formats):
            device = dataclasses.replace(problem, format=format).hardware
            if (key := (disk.cache_folder(), device, format.name)) not in _tried:
                is_due = not _has_prices(device, format)
                if is_due and problem.gpu:
                    _probe_gpu(device, format, problem.device)
                elif is_due:
                    _probe(format, problem.structure.pattern == "2:4")
                _tried.add(key)


def probe_floats(weight: Matrix | Problem | torch.Tensor, options: Options) -> None:
    """Probe a weight's dtype, for one that stays in place, or to compare int8 with stock."""
    probe_for(Problem.here(imagined((1, 1), 0), weight.dtype, weight.device), options)


def _has_prices(device: str, format: Format) -> bool:
    profile = store.current()
    own = profile and nearest(profile, device, format.name, 1)
    if own and device != "cpu" and (guess := packaged.gpu_section(device, format.name)):
        own = own if guess.models.keys() <= own.models.keys() else None  # 0.2.0 had no Triton
    return own is not None or format.name in cache.sections(device)


def _probe_gpu(label: str, format: Format, device: torch.device) -> None:
    if (section := packaged.gpu_section(label, format.name)) is None:
        return
    try:
        with unwatched():
            cache.keep(gpu.probed_section(section, format, device))
    except KernelError:  # the first weight that needs that kernel warns of it
        return
    except torch.OutOfMemoryError:
        outcome = f"{device} is too full to be timed in {format.name}, so an H100's prices stand in"
    else:
        outcome = f"timed {device} briefly in {format.name}, to fit the packaged prices to it"
    _log.warning(
        "sparsekit: %s. `sparsekit calibrate --device %s` fits them better.", outcome, device
    )


def _probe(format: Format, is_2_4: bool) -> None:
    if (section := packaged.section(format.name)) is None:
        return
    try:
        with unwatched():
            readings = cpu.readings(format, is_2_4)
    except KernelError:  # the first weight that needs a kernel warns of that
        return
    except cpu.Inconclusive:
        _log.warning(
            "sparsekit: this machine was too busy or too slow for a quick timing in %s, so the "
            "packaged prices are used as they are. Run `sparsekit calibrate`.",
            format.name,
        )
        return
    cache.keep(rescaled(section, readings))
    _log.warning(
        "sparsekit: timed this machine briefly in %s, to fit the packaged prices to it. "
        "`sparsekit calibrate` fits them better.",
        format.name,
    )
