"""Which model prices each backend, for one device, dtype and thread count."""

import functools
import importlib.resources
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources.abc import Traversable

import torch

from ..backends.counting import KNOTS
from ..backends.registry import BACKENDS, unavailable
from ..host import machine
from ..kernels.jit.target import host_target
from ..weights.matrix import FLOATS
from .cost_model import Model
from .profiles import Profile, Section, decode

UNKNOWN = "unknown"  # on a GPU that has not been calibrated: such a model only holds the place
CAUTION = 1.05  # on an unmeasured machine, a sparse backend must win by this much more
LEAST_GUESS_ERROR = 0.3  # what another machine's or thread count's prices are good for


@dataclass(frozen=True, eq=False)
class Pricing:
    """`bases` says where each model comes from: "calibrated", "estimated", "default" or UNKNOWN."""

    models: Mapping[str, Model]
    bases: Mapping[str, str]
    widened: "Pricing | None" = None  # for a 16-bit dtype on the CPU, that of float32


@functools.cache
def defaults() -> Profile:
    """The packaged profile for this machine's vector instructions."""
    return decode(default_file().read_bytes())


def default_file() -> Traversable:
    """MKL, behind `F.linear`, takes slower paths on AMD's CPUs, so those have their own prices."""
    folder, target = importlib.resources.files(__package__) / "defaults", host_target().name
    own = folder / f"{target}_amd.json"
    return own if "AMD" in machine.cpu_name() and own.is_file() else folder / f"{target}.json"


def is_current(name: str, model: Model) -> bool:
    """Whether the backend still does the work that the model was fitted to."""
    return name not in BACKENDS or BACKENDS[name].revision == model.revision


def outdated(section: Section) -> list[str]:
    """The backends that could run here, but are new or changed since the section was made."""
    dtype = getattr(torch, section.dtype, None)
    if dtype not in FLOATS or section.device != "cpu":
        return [name for name, model in section.models.items() if not is_current(name, model)]
    return [
        name
        for name in BACKENDS
        if unavailable(name, dtype) is None
        and not (name in section.models and is_current(name, section.models[name]))
    ]


def nearest(profile: Profile, device: str, dtype: str | None, threads: int) -> Section | None:
    """The section with the closest thread count; of any dtype, if that is None."""
    fitting = [s for s in profile.sections if s.device == device and dtype in (s.dtype, None)]
    return min(fitting, key=lambda s: abs(math.log(s.threads / threads)), default=None)


def price(profile: Profile | None, device: str, dtype: str, threads: int) -> Pricing:
    own = nearest(profile, device, dtype, threads) if profile else None
    if device != "cpu":
        return _on_a_gpu(own)
    related = own or (profile and nearest(profile, device, None, threads))
    packaged = nearest(defaults(), "cpu", dtype, threads)
    assert packaged is not None
    # Packaged prices must be on this machine's scale before they compete with its own.
    scale = 1.0
    if related:
        scale = related.control * related.threads / (packaged.control * packaged.threads)
    models, bases = {}, {}
    for name, backend in BACKENDS.items():  # one that the packaged machine lacks is priced as dense
        model = packaged.models.get(name, packaged.models["dense"])
        models[name] = model if backend.layout.is_dense else _cautious(model)
    for name, model in (dict(packaged.models) | models).items():
        models[name] = _as_guess(model.scaled(scale))
        bases[name] = "estimated" if related and not own else "default"
    for name, model in own.models.items() if own else ():
        if own and is_current(name, model):
            exact = own.threads == threads
            models[name] = model if exact else _as_guess(model)
            bases[name] = "calibrated" if exact else "estimated"
    is_half = dtype in ("bfloat16", "float16")
    return Pricing(models, bases, price(profile, device, "float32", threads) if is_half else None)


def _on_a_gpu(section: Section | None) -> Pricing:
    """No prices are packaged for GPUs: from one to the next, 2:4 goes from a gain to a rout."""
    known = {n: m for n, m in (section.models if section else {}).items() if is_current(n, m)}
    if "dense" not in known:
        known = {}
    blank = Model({"host_call": 1e-5}, 1.0)
    return Pricing(
        {name: known.get(name, blank) for name in BACKENDS},
        {name: "calibrated" if name in known else UNKNOWN for name in BACKENDS},
    )


def _cautious(model: Model) -> Model:
    """A sparse backend's packaged prices. A product is never cheaper at fewer rows: the fit can
    put its cost down to reading instead, which does not carry over to other sizes."""
    prices, floor = dict(model.prices), 0.0
    for kind in (f"products_at_{rows}_rows" for rows in reversed(KNOTS)):
        if kind in prices:
            prices[kind] = floor = max(prices[kind], floor)
    return Model(prices, model.error, model.revision).scaled(CAUTION)


def _as_guess(model: Model) -> Model:
    return Model(model.prices, max(model.error, LEAST_GUESS_ERROR), model.revision)
