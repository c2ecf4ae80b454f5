"""The prices that come with sparsekit, for a machine that has not been calibrated.

There is a file for each kind of CPU. What this machine's file lacks is carried over from the
others, so a new backend needs to be timed on only one host.
"""

import dataclasses
import functools
import importlib.resources
import re
import statistics
import zlib
from importlib.resources.abc import Traversable

import torch

from ..backends.contract import Problem
from ..backends.cpu.numba_base import NumbaBackend
from ..backends.registry import BACKENDS, CPU
from ..host import machine
from ..kernels.cpu.jit.target import host_target
from ..weights.structure import imagined
from .cost_model import Model
from .profiles import Section, decode

FOLDER = importlib.resources.files(__package__) / "defaults"
GPU_FILE = FOLDER / "gpu" / "h100.json"
TYPICAL_SHAPE, TYPICAL_ROWS = (1024, 1024), (1, 128)  # on which two machines' speeds are compared
FULLEST = "float32"  # the format whose prices stand in for work that another never met in timing

_decoded = functools.cache(decode)  # every format reads the same files


def own_file() -> Traversable:
    """The file for this very core, or else for its maker, or else for its vectors.

    AMD has its own, since MKL takes slower paths there.
    """
    target = host_target()
    kinds = [target.cpu, "amd"] if "AMD" in machine.cpu_name() else [target.cpu]
    for kind in kinds:
        if (file := FOLDER / f"{target.name}_{kind}.json").is_file():
            return file
    return FOLDER / f"{target.name}.json"


@functools.cache
def section(format_name: str) -> Section | None:
    """The packaged prices of a weight format on this machine; None if no file has any."""
    alike_first = sorted(_files(), key=lambda each: _vectors(each) != _vectors(own_file()))
    files = {each.name: each for each in [own_file(), *alike_first]}
    by_file = [_sections(file) for file in files.values()]
    holders = [sections for sections in by_file if format_name in sections]
    if not holders:
        return None
    found = [sections[format_name] for sections in holders]
    if holders[0] is not by_file[0]:
        found[0] = on_scale_of(found[0], holders[0][FULLEST], by_file[0][FULLEST])
    models = current_models(found[0])
    # A twin's prices from this kind of CPU are nearer than a backend's own from another kind.
    for name, backend in BACKENDS.items():
        if name not in models and backend.priced_like in models:
            twin = models[backend.priced_like]
            models[name] = dataclasses.replace(twin, revision=backend.revision)
    for other in found[1:]:
        for name, model in carried_over(other, found[0]).items():
            models[name] = models[name].completed_by(model) if name in models else model
    if format_name != FULLEST and (fullest := section(FULLEST)):
        for name in models.keys() & fullest.models.keys():
            models[name] = models[name].completed_by(fullest.models[name])
    return dataclasses.replace(found[0], models=models)


@functools.cache
def gpu_section(device: str, format_name: str) -> Section | None:
    """The packaged prices for the GPU with this name in a profile. They are an H100's.

    There are none for ROCm, for float64, or for float32 with TF32 on.
    """
    if not re.search(r", CUDA [\d.]+$", device):
        return None
    found = _sections(GPU_FILE).get(format_name)
    return found and dataclasses.replace(found, models=current_models(found))


def fingerprint() -> int:
    """A number that changes with the packaged prices, and with the work that they are for."""
    revisions = repr([(name, each.revision) for name, each in BACKENDS.items()]).encode()
    return zlib.crc32(b"".join([revisions, *(each.read_bytes() for each in [*_files(), GPU_FILE])]))


def _files() -> list[Traversable]:
    return sorted((each for each in FOLDER.iterdir() if each.name.endswith(".json")), key=str)


def _vectors(file: Traversable) -> str:
    return file.name.removesuffix(".json").partition("_")[0]


def _sections(file: Traversable) -> dict[str, Section]:
    return {each.dtype: each for each in _decoded(file.read_bytes()).sections}


def current_models(section: Section) -> dict[str, Model]:
    """Those whose backends still do the work that they were fitted to."""
    models = {name: _migrated(name, model) for name, model in section.models.items()}
    return {
        name: model
        for name, model in models.items()
        if name not in BACKENDS or BACKENDS[name].revision == model.revision
    }


def _migrated(name: str, model: Model) -> Model:
    """The model, past each revision whose old prices still hold. Any new kinds of work are free."""
    added = BACKENDS[name].added_work if name in BACKENDS else {}
    while (kinds := added.get(model.revision + 1)) is not None:
        model = Model(
            {**model.prices, **dict.fromkeys(kinds, 0.0)}, model.error, model.revision + 1
        )
    return model


def carried_over(source: Section, target: Section) -> dict[str, Model]:
    """`source`'s models, on the scale of the machine that `target` was measured on."""
    return dict(on_scale_of(source, source, target).models)


def on_scale_of(section: Section, source: Section, target: Section) -> Section:
    """A section from `source`'s machine, as it might have been measured on `target`'s.

    Machines differ by one factor in the dense libraries, and by another in everything else.
    """
    factors = {is_dense: _slowdown(source, target, is_dense) for is_dense in (False, True)}
    models = {
        name: model.scaled(factors[_is_library(name)])
        for name, model in current_models(section).items()
    }
    return dataclasses.replace(section, models=models, control=target.control)


def _is_library(name: str) -> bool:
    """Whether it names a backend that is a dense library's."""
    backend = BACKENDS.get(name)
    return backend is not None and backend.layout.is_dense and not isinstance(backend, NumbaBackend)


def _slowdown(source: Section, target: Section, is_dense: bool) -> float:
    """How many times longer the same work takes at `target`'s prices than at `source`'s."""
    problem = Problem.here(imagined(TYPICAL_SHAPE, 0.7), torch.float32, CPU)
    problem = dataclasses.replace(problem, threads=target.threads)
    theirs, ours, ratios = current_models(source), current_models(target), []
    for name, backend in BACKENDS.items():
        if name in theirs and name in ours and _is_library(name) == is_dense:
            priced = theirs[name].prices.keys() & ours[name].prices.keys()
            for rows in TYPICAL_ROWS:
                work = {k: n for k, n in backend.work(problem, rows).items() if k in priced}
                ratios.append(ours[name].seconds(work) / theirs[name].seconds(work))
    return statistics.median(ratios) if ratios else target.control / source.control
