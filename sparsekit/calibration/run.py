"""`calibrate`: time the backends on this machine, fit their prices, and store the profile."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import InvalidValueError, warn
from ..host import devices
from ..host.progress import Bar
from ..host.timing import Timer
from ..planning import packaged, store
from ..planning.cost_model import Model
from ..planning.prices import MATRIX_FORMAT, Pricing, price, timed_in
from ..planning.probes import cpu as probes
from ..planning.probes.rescaling import rescaled
from ..planning.profiles import Profile, Section, this_machine
from ..weights.formats import FORMATS, Format
from . import gpu as on_a_gpu
from .cases import cases
from .fitting import blended, control_seconds, fit_models, held_out_error
from .matrices import matrix_races
from .sampling import collect, layer_overhead, sample

SECONDS = {"quick": 10, "default": 62, "thorough": 400}  # of timing weights, compilation aside
GPU_SECONDS = {"quick": 8, "default": 24, "thorough": 240}
MATRIX_SHARE = 0.6  # of float32's seconds: the time that sparse matrices get besides
FEWEST_WEIGHTS = 6  # for each dtype and thread count, however slow the machine
FEWEST_MATRICES = 3
ENOUGH_WEIGHTS = 24  # a fit to fewer is noisier than a probe, so the two are averaged
MOST_THREADS = 1024


def calibrate(
    *,
    effort: str = "default",
    device: str | torch.device = "cpu",
    dtypes: Iterable[torch.dtype | str] | torch.dtype | str | None = None,
    threads: Iterable[int] | int | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Profile:
    """Measure this machine. Weights that are prepared afterwards are planned from the result.

    Args:
        effort: "quick", "default" or "thorough".
        device: "cpu", "cuda" or "cuda:N". Each model of GPU has its own prices.
        dtypes: By default float32, bfloat16, float16 and "int8".
        threads: One or more thread counts; by default torch's present one.
        output: A file to write in place of this machine's own profile.
    """
    if effort not in SECONDS:
        raise InvalidValueError(f"effort is {effort!r}; choose from {', '.join(SECONDS)}")
    place = devices.checked(device)
    gpu, counts = devices.gpu(place), _thread_counts(threads)
    if gpu and threads is not None:
        raise InvalidValueError("threads have no bearing on a GPU's prices; leave them out")
    jobs = [(format, count) for count in counts for format in _formats(dtypes)]
    path = _destination(output)
    sections = []
    shape = "calibrating {desc} {percentage:3.0f}%|{bar}| {elapsed}"
    with Bar(total=1.0, bar_format=shape, file=sys.stderr, disable=None, leave=False) as bar:

        def advance(share: float) -> None:
            bar.update(min(share / len(jobs), 1 - bar.n))

        if gpu:
            on_a_gpu.compile_kernels([format for format, _ in jobs], place)
        for format, count in jobs:
            bar.set_description_str(f"{format.name}, {gpu.name if gpu else f'{count} threads'}")
            if gpu:
                seconds = GPU_SECONDS[effort] / len(jobs)
                priors = price(None, gpu.label_for(format.name), format.name, 1).models
                sections.append(on_a_gpu.measure_section(format, seconds, place, priors, advance))
                continue
            seconds, guide = SECONDS[effort] / len(jobs), price(None, "cpu", format.name, count)
            with _using_threads(count):
                sections.append(measure_section(format, seconds, guide, advance))
    if any(section.busy for section in sections):
        warn("the machine was busy and timings were unsteady; calibrate again when it is quiet")
    profile = Profile(this_machine(), tuple(sections))
    if path is None:
        warn("the cache is off, so the profile is not stored or used; name an output file")
        return profile
    try:
        return store.save(profile, path)
    except OSError as error:  # a full disk, say; the measurements are still the caller's
        warn(f"the profile is not stored or used: cannot write {path} ({error.strerror})")
        return profile


def measure_section(
    format: Format,
    seconds: float,
    guide: Pricing | None,
    advance: Callable[[float], object] = lambda share: None,
) -> Section:
    """Time the CPU's backends for about `seconds`, and fit their models.

    With no `guide`, every backend is timed, and the fit starts from nothing.
    """
    timer = Timer(rounds=4, slot=0.0004)
    overhead = functools.cache(functools.partial(layer_overhead, Timer(15, 0.001)))
    timed = (list(sample(c, format, guide, timer, overhead(c.working_set))) for c in cases())
    weights, matrices = collect(timed, seconds, FEWEST_WEIGHTS, advance), []
    if format.name == MATRIX_FORMAT:
        matrices = collect(
            matrix_races(timer, overhead(0)), seconds * MATRIX_SHARE, FEWEST_MATRICES
        )
    priors = guide.models if guide else {}
    # A backend that was too slow to time in any case keeps its prior.
    kept = {name: priors[name] for name in timed_in(format) if name in priors}
    models = kept | fit_models(weights + matrices, priors)
    if guide and len(weights) < ENOUGH_WEIGHTS:
        models = blended(models, _probed_models(format), len(weights) / ENOUGH_WEIGHTS)
    raced = [race for races in weights for race in races[1:]]
    return Section(
        device="cpu",
        dtype=format.name,
        threads=torch.get_num_threads(),
        control=control_seconds(weights),
        models=models,
        held_out_error=held_out_error(weights, priors),
        busy=sum(race.busy for race in raced) * 4 > len(raced),
    )


def _probed_models(format: Format) -> Mapping[str, Model]:
    """The models that a probe alone would put in force; none if the machine is too busy for one."""
    if (section := packaged.section(format.name)) is None:
        return {}
    try:
        probed = {format.name: rescaled(section, probes.readings(format))}
    except probes.Inconclusive:
        return {}
    return price(None, "cpu", format.name, torch.get_num_threads(), probed).models


def _formats(dtypes: Any) -> list[Format]:
    if dtypes is None:
        return [each for each in FORMATS.values() if each.is_calibrated_by_default]
    names = [str(each).removeprefix("torch.") for each in _several(dtypes)]
    if not names or not set(names) <= set(FORMATS):
        raise InvalidValueError(f"dtypes is {dtypes!r}; choose from {', '.join(FORMATS)}")
    return [FORMATS[name] for name in dict.fromkeys(names)]


def _thread_counts(threads: Any) -> list[int]:
    counts = _several(torch.get_num_threads() if threads is None else threads)
    if not counts or not all(type(count) is int and 1 <= count <= MOST_THREADS for count in counts):
        raise InvalidValueError(f"threads is {threads!r}; give counts from 1 to {MOST_THREADS}")
    return list(dict.fromkeys(counts))


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _destination(output: str | os.PathLike[str] | None) -> Path | None:
    """The file to write. It is checked first, so that a minute's work is not lost at the end."""
    path = store.location() if output is None else Path(output).expanduser()
    if path is None:
        return None
    if path.exists() and (output is not None or store.is_named()):
        try:
            store.read_any(path)
        except InvalidValueError as error:
            if not path.is_file() or path.stat().st_size:
                raise InvalidValueError(
                    f"{path} exists and {error}; remove it, or name another file"
                ) from None
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InvalidValueError(
            f"cannot write {path}; name another output file, or set SPARSEKIT_CACHE_DIR"
        )
    return path


@contextlib.contextmanager
def _using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)
