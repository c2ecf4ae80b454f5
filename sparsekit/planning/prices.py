"""Which model prices each backend, for one device, weight format and thread count."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..backends.contract import OWN_MATMUL
from ..backends.counting import KNOTS
from ..backends.cpu.onednn import DensePacked
from ..backends.csr_counting import SAMPLING, SCIPY, TORCH_MATMUL
from ..backends.registry import BACKENDS, DENSE, DENSE_SIMD, NUMBA_CSR, unavailable
from ..backends.transposing import TRANSPOSING
from ..weights.formats import FORMATS, Format
from . import packaged
from .cost_model import Model
from .profiles import Profile, Section

UNKNOWN = "unknown"  # the basis of a backend with no prices, never chosen over one that has some
# These count bytes and vectors, so one set of prices serves every float format. It is in float32's.
MATRIX_FORMAT = "float32"
MATRIX_MODELS = frozenset({NUMBA_CSR.name, OWN_MATMUL, TORCH_MATMUL, SCIPY, TRANSPOSING, SAMPLING})
CAUTION = 1.05  # on an unmeasured machine, a kernel of ours must win by this much more
LEAST_GUESS_ERROR = 0.3  # what another machine's or thread count's prices are good for


@dataclass(frozen=True, eq=False)
class Pricing:
    """The models for one device, weight format and thread count."""

    models: Mapping[str, Model]  # by the name of a backend, or of a step in preparing a weight
    bases: Mapping[str, str]  # for each: "calibrated", "estimated", "probed" or "default"
    widened: "Pricing | None" = None  # that of the format's `widens_to`, on the CPU


def outdated(section: Section) -> list[str]:
    """The backends that could run here, but are new or changed since the section was made."""
    current, format = packaged.current_models(section), FORMATS.get(section.dtype)
    if format is None or section.device != "cpu":
        return [name for name in section.models if name not in current]
    return timed_in(format, [name for name in BACKENDS if name not in current])


def timed_in(format: Format, among: Iterable[str] = BACKENDS) -> list[str]:
    """The backends that a format's section holds prices for, on this CPU."""
    elsewhere = () if format.name == MATRIX_FORMAT else MATRIX_MODELS
    return [n for n in among if n not in elsewhere and unavailable(n, format) is None]


def nearest(profile: Profile, device: str, format_name: str | None, threads: int) -> Section | None:
    """The section with the closest thread count; of any format, if that is None."""
    fitting = [s for s in profile.sections if s.device == device and format_name in (s.dtype, None)]
    return min(fitting, key=lambda s: abs(math.log(s.threads / threads)), default=None)


def price(
    profile: Profile | None,
    device: str,
    format_name: str,
    threads: int,
    probed: Mapping[str, Section] | None = None,
) -> Pricing:
    """The profile's own models where it has them, and packaged ones for the rest.

    `probed` has, by format, the packaged models as a probe has scaled them to this device.
    """
    own = nearest(profile, device, format_name, threads) if profile else None
    if device != "cpu":
        return _on_a_gpu(own, (probed or {}).get(format_name), device, format_name)
    related = own or (nearest(profile, device, None, threads) if profile else None)
    if probed and format_name in probed and not own:
        models, basis = _as_guesses(probed[format_name], 1.0), "probed"
    else:
        section = packaged.section(format_name)
        scale = _speed_of(related, section) if related else _probed_speed(probed or {})
        models = _as_guesses(section, scale) if section else {}
        basis = "estimated" if related and not own else "default"
    bases = dict.fromkeys(models, basis)
    if own:
        is_exact = own.threads == threads
        for name, model in packaged.current_models(own).items():
            whole = model.completed_by(models[name]) if name in models else model
            models[name] = whole if is_exact else _as_guess(whole)
            bases[name] = "calibrated" if is_exact else "estimated"
    if format_name != MATRIX_FORMAT:
        shared = price(profile, device, MATRIX_FORMAT, threads, probed)
        for name in MATRIX_MODELS & shared.models.keys():
            models[name], bases[name] = shared.models[name], shared.bases[name]
    elif {NUMBA_CSR.name, OWN_MATMUL} <= models.keys():  # only matrices are timed beyond the caches
        models[NUMBA_CSR.name] = models[NUMBA_CSR.name].completed_by(models[OWN_MATMUL])
    wider = FORMATS[format_name].widens_to
    widened = price(profile, device, wider, threads, probed) if wider else None
    return Pricing(models, bases, widened)


@functools.lru_cache(64)
def with_stock_of(pricing: Pricing, floats: Pricing) -> Pricing:
    """A quantised format's pricing, with torch's own products priced in the dtype of x."""
    names = [name for name in (DENSE.name, DensePacked.name) if name in floats.models]
    models = {**pricing.models, **{name: floats.models[name] for name in names}}
    return Pricing(models, {**pricing.bases, **{name: floats.bases[name] for name in names}})


def _speed_of(related: Section, section: Section | None) -> float:
    """How many times longer work takes here, where `related` was measured, than in a section."""
    if section is None:
        return 1.0
    return related.control * related.threads / (section.control * section.threads)


def _probed_speed(probed: Mapping[str, Section]) -> float:
    """Likewise, by a probe of any format; 1 if there has been none."""
    speeds = (_speed_of(each, packaged.section(name)) for name, each in probed.items())
    return next(speeds, 1.0)


def _as_guesses(section: Section, scale: float) -> dict[str, Model]:
    """The models of a section that was not calibrated here, scaled and made cautious."""
    models = {}
    for name, model in section.models.items():
        is_sparse = name in BACKENDS and not BACKENDS[name].layout.is_dense
        is_risky = is_sparse or name == DENSE_SIMD.name
        models[name] = _as_guess((_cautious(model) if is_risky else model).scaled(scale))
    return models


def _on_a_gpu(
    own: Section | None, probed: Section | None, device: str, format_name: str
) -> Pricing:
    """The libraries' 2:4 has no packaged prices, since it wins on one GPU and loses on the next."""
    guess = probed or packaged.gpu_section(device, format_name)
    models = {name: _as_guess(model) for name, model in guess.models.items()} if guess else {}
    bases = dict.fromkeys(models, "probed" if probed else "default")
    for name, model in packaged.current_models(own).items() if own else ():
        models[name] = model.completed_by(models[name]) if name in models else model
        bases[name] = "calibrated"
    return Pricing(models, bases)


def _cautious(model: Model) -> Model:
    """A packaged model, raised by `CAUTION`.

    A product is also made no cheaper at fewer rows. The fit can put its cost down to reading
    instead, which does not carry over to other sizes.
    """
    prices, floor = dict(model.prices), 0.0
    for kind in (f"products_at_{rows}_rows" for rows in reversed(KNOTS)):
        if kind in prices:
            prices[kind] = floor = max(prices[kind], floor)
    return Model(prices, model.error, model.revision).scaled(CAUTION)


def _as_guess(model: Model) -> Model:
    return Model(model.prices, max(model.error, LEAST_GUESS_ERROR), model.revision)
